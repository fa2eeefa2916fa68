"""Dropout with a mask of bits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import routing
from ..dispatch.operators import composite, primitive
from ..spec import philox
from ._dropout import check_seed


def _mask_bytes(numel: int) -> int:
    return (numel + 127) // 128 * 16


def _drawn(backend: Any, seed: Tensor, numel: int, p: float) -> Tensor:
    """A caller's mask has none of the room that a back end leaves at the end of its own."""
    bits = backend.draw_mask(seed, numel, p)[: _mask_bytes(numel)]
    return bits.clone() if p < 1 else torch.zeros_like(bits)


@primitive("_draw_mask(Tensor seed, int numel, float p) -> Tensor")
def _draw_mask(seed: Tensor, numel: int, p: float) -> Tensor:
    check_seed(seed, seed)
    backend = routing.choose("_npu_dropout_gen_mask", seed.new_empty(0, dtype=torch.float32))
    return _drawn(backend, seed, numel, p)


@composite(
    "_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *,"
    " bool? parallel=True, bool? sync=None) -> Tensor"
)
def gen_mask(self: Tensor, size: Sequence[int], p: float, seed: int, offset: int, **_: Any) -> Any:
    check.dense("self", self)
    check.probability("p", p)
    if min(size, default=0) < 0:
        raise check.ArgumentError(f"size must not be negative, but got {list(size)}")
    return _draw_mask(philox.given_seed(seed, offset, self.device), math.prod(size), p)


def _check(self: Tensor, p: float) -> None:
    check.floats(self=self)
    check.probability("p", p)


@primitive("_apply_mask(Tensor self, Tensor mask, float p) -> Tensor")
def _apply_mask(self: Tensor, mask: Tensor, p: float) -> Tensor:
    _check(self, p)
    check.buffer("mask", mask, torch.uint8, _mask_bytes(self.numel()), self)
    backend = routing.choose("npu_dropout_do_mask", self)
    return backend.apply_mask(self, mask.reshape(-1), philox.boost(p))


@primitive("_draw_and_apply_mask(Tensor self, Tensor seed, float p) -> (Tensor, Tensor)")
def _draw_and_apply_mask(self: Tensor, seed: Tensor, p: float) -> tuple[Tensor, Tensor]:
    _check(self, p)
    check_seed(seed, self)
    backend = routing.choose("_npu_dropout", self)
    mask = _drawn(backend, seed, self.numel(), p)
    return backend.apply_mask(self, mask, philox.boost(p)), mask


class _Masked(torch.autograd.Function):
    """Applying a mask is its own derivative, to any order."""

    @staticmethod
    def forward(ctx: Any, self: Tensor, mask: Tensor, p: float) -> Tensor:
        output = _apply_mask(self, mask, p)
        ctx.save_for_backward(mask)
        ctx.p = p
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        return None if grad is None else _apply_mask(grad, *ctx.saved_tensors, ctx.p), None, None


class _DrawnAndMasked(_Masked):
    @staticmethod
    def forward(ctx: Any, self: Tensor, seed: Tensor, p: float) -> Any:
        output, mask = _draw_and_apply_mask(self, seed, p)
        ctx.save_for_backward(mask)
        ctx.set_materialize_grads(False)
        ctx.p = p
        return output, mask


_apply_mask.with_grad = _Masked.apply
_draw_and_apply_mask.with_grad = _DrawnAndMasked.apply


@composite(
    "_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)", torch.Tag.nondeterministic_seeded
)
def npu_dropout(self: Tensor, p: float) -> tuple[Tensor, Tensor]:
    _check(self, p)  # before the generator moves
    check.has_memory("self", self)
    return _draw_and_apply_mask(self, philox.new_seed(self.device), p)


@composite("npu_dropout_do_mask(Tensor self, Tensor mask, float p) -> (Tensor, Tensor)")
def do_mask(self: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return _apply_mask(self, mask, p), mask.clone()
