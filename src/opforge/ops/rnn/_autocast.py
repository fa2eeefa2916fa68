"""The casts that give a recurrent layer stock's dtypes under autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...dispatch import costs, routing


def recurrent(tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """Casts the input, the state and the parameters. Returns None to leave the call to stock.

    Stock lowers only the products, and so returns the state's dtype, or float32 if that and the
    products' differ. We run everything in the dtype of the result.
    """
    input, hx = tensors[:2]
    if not torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
        return tensors
    lowered = torch.get_autocast_dtype("cpu")
    if not all(map(routing.is_autocast, tensors)):
        return None
    asks_cost_model = not torch.compiler.is_compiling() and routing.is_automatic()
    if asks_cost_model and costs.loses_to_torch(lowered, 0, is_steady=True):
        return None
    return [tensor.to(torch.promote_types(hx.dtype, lowered)) for tensor in tensors]
