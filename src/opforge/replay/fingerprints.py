"""Sums up all of a model's Python state that a recording may have depended on.

The summary has the layouts of the tensors but not the tensors, so models with equal summaries can
share a program, and a cache of them keeps no weight alive.
"""

import logging
from collections import OrderedDict
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..dispatch.planning import Declined
from ..nn._quantised import Quantised
from ..nn._stand_ins import ATTRIBUTES
from ..runtime import internals
from .watching import is_trusted

_ATOMS = frozenset([type(None), bool, int, float, str, bytes, torch.dtype, torch.device])
_SEQUENCES = frozenset([list, tuple, set, frozenset])
_OPAQUE = logging.Logger, *internals.OPERATOR_TYPES  # whose attributes are only caches
_MOST_PARTS = 1 << 20
_IGNORED = frozenset([*vars(Module()), *ATTRIBUTES, "generation_config", "hf_quantizer"])


class Fingerprint:
    """A model's state as a hashable `summary`, and its `tensors` in the same order."""

    def __init__(self, model: Module) -> None:
        self.tensors: list[Tensor] = []
        self.classes: dict[type, None] = {}
        self.own_modules: set[str] = set()  # which define its layers, and are no trusted library
        self.own_code: set[CodeType] = set()  # of no library, and with all that it names summed up
        self.is_quantised = False
        self._parts: list[Any] = []
        self._numbers: dict[int, int] = {}  # of the objects that were met, by their ids
        self._met: list[Any] = []  # so that no other object gets one of those ids
        try:
            with internals.without_subclass_functions():
                self._add(model)
        except (RuntimeError, TypeError, ValueError) as error:  # as from an object that is too deep
            raise Declined(f"its Python state cannot be summed up: {error!r}") from None
        self.summary = tuple(self._parts)

    def _add(self, value: Any) -> None:
        kind = type(value)
        parts = self._parts
        if kind in _ATOMS:
            return parts.append(value)
        if kind in _SEQUENCES:
            parts += kind, len(value)
            return self._add_all(value)
        if kind is dict or kind is OrderedDict:
            return self._add_items(value)
        if (number := self._numbers.get(id(value))) is not None:
            return parts.append(("again", number))
        self._numbers[id(value)] = len(self._met)
        self._met.append(value)
        parts.append(kind)
        if kind is Parameter or kind is Tensor:
            self._add_tensor(value)
        elif kind is Quantised:
            self.is_quantised = True
            parts += value.summary, value.dtype
            self._add(value.packed)
        elif isinstance(value, Module):
            self._add_module(value)
        else:
            self._add_object(value)

    def _add_all(self, values: Any) -> None:
        if len(self._parts) + len(values) > _MOST_PARTS:
            raise Declined("it refers to too many Python objects to check")
        for value in values:
            if type(value) in _ATOMS:
                self._parts.append(value)
            else:
                self._add(value)

    def _add_items(self, items: dict[Any, Any]) -> None:
        self._parts.append(len(items))
        for key, value in items.items():
            if type(key) is str:
                self._parts.append(key)
            else:
                self._add(key)
            self._add(value)

    def _add_tensor(self, tensor: Tensor) -> None:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            raise Declined("it has a tensor that is not an ordinary one on the CPU")
        self._parts += tensor.shape, tensor.stride(), tensor.dtype
        self.tensors.append(tensor)

    def _add_module(self, module: Module) -> None:
        state = vars(module)
        kind = type(module)
        if kind not in self.classes:
            self.own_modules |= {b.__module__ for b in kind.__mro__ if not is_trusted(b.__module__)}
            self._add_class(kind)
        self._parts.append(state["training"])
        for members in internals.members_of(module):
            self._add_items(members)
        for name in sorted(state.keys() - _IGNORED):
            self._parts.append(name)
            self._add(state[name])

    def _add_class(self, kind: type) -> None:
        """Notes a class. `watching.Bindings` follows a library's, and this follows any other."""
        if kind not in self.classes:
            self.classes[kind] = None
            for base in kind.__mro__:
                if not is_trusted(base.__module__):
                    self._add_items(dict(vars(base)))

    def _add_function(self, function: FunctionType) -> None:
        self._parts.append(function.__code__)
        if not is_trusted(function.__globals__.get("__name__")):
            codes = _codes_in(function.__code__)
            self.own_code.update(codes)
            names = [name for code in codes for name in code.co_names]
            self._add_named(function.__globals__, names, depth=2)
            self._add_all([function.__defaults__, function.__kwdefaults__])
        self._add_all([cell.cell_contents for cell in function.__closure__ or ()])

    def _add_named(self, namespace: dict[str, Any], names: list[str], depth: int) -> None:
        """Adds what these names refer to, also within the user's own modules."""
        for value in [namespace[name] for name in names if name in namespace]:
            self._add(value)
            if depth and isinstance(value, ModuleType) and not is_trusted(value.__name__):
                self._add_named(vars(value), names, depth - 1)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, Tensor):
            raise Declined(f"it has a tensor of the subclass {type(value).__name__}")
        if "random" in type(getattr(value, "__self__", value)).__module__:
            raise Declined("it has a generator of random numbers")
        if isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, MethodType):
            self._add_all([value.__func__, value.__self__])
        elif isinstance(value, staticmethod | classmethod | property):
            self._add(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, partial):
            self._add_all([value.func, value.args, value.keywords])
        elif isinstance(value, ModuleType):
            self._parts.append(value)
        elif isinstance(value, type):
            self._parts.append(value)
            self._add_class(value)
        elif hasattr(value, "tobytes"):  # an array or a number of NumPy
            self._parts.append(value.tobytes())
        else:
            if isinstance(value, dict | list | tuple | set):
                self._add(dict(value) if isinstance(value, dict) else list(value))
            if hasattr(value, "__dict__") and not isinstance(value, _OPAQUE):
                self._add_class(type(value))
                self._add_items(dict(vars(value)))
            else:
                self._parts.append(repr(value))


def _codes_in(code: CodeType) -> list[CodeType]:
    """Returns a function's code, and that of the functions within it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(found for function in inner for found in _codes_in(function))]
