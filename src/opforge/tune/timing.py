"""Times rivals in turns, and tells a difference from noise.

A *ratio* is a rival's speed over the incumbent's, from one round. The rivals take turns within a
round, so that a slow spell of the machine hits all of them.
"""

import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from statistics import fmean, median, quantiles
from typing import Any, NamedTuple

import torch

from ..bench import limits
from ..bench.benchmarks import seconds_of, tensors_of
from ..testing.tolerance import relative_error

ROUNDS = 5
_TURN_SECONDS = 0.005
# Data that just fits in L3 takes this many calls to settle there, which can change the winner.
_SETTLING_CALLS = 16
_LONGEST_TURN_SECONDS = 0.016
_LOAD_SAMPLES = 24
_LEAST_UNLOADED_SHARE = 0.7  # of the time that our threads run; slow cores keep fast ones waiting
_MOST_UNLOADED_SLOWDOWN = 1.5
_MOST_QUIET_SPREAD = 1.2  # between the quartiles of a probe's ratios


class WrongAnswer(Exception):
    """A kernel's result is not PyTorch's."""


class TooNoisy(Exception):
    """Most of the timings would say nothing."""


class Estimate(NamedTuple):
    """The quartiles and the median of some ratios."""

    low: float
    middle: float
    high: float

    @staticmethod
    def of(ratios: Sequence[float]) -> "Estimate":
        """Returns the estimate. Too few ratios allow any value."""
        if len(ratios) < ROUNDS:
            return Estimate(math.ulp(0), 1, 1 / math.ulp(1))
        low, _, high = quantiles(ratios, method="inclusive")
        return Estimate(low, median(ratios), high)

    @property
    def is_tight(self) -> bool:
        return self.high <= _MOST_QUIET_SPREAD * self.low


def check_answer(name: str, found: Any, expected: Any, limit: float) -> None:
    for actual, wanted in zip(tensors_of(found), tensors_of(expected), strict=True):
        if (error := relative_error(actual, wanted)) > limit:
            raise WrongAnswer(f"{name} has a relative error of {error:.1e}, beyond {limit:.1e}")


def least_seconds(run: Callable[[], Any]) -> float:
    """Returns a call's least time in one turn. The first may have to plan, and never counts."""
    run()
    least = math.inf
    start = time.perf_counter()
    for calls in itertools.count(1):
        least = min(least, seconds_of(run))
        seconds = _TURN_SECONDS if calls >= _SETTLING_CALLS else _LONGEST_TURN_SECONDS
        if time.perf_counter() - start >= seconds:
            break
    return least


def is_loaded() -> bool:
    """Says whether other programs are taking turns on our cores.

    That can slow one rival more than another in every round, so their ratios would not show it.
    """
    run = limits.peak(2e8 * torch.get_num_threads()).run
    run()
    start = time.process_time()
    times = [seconds_of(run) for _ in range(_LOAD_SAMPLES)]
    share = (time.process_time() - start) / sum(times) / torch.get_num_threads()
    is_starved = share < _LEAST_UNLOADED_SHARE and os.name == "posix"  # Windows counts too coarsely
    return is_starved or fmean(times) > _MOST_UNLOADED_SLOWDOWN * min(times)
