"""The Triton back end. Each function does what its namesake in `opforge.reference` does."""

from ._new_cells import *  # noqa: F403
from ._new_pointwise import *  # noqa: F403
from ._new_rows import *  # noqa: F403
from .devices import IS_INTERPRETED, TRITON_VERSION, refusal
from .dropout import draw_mask, dropout_backward, dropout_forward
from .gru import rnn_backward, rnn_forward
from .layer_norm import layer_norm_backward, layer_norm_forward
from .linear import linear_backward, linear_forward, matmul
from .log_softmax import log_softmax_backward, log_softmax_forward
from .softmax import (
    add_softmax_dropout_backward,
    add_softmax_dropout_forward,
    softmax_backward,
    softmax_forward,
)
