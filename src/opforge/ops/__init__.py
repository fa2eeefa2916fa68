"""The operators, with the schemas of their `torch_npu` and `aten` namesakes, on any device.

Each is also `torch.ops.opforge.<name>`. docs/operators.md has the formulas and shapes.
"""

from . import (
    _add_softmax_dropout,
    _fusion_attention,
    _gru,
    _layer_norm,
    _linear,
    _npu_gru,
    _softmax,
)
from ._public import function as _function

__all__ = [
    "_log_softmax_backward_data",
    "gru",
    "native_layer_norm_backward",
    "npu_dropout_with_add_softmax",
    "npu_dropout_with_add_softmax_backward",
    "npu_fusion_attention",
    "npu_gru",
    "npu_gru_backward",
    "npu_layernorm_grad",
    "npu_linear",
    "npu_linear_backward",
]


npu_dropout_with_add_softmax = _function("npu_dropout_with_add_softmax")
npu_dropout_with_add_softmax_backward = _function("npu_dropout_with_add_softmax_backward")
native_layer_norm_backward = _function("native_layer_norm_backward")
npu_layernorm_grad = _function("npu_layernorm_grad")
_log_softmax_backward_data = _function("_log_softmax_backward_data")
npu_linear = _function("npu_linear")
npu_linear_backward = _function("npu_linear_backward")
npu_gru = _function("npu_gru")
npu_gru_backward = _function("npu_gru_backward")
gru = _function("gru")
npu_fusion_attention = _function("npu_fusion_attention")
from . import _new_rows  # noqa
from ._new_rows import *  # noqa: F403, E402

__all__ += _new_rows.__all__
from . import _new_pointwise  # noqa
from ._new_pointwise import *  # noqa: F403, E402

__all__ += _new_pointwise.__all__
from . import _new_cells  # noqa
from ._new_cells import *  # noqa: F403, E402

__all__ += _new_cells.__all__
