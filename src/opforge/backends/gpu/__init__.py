"""The Triton back end. Each function does what its namesake in the reference does."""

from typing import TYPE_CHECKING

from .cross_entropy import cross_entropy_backward, cross_entropy_forward
from .devices import IS_INTERPRETED, TRITON_VERSION, refusal
from .dropout import apply_mask, draw_mask, dropout_backward, dropout_forward
from .gru import rnn_backward, rnn_forward
from .layer_norm import layer_norm_backward, layer_norm_forward
from .linear import linear_backward, linear_forward, matmul
from .log_softmax import log_softmax_backward, log_softmax_forward
from .softmax import (
    add_softmax_dropout_backward,
    add_softmax_dropout_forward,
    masked_softmax_backward,
    masked_softmax_forward,
    softmax_backward,
    softmax_forward,
)

if TYPE_CHECKING:
    from .. import TritonBackend, gpu

    _conforms: TritonBackend = gpu
