"""The formulas in plain PyTorch, for any device and dtype. They define what a back end does.

Arguments have been checked, and `dim` is not negative. Results are contiguous, rounded once, and
share memory with nothing. All of it is differentiable, which is where second derivatives come from.
"""

from .activations import activation_backward, activation_forward, gated_backward, gated_forward
from .attention import attention_backward, attention_forward
from .cross_entropy import cross_entropy_backward, cross_entropy_forward
from .dropout import apply_mask, draw_mask, dropout_backward, dropout_forward
from .layer_norm import layer_norm_backward, layer_norm_forward
from .linear import linear_backward, linear_forward, matmul
from .log_softmax import log_softmax_backward, log_softmax_forward
from .rnn import rnn_backward, rnn_forward
from .rotary import rotary_product, rotary_table_backward
from .softmax import (
    add_softmax_dropout_backward,
    add_softmax_dropout_forward,
    masked_softmax_backward,
    masked_softmax_forward,
    softmax_backward,
    softmax_forward,
)
