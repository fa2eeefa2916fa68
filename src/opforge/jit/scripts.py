"""Runs many plans one after another, on buffers that they share, without returning to Python.

A *script* says which buffers each step uses, and holds for all sizes. The steps' plans, and the
places of the buffers, come beside it.
"""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from .control import loop, when
from .executor import run_launches
from .foreign import at_address, leave, on_stack, word
from .functions import routine
from .pointers import CACHE_LINE, Pointer
from .values import Int, Value, where

MOST_BUFFERS = 62  # of one step
# An arena begins with an int64 that a kernel sets if an index is out of range. The scratch follows.
FAILURE_BYTES = CACHE_LINE
BAD_INDEX = -1


@routine
def _run_steps(
    script: Pointer,
    programs: Pointer,
    offsets: Pointer,
    addresses: Pointer,
    arena: Pointer,
    start: Int,
    stop: Int,
) -> Value:
    """Step s has the buffers from script[script[s]] to script[script[s + 1]].

    A buffer b is at `addresses[b]`, or if it is negative, `offsets[~b]` bytes into the arena.
    Returns 0, `BAD_INDEX`, or torch's code if its thread pool fails.
    """
    slots = on_stack(2 + MOST_BUFFERS)
    slots[0], slots[1], arena[0] = word(0), word(arena) + FAILURE_BYTES, word(0)
    for step in loop(start, stop):
        for at in loop(script[step], script[step + 1]):
            buffer = script[at]
            place = (addresses + buffer).unless(buffer < 0, offsets + ~buffer)[0]
            slots[2 + at - script[step]] = place + where(buffer < 0, word(arena), 0)
        error = run_launches(at_address(programs[step]), slots)
        with when((error != 0) | (arena[0] != 0)):
            leave(where(error != 0, error, BAD_INDEX))
    return word(0)


@cache
def run_steps() -> Any:
    """It releases the GIL."""
    kinds = [ctypes.c_void_p] * 5 + [ctypes.c_int64] * 2
    return ctypes.CFUNCTYPE(ctypes.c_int64, *kinds)(_run_steps.address(*[torch.int64] * 5))


def words(numbers: Sequence[int]) -> bytes:
    return array("q", numbers).tobytes()


def script_of(steps: Sequence[Sequence[int]]) -> bytes:
    starts = [len(steps) + 1]
    for buffers in steps:
        assert len(buffers) <= MOST_BUFFERS
        starts.append(starts[-1] + len(buffers))
    return words([*starts, *(buffer for buffers in steps for buffer in buffers)])
