"""Lets Dynamo trace our GRUs. It refuses every instance of `torch.nn.GRU`, whatever its forward."""

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ..runtime import internals


class _AfterImport:
    """A finder that runs a function after one import. Importing Dynamo now would take seconds."""

    def __init__(self, name: str, step: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._step = step

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._step(module)

            loader.exec_module = exec_module
        return spec


@cache
def allow(is_exempt: Callable[[Any], bool]) -> None:
    """Lets Dynamo trace these modules. Others still break the graph, and reach `accelerate()`."""
    step = partial(internals.exempt_from_rnn_ban, is_exempt)
    if builder := sys.modules.get(internals.DYNAMO_BUILDER):
        step(builder)
    else:
        sys.meta_path.insert(0, _AfterImport(internals.DYNAMO_BUILDER, step))
