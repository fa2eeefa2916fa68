"""How contenders are checked and timed."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..aten._switch import switch
from ..dispatch.explaining import explain
from ..testing.tolerance import LIMITS, relative_error

_SAMPLE_SECONDS = 0.002  # short calls are timed in batches this long
_TURN_SECONDS = 0.1
_SETTLE_SECONDS = 0.03  # for the previous contender's workers to stop spinning


@dataclass(frozen=True)
class Contender:
    """One way to compute a case's answer.

    Several may share a name, as settings of one peer. The fastest then stands for that peer.
    """

    name: str
    run: Callable[[], Any]  # returns a tensor, an array, or a sequence of them
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    answers_alike: bool = True  # False for other maths, or another random stream
    answer: Callable[[], Any] | None = None  # what is checked, if not the result of `run`
    share: float = 1.0  # the part of its time that counts, if it does more work than we do
    times_itself: bool = False  # if so, `run` returns the seconds that count, once in a turn


@dataclass(frozen=True)
class Loss:
    """A distance from the expected answer, for contenders that trade accuracy for speed."""

    name: str
    between: Callable[[torch.Tensor, torch.Tensor], float]
    limit: float  # beyond which it is a different computation


@dataclass(frozen=True)
class Benchmark:
    """Our contender and its peers on one input, with what to check and report."""

    ours: Contender
    peers: Sequence[Contender]
    expected: Callable[[], Any]
    dtype: torch.dtype = torch.float32
    flops: float = 0
    moved_bytes: int = 0  # the least that must be read and written, if memory is the limit
    device: str = "cpu"
    splits_gain: bool = False  # whether to time ours without the pool too
    weighs_memory: bool = False  # whether to compare peak memory with the first peer's
    weighs_growth: bool = False  # whether that leaves out what the process held before
    tolerance: float = 1.0  # times the policy's, for results that pass through many operators
    losses: Sequence[Loss] = ()  # in place of a tolerance
    read_bytes: int = 0  # the least that must be read, if reading is the limit
    may_decline: bool = False  # whether routing may leave all of our side to PyTorch


@dataclass(frozen=True)
class Case:
    """A named benchmark, whose tensors are made only when it is built."""

    group: str
    label: str
    build: Callable[[], Benchmark]

    @property
    def name(self) -> str:
        return f"{self.group} {self.label}"


def seconds_of(function: Callable[..., Any], *args: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def tensors_of(result: Any) -> list[torch.Tensor]:
    results = result if isinstance(result, list | tuple) else [result]
    return [torch.as_tensor(array) for array in results]


def losses(benchmark: Benchmark) -> dict[Loss, dict[str, float]]:
    """Returns each loss of each contender. Of those that share a name, the worst counts."""
    found: dict[Loss, dict[str, float]] = {loss: {} for loss in benchmark.losses}
    if not found:
        return found
    expected = benchmark.expected()
    for contender in benchmark.ours, *benchmark.peers:
        with contender.context():
            answer = torch.as_tensor((contender.answer or contender.run)())
        for loss, values in found.items():
            worst = values.get(contender.name, 0.0)
            values[contender.name] = max(loss.between(answer, expected), worst)
    return found


def wrong_answers(benchmark: Benchmark) -> list[str]:
    """Returns the names of the contenders whose answers are off.

    Peers get ten times our tolerance, since the aim is only to catch a different computation.
    """
    expected = tensors_of(benchmark.expected())
    our_limit = LIMITS[benchmark.dtype] * benchmark.tolerance
    wrong = []
    for contender in benchmark.ours, *benchmark.peers:
        if contender.answers_alike:
            with contender.context():
                found = tensors_of((contender.answer or contender.run)())
            limit = our_limit if contender is benchmark.ours else 10 * our_limit
            if any(relative_error(*pair) > limit for pair in zip(found, expected, strict=True)):
                wrong.append(contender.name)
    return wrong


def is_declined(benchmark: Benchmark) -> bool:
    """Says whether our side runs no kernel of ours, so that its ratio shows little but noise."""
    if not benchmark.may_decline:
        return False
    with benchmark.ours.context(), explain() as calls:
        benchmark.ours.run()
    return all(call.backend == "torch" for call in calls)


def _best_of_a_turn(contender: Contender, device: str) -> float:
    """Returns the least time of one call, over the samples that fit in a turn."""
    # Inductor leaves threads behind, beside which our kernels would stay in every peer's way.
    switch(False, others_are_idle=True)
    time.sleep(_SETTLE_SECONDS)
    run = contender.run
    if contender.times_itself:
        with contender.context():
            return run()
    calls = 1
    samples = 0
    best = float("inf")
    finish = torch.get_device_module(device).synchronize
    with contender.context():
        finish()
        deadline = time.perf_counter() + _TURN_SECONDS
        while samples < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            for _ in range(calls):
                run()
            finish()
            best = min(best, (time.perf_counter() - start) / calls)
            calls = max(1, int(_SAMPLE_SECONDS / best))
            samples += 1
    return best


def best_seconds(contenders: Sequence[Contender], rounds: int, device: str) -> dict[str, float]:
    """Returns each contender's least time, since noise only adds to it.

    The contenders take turns, so that a noisy spell hits all of them.
    """
    best: dict[str, float] = {}
    for _ in range(rounds):
        for contender in contenders:
            seconds = _best_of_a_turn(contender, device) * contender.share
            best[contender.name] = min(seconds, best.get(contender.name, seconds))
    return best
