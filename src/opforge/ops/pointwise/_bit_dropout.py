"""Dropout with a mask of bits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...spec import philox


def _mask_bytes(numel: int) -> int:
    """Returns the size of a mask in `torch_npu`, which pads it to 128 bits."""
    return (numel + 127) // 128 * 16


def _drawn(backend: Backend, seed: Tensor, numel: int, p: float) -> Tensor:
    """Draws a mask for the caller, without the room that a back end leaves at the end."""
    bits = backend.draw_mask(seed, numel, p)[: _mask_bytes(numel)]
    return backend.converted(bits, torch.uint8) if p < 1 else backend.zeros_like(bits)


@declare("internal::draw_mask", label="_npu_dropout_gen_mask")
def _draw_beside(backend: Backend, _: Tensor, seed: Tensor, numel: int, p: float) -> Tensor:
    """Draws a mask. The first tensor is there to pick the back end, which goes by floats."""
    check.seed(seed, seed)
    return _drawn(backend, seed, numel, p)


@declare("opforge::_draw_mask(Tensor seed, int numel, float p) -> Tensor")
def _draw_mask(seed: Tensor, numel: int, p: float) -> Tensor:
    return _draw_beside(seed.new_empty(0, dtype=torch.float32), seed, numel, p)


@declare(
    "opforge::_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed,"
    " int offset, *, bool? parallel=True, bool? sync=None) -> Tensor",
    is_public=True,
    is_composite=True,
)
def gen_mask(self: Tensor, size: Sequence[int], p: float, seed: int, offset: int, *_: Any) -> Any:
    check.dense("self", self)
    check.probability("p", p)
    if min(size, default=0) < 0:
        raise check.ArgumentError(f"size must not be negative, but got {list(size)}")
    return _draw_mask(philox.given_seed(seed, offset, self.device), math.prod(size), p)


def _check(self: Tensor, p: float) -> None:
    check.floats(self=self)
    check.probability("p", p)


def _check_mask(self: Tensor, mask: Tensor, p: float) -> None:
    _check(self, p)
    check.buffer("mask", mask, torch.uint8, _mask_bytes(self.numel()), self)


@declare(
    "opforge::_apply_mask(Tensor self, Tensor mask, float p) -> Tensor", label="npu_dropout_do_mask"
)
def apply_mask(backend: Backend, self: Tensor, mask: Tensor, p: float) -> Tensor:
    _check_mask(self, mask, p)
    dense = mask if mask.is_contiguous() else backend.converted(mask, torch.uint8)
    return backend.apply_mask(self, dense.view(-1), philox.boost(p))


@declare(
    "opforge::_draw_and_apply_mask(Tensor self, Tensor seed, float p) -> (Tensor, Tensor)",
    label="_npu_dropout",
)
def draw_and_apply_mask(backend: Backend, self: Tensor, seed: Tensor, p: float) -> Any:
    _check(self, p)
    check.seed(seed, self)
    mask = _drawn(backend, seed, self.numel(), p)
    return backend.apply_mask(self, mask, philox.boost(p)), mask


# The reference would ask for the value of a symbolic size.
@draw_and_apply_mask.register_fake
def _drawn_like(self: Tensor, seed: Tensor, p: float) -> tuple[Tensor, Tensor]:
    _check(self, p)
    check.seed(seed, self)
    return self.new_empty(self.shape), self.new_empty(_mask_bytes(self.numel()), dtype=torch.uint8)


@apply_mask.register_fake
def _masked_like(self: Tensor, mask: Tensor, p: float) -> Tensor:
    _check_mask(self, mask, p)
    return self.new_empty(self.shape)


@apply_mask.derivative()
@draw_and_apply_mask.derivative("output", "mask")
def _grads(grad_output: Tensor, mask: Tensor, p: float) -> Grads:
    """Applies the same mask, which is the derivative to any order."""
    return {"self": apply_mask(grad_output, mask, p)}


@declare(
    "opforge::_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)",
    is_public=True,
    is_composite=True,
    tags=[torch.Tag.nondeterministic_seeded],
)
def npu_dropout(self: Tensor, p: float) -> tuple[Tensor, Tensor]:
    check.floats_in_memory(self=self)  # before the generator moves
    check.probability("p", p)
    return draw_and_apply_mask(self, philox.new_seed(self.device), p)


@declare(
    "opforge::npu_dropout_do_mask(Tensor self, Tensor mask, float p) -> (Tensor, Tensor)",
    is_composite=True,
)
def do_mask(self: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return apply_mask(self, mask, p), mask.clone()
