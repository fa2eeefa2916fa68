"""The formulas in plain PyTorch, for any device and dtype. They define what a back end does.

Arguments have been checked, and `dim` is not negative. Results are contiguous, rounded once, and
share memory with nothing. All of it is differentiable, which is where second derivatives come from.
"""

from ._new_cells import *  # noqa: F403
from ._new_pointwise import *  # noqa: F403
from ._new_rows import *  # noqa: F403
from .attention import attention_backward, attention_forward
from .dropout import draw_mask, dropout_backward, dropout_forward
from .layer_norm import layer_norm_backward, layer_norm_forward
from .linear import linear_backward, linear_forward, matmul
from .log_softmax import log_softmax_backward, log_softmax_forward
from .rnn import rnn_backward, rnn_forward
from .softmax import (
    add_softmax_dropout_backward,
    add_softmax_dropout_forward,
    softmax_backward,
    softmax_forward,
)
