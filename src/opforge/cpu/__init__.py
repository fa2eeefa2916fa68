"""The SIMD back end. Each function does what its namesake in `opforge.reference` does."""

from ._new_cells import *  # noqa: F403
from ._new_pointwise import *  # noqa: F403
from ._new_rows import *  # noqa: F403
from .attention import attention_backward, attention_forward
from .dropout import dropout_backward, dropout_forward
from .layer_norm import (
    layer_norm_backward,
    layer_norm_forward,
    prepare_layer_norm_backward,
    prepare_layer_norm_forward,
)
from .linear import (
    linear_backward,
    linear_forward,
    linear_packed,
    matmul,
    pack_linear,
    prepare_linear,
    prepare_matmul,
)
from .log_softmax import log_softmax_backward, log_softmax_forward
from .masks import draw_mask
from .rnn import rnn_backward, rnn_forward, rnn_inference
from .rnn_weights import pack_rnn
from .softmax import (
    add_softmax_dropout_backward,
    add_softmax_dropout_forward,
    softmax_backward,
    softmax_forward,
)
from .tuning import loses_to_torch, mkl_holds_back
