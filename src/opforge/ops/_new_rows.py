"""Exports of operators under construction."""

from . import _cross_entropy, _layer_norm, _masked_softmax, _npu_norms  # noqa: F401
from ._public import function as _function

__all__ = [
    "npu_add_layer_norm",
    "npu_add_rms_norm",
    "npu_cross_entropy_loss",
    "npu_gemma_rms_norm",
    "npu_layer_norm_eval",
    "npu_rms_norm",
    "npu_rms_norm_backward",
    "npu_scaled_masked_softmax",
]

npu_add_layer_norm = _function("npu_add_layer_norm")
npu_add_rms_norm = _function("npu_add_rms_norm")
npu_cross_entropy_loss = _function("npu_cross_entropy_loss")
npu_gemma_rms_norm = _function("npu_gemma_rms_norm")
npu_layer_norm_eval = _function("npu_layer_norm_eval")
npu_rms_norm = _function("npu_rms_norm")
npu_rms_norm_backward = _function("npu_rms_norm_backward")
npu_scaled_masked_softmax = _function("npu_scaled_masked_softmax")
