"""Chooses the next token of each sequence. `opforge.spec.sampling` defines the arguments.

A model's step leaves every cache cold, and looking a plan up then takes longer than its kernel.
So a decoding loop calls these operators through objects that hold on to their plans.
"""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...dispatch.operators import Operator
from ...dispatch.planning import Ready
from ...runtime.errors import KernelError
from ...spec.sampling import FAILED, MOST_TOKENS, STARTS, Filters

_FLOAT32 = torch.finfo(torch.float32)


def _check_scores(scores: Tensor) -> None:
    check.floats(scores=scores)
    check.rank(2, scores=scores)
    if not 0 < scores.shape[1] <= MOST_TOKENS:
        raise check.ArgumentError(
            f"scores must have 1 to {MOST_TOKENS} columns, but got {scores.shape[1]}"
        )


def _check_vector(name: str, vector: Tensor, dtype: torch.dtype, size: int, scores: Tensor) -> None:
    check.same_device(name, vector, "scores", scores)
    if vector.dtype != dtype or vector.shape != (size,) or not vector.is_contiguous():
        raise check.ArgumentError(f"{name} must be a contiguous vector of {size} {dtype}")


def _check_history(scores: Tensor, tokens: Tensor, header: Tensor) -> None:
    _check_scores(scores)
    if not scores.is_contiguous():
        raise check.ArgumentError("scores must be contiguous, since they are changed in place")
    _check_vector("tokens", tokens, torch.int64, tokens.numel(), scores)
    _check_vector("header", header, torch.int64, STARTS + len(scores), scores)


def is_normal(number: float) -> bool:
    """Returns whether this is a positive number within float32's normal range."""
    return _FLOAT32.tiny <= number <= _FLOAT32.max


def are_valid(filters: Filters) -> bool:
    """Returns whether `draw_tokens` takes these filters."""
    return (
        is_normal(filters.temperature)
        and min(filters.top_k, filters.least_kept) >= 1
        and 0 <= filters.top_p <= 1
        and 0 <= filters.min_p <= 1
    )


# The uniform numbers are float64 on any back end, so they have no say in the choice of one.
@declare("internal::draw_tokens", cpu_only=True, unread=1)
def draw_tokens(backend: Backend, scores: Tensor, uniforms: Tensor, filters: Filters) -> Tensor:
    _check_scores(scores)
    _check_vector("uniforms", uniforms, torch.float64, len(scores), scores)
    if not are_valid(filters):
        raise check.ArgumentError(f"a filter is out of its range in {filters}")
    return backend.draw_tokens(scores, uniforms, filters)


# The kernels of these two trust the header, so only `HistoryCall` may call them.


@declare("internal::penalise_repeats", cpu_only=True)
def penalise_repeats(
    backend: Backend, scores: Tensor, tokens: Tensor, header: Tensor, penalty: float
) -> None:
    _check_history(scores, tokens, header)
    backend.penalise_repeats(scores, tokens, header, penalty)


@declare("internal::ban_repeated_ngrams", cpu_only=True)
def ban_repeated_ngrams(
    backend: Backend, scores: Tensor, tokens: Tensor, header: Tensor, size: int
) -> None:
    _check_history(scores, tokens, header)
    if size < 1:
        raise check.ArgumentError(f"size must be positive, but got {size}")
    backend.ban_repeated_ngrams(scores, tokens, header, size)


def is_plain(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether this is an ordinary matrix on the CPU, as the classes below require."""
    return (
        type(matrix) is Tensor
        and matrix.dtype is dtype
        and matrix.is_cpu
        and matrix.ndim == 2
        and not matrix.requires_grad
        and not matrix.is_neg()
    )


def takes_scores(scores: Tensor) -> bool:
    """Returns whether these are plain float32 scores of a size that the operators take."""
    return is_plain(scores, torch.float32) and 0 < scores.shape[1] <= MOST_TOKENS


def _plan(operator: Operator, *args: Any) -> Ready | None:
    try:
        outcome = operator.planned.lookup(args, [])
    except KernelError as error:
        with routing.recover(error):
            return None
    return outcome if type(outcome) is Ready else None


class DrawCall:
    """Calls `draw_tokens` with one number for each row from torch's default generator."""

    def __init__(self, filters: Filters) -> None:
        self._filters = filters
        self._layout: Any = None

    def _prepare(self, scores: Tensor) -> None:
        self._layout = None  # in case planning raises
        self._uniforms = scores.new_empty(len(scores), dtype=torch.float64)
        self._ready = _plan(draw_tokens, scores, self._uniforms, self._filters)

    def __call__(self, scores: Tensor) -> Tensor:
        """Returns the draw for each row of plain scores."""
        layout = scores.shape, scores.stride(), scores.dtype
        if layout != self._layout:
            self._prepare(scores)
            self._layout = layout
        uniforms = self._uniforms.uniform_()
        if self._ready is None:
            return draw_tokens(scores, uniforms, self._filters)
        return self._ready.run((scores.data_ptr(), uniforms.data_ptr()))

    def redraw(self, row: int, filtered: Tensor) -> Tensor:
        """Draws from one row of filtered scores, with the number that the last call had for it."""
        return draw_tokens(filtered, self._uniforms[row : row + 1], Filters())[0]


class HistoryCall:
    """Calls an operator that changes scores according to a history. One plan serves any length."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._layout: Any = None

    def _prepare(self, scores: Tensor, option: float) -> None:
        self._layout = None  # in case planning raises
        self._fields = struct.Struct(f"{STARTS + len(scores)}q")
        self._bytes = bytearray(self._fields.size)
        self._header = torch.frombuffer(self._bytes, dtype=torch.int64)
        self._header_address = self._header.data_ptr()
        any_tokens = self._header[:1]  # the plan does not depend on how many there are
        self._ready = _plan(self._operator, scores, any_tokens, self._header, option)

    def __call__(
        self, scores: Tensor, history: Tensor, starts: Sequence[int], option: float
    ) -> bool:
        """Changes plain scores, given a plain int64 history and the first position of each row.

        It returns False, with the scores half changed, if a negative token would need a score.
        """
        layout = scores.shape, scores.stride(), scores.dtype, option
        if layout != self._layout:
            self._prepare(scores, option)
            self._layout = layout
        rows, length = history.shape
        if not rows == len(starts) == layout[0][0]:
            raise check.ArgumentError("history and starts must have a row for each row of scores")
        row_stride, column_stride = history.stride()
        self._fields.pack_into(self._bytes, 0, False, length, row_stride, column_stride, *starts)
        if self._ready is not None:
            self._ready.run((scores.data_ptr(), history.data_ptr(), self._header_address))
        elif rows and length:
            extent = (rows - 1) * row_stride + (length - 1) * column_stride + 1
            self._operator(scores, history.as_strided((extent,), (1,)), self._header, option)
        return not self._fields.unpack(self._bytes)[FAILED]
