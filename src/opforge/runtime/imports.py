"""Runs a function once the program imports a module that would take us seconds to import."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, step: Callable[[ModuleType], object]) -> None:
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


def after_import(name: str, step: Callable[[ModuleType], object]) -> None:
    """Calls `step` with the module: now if it has been imported, or else when it is."""
    if module := sys.modules.get(name):
        step(module)
    else:
        sys.meta_path.insert(0, _Finder(name, step))
