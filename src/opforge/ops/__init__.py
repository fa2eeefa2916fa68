"""The operators, with the schemas of their `torch_npu` and `aten` namesakes, on any device.

Each is also `torch.ops.opforge.<name>`. docs/operators.md has the formulas and shapes.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import internals
from . import _add_softmax_dropout, _gru, _layer_norm, _linear, _npu_gru, _softmax
from ._registry import OPERATORS

__all__ = [
    "_log_softmax_backward_data",
    "gru",
    "native_layer_norm_backward",
    "npu_dropout_with_add_softmax",
    "npu_dropout_with_add_softmax_backward",
    "npu_gru",
    "npu_gru_backward",
    "npu_layernorm_grad",
    "npu_linear",
    "npu_linear_backward",
]


def _public(name: str) -> Callable[..., Any]:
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


npu_dropout_with_add_softmax = _public("npu_dropout_with_add_softmax")
npu_dropout_with_add_softmax_backward = _public("npu_dropout_with_add_softmax_backward")
native_layer_norm_backward = _public("native_layer_norm_backward")
npu_layernorm_grad = _public("npu_layernorm_grad")
_log_softmax_backward_data = _public("_log_softmax_backward_data")
npu_linear = _public("npu_linear")
npu_linear_backward = _public("npu_linear_backward")
npu_gru = _public("npu_gru")
npu_gru_backward = _public("npu_gru_backward")
gru = _public("gru")
