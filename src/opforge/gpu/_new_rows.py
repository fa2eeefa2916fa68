"""Exports of operators under construction."""

from .cross_entropy import cross_entropy_backward, cross_entropy_forward
from .softmax import masked_softmax_backward, masked_softmax_forward

__all__ = [
    "cross_entropy_backward",
    "cross_entropy_forward",
    "masked_softmax_backward",
    "masked_softmax_forward",
]
