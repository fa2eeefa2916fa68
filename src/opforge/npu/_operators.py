"""`torch.ops.npu` and `torch.ops.atb`, and their functions in `torch_npu`.

They are the catalog's, and those of `torch.ops.opforge` with a name of `torch_npu`'s kind.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops._public import keywords_for_schema
from ..runtime import internals
from . import _formats, _internals, _opaque, _strict
from ._crossing import LENGTH_ARGUMENTS, mixed_devices
from .catalog import CATALOG
from .catalog.declaring import Declaration

_PREFIXES = "npu_", "_npu_"
_FIRST_ARGUMENT = "input", "input_", "inputs"  # what torch_npu's Python functions call it


def _check_tensors(op: str, required: set[str], arguments: dict[str, Any]) -> None:
    """What a real device refuses, and the same operators under `opforge.ops` might not."""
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
    bare, names = schema.name.partition("::")[2], [each.name for each in schema.arguments]
    required = {each.name for each in schema.arguments if str(each.type) == "Tensor"}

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


def _from_catalog(library: torch.library.Library, declared: Declaration) -> Any:
    op = _define(library, declared.text)
    if not declared.composite:
        _opaque.implement(library, op, declared, _checked)
        return op

    def run(*args: Any, **kwargs: Any) -> Any:
        with _internals.without_autocast():
            return declared(*args, **kwargs)

    return _compose(library, op, run)


def _function(name: str, target: Any, first: Any) -> Callable[..., Any]:
    """`target` is an operator or one of its overloads, and `first` its first overload."""
    names = [each.name for each in _internals.schema(first).arguments]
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
    overloads = {name: getattr(packet, name) for name in packet.overloads()}
    function = _function(packet.__name__, packet, next(iter(overloads.values())))
    function.__doc__ = "\n".join(str(_internals.schema(each)) for each in overloads.values())
    vars(function).update(
        {name: _function(packet.__name__, it, it) for name, it in overloads.items()}
    )
    return function


def register(libraries: dict[str, torch.library.Library]) -> dict[str, Callable[..., Any]]:
    """Returns the Python functions, by name."""
    library = libraries["npu"]
    ops = [
        _compose(library, _define(library, text), run) for text, run in _formats.OPERATORS.items()
    ]
    for name in _internals.operator_names("opforge"):
        if name.removeprefix("opforge::").startswith(_PREFIXES):
            own = _internals.operator(name)
            text = str(_internals.schema(own)).removeprefix("opforge::")
            ops.append(_compose(library, _define(library, text, own.tags), own))
    # A call takes the first overload that fits, so the default one goes first.
    for declared in sorted(CATALOG, key=lambda each: "." in each.name):
        ops.append(_from_catalog(libraries[declared.namespace], declared))
    return {each.overloadpacket.__name__: _with_overloads(each.overloadpacket) for each in ops}
