"""`torch.ops.npu` and `torch.ops.atb`, and their functions in `torch_npu`.

They are those that were declared in these two namespaces, and those of `torch.ops.opforge` whose
name begins with `npu_`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dispatch.operators import Operator, declared_in
from ...ops._public import keywords_for_schema
from ...runtime import internals
from ..bindings import _internals
from ..device import _strict
from ..kernels._crossing import LENGTH_ARGUMENTS, mixed_devices
from . import _opaque

_PREFIXES = "npu_", "_npu_"
_FIRST_ARGUMENT = "input", "input_", "inputs"  # what torch_npu's Python functions call it


def _check_tensors(op: str, required: set[str], arguments: dict[str, Any]) -> None:
    """Raises for what a real device refuses, and the same operators of `opforge.ops` might not."""
    first: Any = None
    for name, value in arguments.items():
        if value is None and name in required:
            raise RuntimeError(f"{op}: {name} must be a tensor, but got None")
        if name in LENGTH_ARGUMENTS and getattr(value, "is_cpu", False):
            continue
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor) and tensor.device != (first := first or tensor.device):
                raise mixed_devices(op, first, name, tensor.device)
    if first is not None and first.type not in ("npu", "meta"):
        name = next(name for name, value in arguments.items() if isinstance(value, Tensor | list))
        raise RuntimeError(f"{op}: {name} must be on the npu, but is on {first}")


def _checked(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    schema = _internals.schema(op)
    bare = schema.name.partition("::")[2]
    names = [argument.name for argument in schema.arguments]
    required = {argument.name for argument in schema.arguments if str(argument.type) == "Tensor"}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        _check_tensors(bare, required, arguments)
        _strict.check_call(bare, arguments)
        return run(*args, **kwargs)

    return kernel


def _define(library: torch.library.Library, text: str, tags: Any = ()) -> Any:
    library.define(text, tags=tags)
    return _internals.operator(f"{library.ns}::{text.partition('(')[0]}")


def _compose(library: torch.library.Library, op: Any, run: Callable[..., Any]) -> Any:
    keys = "CompositeImplicitAutograd", internals.FUNCTORCH_KEY
    _internals.implement(library, op.name(), _checked(op, run), *keys)
    return op


def _register_declared(library: torch.library.Library, declared: Operator) -> Any:
    op = _define(library, declared.text.removeprefix(f"{library.ns}::"))
    if not declared.is_composite:
        _opaque.implement(library, op, declared.function, _checked)
        return op

    def run(*args: Any, **kwargs: Any) -> Any:
        with _internals.without_autocast():
            return declared.function(*args, **kwargs)

    return _compose(library, op, run)


def _function(name: str, target: Any, first: Any) -> Callable[..., Any]:
    """Returns the Python function for an operator or an overload. `first` names the arguments."""
    names = [argument.name for argument in _internals.schema(first).arguments]
    aliases = [alias for alias in _FIRST_ARGUMENT if alias not in names]

    def call(*args: Any, **kwargs: Any) -> Any:
        for alias in aliases:
            if alias in kwargs:
                kwargs[names[0]] = kwargs.pop(alias)
        args = keywords_for_schema(name, args, kwargs)
        return target(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__module__ = "torch_npu"
    return call


def _with_overloads(packet: Any) -> Callable[..., Any]:
    """Returns an operator's Python function, with one for each overload as its attributes."""
    overloads = {name: getattr(packet, name) for name in packet.overloads()}
    function = _function(packet.__name__, packet, next(iter(overloads.values())))
    function.__doc__ = "\n".join(str(_internals.schema(op)) for op in overloads.values())
    for name, op in overloads.items():
        vars(function)[name] = _function(packet.__name__, op, op)
    return function


def register(libraries: dict[str, torch.library.Library]) -> dict[str, Callable[..., Any]]:
    """Defines the operators, and returns their Python functions by name."""
    library = libraries["npu"]
    ops = []
    for name in _internals.operator_names("opforge"):
        if name.removeprefix("opforge::").startswith(_PREFIXES):
            ours = _internals.operator(name)
            text = str(_internals.schema(ours)).removeprefix("opforge::")
            ops.append(_compose(library, _define(library, text, ours.tags), ours))
    # A call takes the first overload that fits, in the order of their declarations.
    for declared in *declared_in("npu"), *declared_in("atb"):
        ops.append(_register_declared(libraries[declared.namespace], declared))
    return {op.overloadpacket.__name__: _with_overloads(op.overloadpacket) for op in ops}
