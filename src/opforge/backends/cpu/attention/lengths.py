"""Reads the lengths of a key-value cache at run time, and picks the launch that suits them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    INT64,
    Address,
    Int,
    Pointer,
    Team,
    Variable,
    kernel,
    loop,
    maximum,
    minimum,
)
from ....runtime.recording import empty, table
from ....spec.attention import KeyValueCache


class _GivenLengths(NamedTuple):
    start: Address
    stride: Int  # 0 if one length stands for all
    sequences: Int


class _LengthRanges(NamedTuple):
    limits: Address  # descending, from the capacity to -1
    count: Int
    holds_longest: Address  # an int64 for each range between two limits


@kernel
def _lengths_kernel(
    team: Team, given: _GivenLengths, clamped: Pointer, ranges: _LengthRanges
) -> None:
    limits = ranges.limits
    longest = Variable(0)
    for sequence in loop(0, given.sequences):
        length = given.start[sequence * given.stride].to(INT64)
        clamped[sequence] = valid = minimum(maximum(length, 0), limits[0])
        longest.set(maximum(longest, valid))
    for index in loop(0, ranges.count):
        is_within = (longest <= limits[index]) & (longest > limits[index + 1])
        ranges.holds_longest[index] = is_within.to(INT64)


def read_lengths(
    cache: KeyValueCache, sequences: int, limits: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Returns each sequence's length, clamped to the capacity, and a flag for each of the `limits`.

    The limits descend from the capacity. Only the lowest that no length exceeds has its flag set.
    """
    stride = cache.lengths.stride(0) if cache.lengths.numel() > 1 else 0
    given = _GivenLengths(cache.lengths, stride, sequences)
    clamped = empty((sequences,), torch.int64)
    flags = empty((len(limits),), torch.int64)
    ranges = _LengthRanges(table([*limits, -1]), len(limits), flags)
    _lengths_kernel(1, given, clamped, ranges)
    return clamped, flags
