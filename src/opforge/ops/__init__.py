"""The operators, with the schemas of their `torch_npu` and `aten` namesakes, on any device.

Each is also `torch.ops.opforge.<name>`. docs/operators.md has the formulas and shapes.
"""

from . import (
    _activations,
    _adam,
    _add_softmax_dropout,
    _bit_dropout,
    _bmm,
    _cross_entropy,
    _fusion_attention,
    _gru,
    _layer_norm,
    _linear,
    _masked_softmax,
    _npu_gru,
    _npu_lstm,
    _npu_norms,
    _rotary,
    _softmax,
    _transpose,
)
from ._public import function as _function

__all__ = [
    "_log_softmax_backward_data",
    "_npu_dropout",
    "_npu_dropout_gen_mask",
    "gru",
    "native_layer_norm_backward",
    "npu_add_layer_norm",
    "npu_add_rms_norm",
    "npu_apply_adam_w",
    "npu_bmmV2",
    "npu_confusion_transpose",
    "npu_cross_entropy_loss",
    "npu_dropout_do_mask",
    "npu_dropout_with_add_softmax",
    "npu_dropout_with_add_softmax_backward",
    "npu_fast_gelu",
    "npu_fast_gelu_backward",
    "npu_fusion_attention",
    "npu_geglu",
    "npu_gelu",
    "npu_gelu_backward",
    "npu_gemma_rms_norm",
    "npu_gru",
    "npu_gru_backward",
    "npu_layer_norm_eval",
    "npu_layernorm_grad",
    "npu_linear",
    "npu_linear_backward",
    "npu_lstm",
    "npu_rms_norm",
    "npu_rms_norm_backward",
    "npu_rotary_mul",
    "npu_scaled_masked_softmax",
    "npu_swiglu",
    "npu_swiglu_backward",
]

_log_softmax_backward_data = _function("_log_softmax_backward_data")
_npu_dropout = _function("_npu_dropout")
_npu_dropout_gen_mask = _function("_npu_dropout_gen_mask")
gru = _function("gru")
native_layer_norm_backward = _function("native_layer_norm_backward")
npu_add_layer_norm = _function("npu_add_layer_norm")
npu_add_rms_norm = _function("npu_add_rms_norm")
npu_apply_adam_w = _function("npu_apply_adam_w")
npu_bmmV2 = _function("npu_bmmV2")
npu_confusion_transpose = _function("npu_confusion_transpose")
npu_cross_entropy_loss = _function("npu_cross_entropy_loss")
npu_dropout_do_mask = _function("npu_dropout_do_mask")
npu_dropout_with_add_softmax = _function("npu_dropout_with_add_softmax")
npu_dropout_with_add_softmax_backward = _function("npu_dropout_with_add_softmax_backward")
npu_fast_gelu = _function("npu_fast_gelu")
npu_fast_gelu_backward = _function("npu_fast_gelu_backward")
npu_fusion_attention = _function("npu_fusion_attention")
npu_geglu = _function("npu_geglu")
npu_gelu = _function("npu_gelu")
npu_gelu_backward = _function("npu_gelu_backward")
npu_gemma_rms_norm = _function("npu_gemma_rms_norm")
npu_gru = _function("npu_gru")
npu_gru_backward = _function("npu_gru_backward")
npu_layer_norm_eval = _function("npu_layer_norm_eval")
npu_layernorm_grad = _function("npu_layernorm_grad")
npu_linear = _function("npu_linear")
npu_linear_backward = _function("npu_linear_backward")
npu_lstm = _function("npu_lstm")
npu_rms_norm = _function("npu_rms_norm")
npu_rms_norm_backward = _function("npu_rms_norm_backward")
npu_rotary_mul = _function("npu_rotary_mul")
npu_scaled_masked_softmax = _function("npu_scaled_masked_softmax")
npu_swiglu = _function("npu_swiglu")
npu_swiglu_backward = _function("npu_swiglu_backward")
