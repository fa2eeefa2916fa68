"""`torch.ops.npu` and its functions in `torch_npu`.

Every operator of `torch.ops.opforge` with a name of `torch_npu`'s kind appears there by itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops._public import keywords_for_schema
from . import _formats, _internals, _strict
from ._crossing import mixed_devices

_PREFIXES = "npu_", "_npu_"
_FIRST_ARGUMENT = "input", "input_", "inputs"  # what torch_npu's Python functions call it


def _check_tensors(op: str, required: set[str], arguments: dict[str, Any]) -> None:
    """What a real device refuses, and the same operators under `opforge.ops` might not."""
    first: Any = None
    for name, value in arguments.items():
        if value is None and name in required:
            raise RuntimeError(f"{op}: {name} must be a tensor, but got None")
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor) and tensor.device != (first := first or tensor.device):
                raise mixed_devices(op, first, name, tensor.device)
    if first is not None and first.type not in ("npu", "meta"):
        name = next(name for name, value in arguments.items() if isinstance(value, Tensor | list))
        raise RuntimeError(f"{op}: {name} must be on the npu, but is on {first}")


def _define(library: torch.library.Library, text: str, run: Any, tags: Any = ()) -> str:
    library.define(text, tags=tags)
    name = f"npu::{text.partition('(')[0]}"
    schema = _internals.schema(_internals.operator(name))
    bare, names = schema.name.removeprefix("npu::"), [each.name for each in schema.arguments]
    required = {each.name for each in schema.arguments if str(each.type) == "Tensor"}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        _check_tensors(bare, required, arguments)
        _strict.check_call(bare, arguments)
        return run(*args, **kwargs)

    _internals.implement(
        library, name, kernel, "CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"
    )
    return bare


def _function(name: str) -> Callable[..., Any]:
    packet = getattr(torch.ops.npu, name)
    schemas = [_internals.schema(getattr(packet, overload)) for overload in packet.overloads()]
    names = [each.name for each in schemas[0].arguments]
    aliases = [alias for alias in _FIRST_ARGUMENT if alias not in names]

    def call(*args: Any, **kwargs: Any) -> Any:
        for alias in aliases:
            if alias in kwargs:
                kwargs[names[0]] = kwargs.pop(alias)
        args = keywords_for_schema(name, args, kwargs)
        return packet(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__module__, call.__doc__ = "torch_npu", "\n".join(map(str, schemas))
    return call


def register(library: torch.library.Library) -> dict[str, Callable[..., Any]]:
    """Returns the Python functions, by name."""
    names = [_define(library, *pair) for pair in _formats.OPERATORS.items()]
    for name in _internals.operator_names("opforge"):
        if name.removeprefix("opforge::").startswith(_PREFIXES):
            op = _internals.operator(name)
            text = str(_internals.schema(op)).removeprefix("opforge::")
            names.append(_define(library, text, op, op.tags))
    return {name: _function(name) for name in names}
