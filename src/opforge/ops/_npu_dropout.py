"""Dropout with a mask of bits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import routing
from . import _checks as check
from ._dropout import check_seed
from ._registry import composite, primitive


def _mask_bytes(numel: int) -> int:
    return (numel + 127) // 128 * 16


@primitive("_draw_mask(Tensor seed, int numel, float p) -> Tensor")
def _draw_mask(seed: Tensor, numel: int, p: float) -> Tensor:
    check_seed(seed, seed)
    backend = routing.choose("_npu_dropout_gen_mask", seed.new_empty(0, dtype=torch.float32))
    bits = backend.draw_mask(seed, numel, p)[: _mask_bytes(numel)]
    return bits.clone() if p < 1 else torch.zeros_like(bits)


@composite(
    "_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *,"
    " bool? parallel=True, bool? sync=None) -> Tensor"
)
def gen_mask(self: Tensor, size: Sequence[int], p: float, seed: int, offset: int, **_: Any) -> Any:
    check.dense("self", self)
    check.probability("p", p)
    if min(size, default=0) < 0:
        raise check.ArgumentError(f"size must not be negative, but got {list(size)}")
    return _draw_mask(torch.tensor([seed, offset], device=self.device), math.prod(size), p)
