"""The SIMD back end. Each function does what its namesake in `opforge.backends.reference` does."""

from .attention.launches import attention_backward, attention_forward
from .gemm.linear import linear_backward, linear_forward, matmul, prepare_linear, prepare_matmul
from .pointwise.activations import (
    activation_backward,
    activation_forward,
    gated_backward,
    gated_forward,
    prepare_activation_backward,
    prepare_activation_forward,
    prepare_gated_backward,
    prepare_gated_forward,
)
from .pointwise.dropout import apply_mask, dropout_backward, dropout_forward
from .pointwise.masks import draw_mask
from .pointwise.rotary import prepare_rotary_product, rotary_product, rotary_table_backward
from .rnn.layers import rnn_backward, rnn_forward, rnn_inference
from .rows.cross_entropy import cross_entropy_backward, cross_entropy_forward
from .rows.layer_norm import (
    layer_norm_backward,
    layer_norm_forward,
    prepare_layer_norm_backward,
    prepare_layer_norm_forward,
)
from .rows.log_softmax import log_softmax_backward, log_softmax_forward
from .rows.softmax import (
    add_softmax_dropout_backward,
    add_softmax_dropout_forward,
    masked_softmax_backward,
    masked_softmax_forward,
    softmax_backward,
    softmax_forward,
)
from .verdicts import (
    conditions,
    loses_to_torch,
    product_loses_to_torch,
    recurrence_loses_to_torch,
    shape_loses_to_torch,
)
