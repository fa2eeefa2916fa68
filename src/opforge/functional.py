"""`torch.nn.functional`'s functions on our kernels. What they cannot take goes to PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from .dispatch import checks as _checks
from .dispatch import routing
from .ops.gemm import _linear
from .ops.rows import _add_softmax_dropout, _layer_norm, _softmax

__all__ = ["add_softmax_dropout", "layer_norm", "linear", "log_softmax", "softmax"]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # PyTorch also takes a vector of weights, and a bias that broadcasts.
    is_usual = has_torch_function_variadic(input, weight, bias) or (
        weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    )
    reason = None if is_usual else "the weight is not a matrix, or the bias is not its column"
    if routing.hands_over("linear", input, weight, bias, reason=reason):
        return F.linear(input, weight, bias)
    if input.dim() == 1:
        return _linear.linear.as_stock(input[None], weight, bias)[0]
    return _linear.linear.as_stock(input, weight, bias)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if routing.hands_over("layer_norm", input, weight, bias):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    return _layer_norm.layer_norm(input, normalized_shape, weight, bias, eps)[0]


_IMPLICIT_DIM = "dim is left to PyTorch's deprecated guess"


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    cast = input if dtype is None else input.to(dtype)
    if routing.hands_over("softmax", cast, reason=_IMPLICIT_DIM if dim is None else None):
        return F.softmax(cast, dim, _stacklevel + 1, dtype)
    return _softmax.softmax(cast, dim)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    cast = input if dtype is None else input.to(dtype)
    if routing.hands_over("log_softmax", cast, reason=_IMPLICIT_DIM if dim is None else None):
        return F.log_softmax(cast, dim, _stacklevel + 1, dtype)
    return _softmax.log_softmax(cast, dim)


def add_softmax_dropout(
    scores: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    p: float = 0.0,
    dim: int = -1,
    training: bool = True,
) -> Tensor:
    """Returns dropout(softmax(scale * scores + bias, dim), p, training), in the dtype of `scores`.

    `bias` broadcasts. The backward pass keeps only the probabilities and one bit an element.
    """
    _checks.probability("p", p)
    return _add_softmax_dropout.add_softmax_dropout(
        scores, bias, scale, p if training else 0.0, dim
    )
