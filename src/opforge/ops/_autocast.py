"""The casts that give stock's dtypes under autocast. The operators themselves have no rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import routing


def _is_eligible(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_cpu and tensor.dtype in routing.KERNEL_DTYPES


def linear(*tensors: Any) -> Sequence[Any]:
    if not torch.is_autocast_enabled("cpu"):
        return tensors
    dtype = torch.get_autocast_dtype("cpu")
    return [each.to(dtype) if _is_eligible(each) else each for each in tensors]


def recurrent(tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """The input, the state and the parameters, cast; or None if the call is better left to stock.

    Stock lowers only the products, and so returns the state's dtype, or float32 if that and the
    products' differ. We run everything in the dtype of the result.
    """
    input, hx = tensors[:2]
    if not torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
        return tensors
    lowered = torch.get_autocast_dtype("cpu")
    if not all(map(_is_eligible, tensors)):
        return None
    if not torch.compiler.is_compiling() and routing.prefers_torch(
        input, 0, lowered, is_steady=True
    ):
        return None
    return [each.to(torch.promote_types(hx.dtype, lowered)) for each in tensors]
