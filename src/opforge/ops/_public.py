"""Gives an operator the form of a Python function."""

from collections.abc import Callable
from typing import Any

import torch

from .. import internals
from ._registry import OPERATORS


def function(name: str) -> Callable[..., Any]:
    packet = getattr(torch.ops.opforge, name)
    schemas = [internals.schema(getattr(packet, overload)) for overload in packet.overloads()]
    usual = next(op for key, op in OPERATORS.items() if key.partition(".")[0] == name)
    takes_self = "(Tensor self" in schemas[0]

    def call(*args: Any, **kwargs: Any) -> Any:
        if takes_self and "input" in kwargs and "self" not in kwargs:
            kwargs["self"] = kwargs.pop("input")
        if "out" in kwargs and kwargs["out"] is None:
            del kwargs["out"]
        if internals.is_exporting_onnx():
            names = internals.parameter_names(usual.overload)[len(args) :]
            return usual(*args, *(kwargs.get(name) for name in names))
        return packet(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = "\n".join(schemas)
    return call
