import torch
from torch import Tensor


def check_dropout(p: float, inplace: bool) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be in [0, 1], but got {p}")
    if inplace:
        raise ValueError("inplace must be False for a dropout with a byte mask")


def dropout_with_byte_mask(
    input1: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    check_dropout(p, inplace)
    return torch.dropout(input1, p, training)
