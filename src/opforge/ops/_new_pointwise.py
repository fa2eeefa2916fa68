"""Exports of operators under construction."""

from . import _activations, _adam, _bmm, _rotary, _transpose  # noqa: F401
from ._npu_dropout import gen_mask  # noqa: F401
from ._public import function as _function

__all__ = [
    "_npu_dropout",
    "_npu_dropout_gen_mask",
    "npu_apply_adam_w",
    "npu_bmmV2",
    "npu_confusion_transpose",
    "npu_dropout_do_mask",
    "npu_fast_gelu",
    "npu_fast_gelu_backward",
    "npu_geglu",
    "npu_gelu",
    "npu_gelu_backward",
    "npu_rotary_mul",
    "npu_swiglu",
    "npu_swiglu_backward",
]

_npu_dropout = _function("_npu_dropout")
_npu_dropout_gen_mask = _function("_npu_dropout_gen_mask")
npu_apply_adam_w = _function("npu_apply_adam_w")
npu_bmmV2 = _function("npu_bmmV2")
npu_confusion_transpose = _function("npu_confusion_transpose")
npu_dropout_do_mask = _function("npu_dropout_do_mask")
npu_fast_gelu = _function("npu_fast_gelu")
npu_fast_gelu_backward = _function("npu_fast_gelu_backward")
npu_geglu = _function("npu_geglu")
npu_gelu = _function("npu_gelu")
npu_gelu_backward = _function("npu_gelu_backward")
npu_rotary_mul = _function("npu_rotary_mul")
npu_swiglu = _function("npu_swiglu")
npu_swiglu_backward = _function("npu_swiglu_backward")
