"""Chooses the micro-kernels and the block sizes, and measures what waking the pool costs."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .. import backend, freeze, functional, jit, ops
from ..backends.cpu.gemm.microkernels.table import rival_instructions
from ..backends.cpu.tuning import least_streamed_bytes
from ..bench import limits
from ..bench.benchmarks import seconds_of
from ..bench.building import inferring, random
from ..runtime.cpu_profile import Tuning
from ..testing.rounding import precision
from ..testing.tolerance import INT8_INPUT_ERROR, LIMITS, TF32_ERROR
from .timing import ROUNDS, Estimate, check_answer, is_loaded, least_seconds

# A call, its answer, and the error that it may have.
_Work = tuple[Callable[[], Any], torch.Tensor, float]

_LEAST_GAIN = 1.03  # for which the built-in choice gives way
_KCS = 128, 256, 384, 512
_L2_EIGHTHS = 2, 4, 6
# (rows, inputs, outputs) for each thread. In the first, the weights' packing counts.
_SHAPES = (96, 1536, 768), (512, 768, 768), (320, 2048, 512)
_MOST_SCALED_THREADS = 16
_WAKINGS = 200
# Beyond the waking itself, the threads have to fetch their data from the caller's cache.
_WAKING_MARGIN = 2
_LEAST_WAKE_WORK = 1 << 18


def _operands(dtype: torch.dtype) -> Iterator[list[torch.Tensor]]:
    scale = min(torch.get_num_threads(), _MOST_SCALED_THREADS)
    for rows, inputs, outputs in _SHAPES:
        yield random((rows * scale, inputs), (outputs, inputs), dtype=dtype)


def _products(dtype: torch.dtype, limit: float) -> list[_Work]:
    return [
        (partial(ops.npu_linear, x, weight), x.double() @ weight.double().T, limit)
        for x, weight in _operands(dtype)
    ]


def _quantised_products() -> list[_Work]:
    works: list[_Work] = []
    for x, weight in _operands(torch.float32):
        layer = nn.Linear(*weight.shape[::-1])
        exact = inferring(copy.deepcopy(layer).double(), x.double())()
        works.append((inferring(freeze(layer, "int8"), x), exact, INT8_INPUT_ERROR))
    return works


def _fastest(incumbent: Tuning, rivals: Sequence[Tuning], works: Sequence[_Work]) -> Tuning:
    """Returns the rival that beats the incumbent by most in a poor round, if any clearly does."""
    targets = [replace(jit.target(), tuning=tuning) for tuning in (incumbent, *rivals)]

    def seconds(target: jit.Target) -> float:
        with jit.use_target(target), backend("cpu"):
            return geometric_mean([least_seconds(run) for run, *_ in works])

    for target in targets:
        with jit.use_target(target), backend("cpu"):
            for run, exact, limit in works:
                check_answer(f"a kernel with {target.tuning}", run(), exact, limit)
    rounds = [list(map(seconds, targets)) for _ in range(ROUNDS)]
    gains = [
        Estimate.of([times[0] / times[index] for times in rounds]).low
        for index in range(1, len(targets))
    ]
    if max(gains) < _LEAST_GAIN or is_loaded():
        return incumbent
    return rivals[gains.index(max(gains))]


def _with_blocks(tuning: Tuning) -> Tuning:
    sizes = itertools.product(_KCS, _L2_EIGHTHS)
    rivals = [tuning._replace(kc=kc, l2_eighths=eighths) for kc, eighths in sizes]
    best = _fastest(tuning, rivals, works := _products(torch.float32, LIMITS[torch.float32]))
    # The best of many may only have been lucky, so it has to win again.
    return tuning if best == tuning else _fastest(tuning, [best], works)


def _with_int8(tuning: Tuning) -> Tuning:
    names = rival_instructions(torch.int8)
    rivals = [tuning._replace(avoided=tuple(names[:count])) for count in range(min(len(names), 2))]
    rivals = [rival for rival in rivals if rival != tuning]
    return _fastest(tuning, rivals, _quantised_products()) if rivals else tuning


def _with_kind(kind: str, dtype: torch.dtype, tuning: Tuning) -> Tuning:
    """Turns a kind of micro-kernel on or off, if the CPU has an instruction for it."""
    if not rival_instructions(dtype):
        return tuning
    kinds = {other: needs for other, needs in tuning.fast_kinds.items() if other != kind}
    if not tuning.is_fast(kind, jit.target().has):
        kinds[kind] = ()
    rival = tuning._replace(fast_kinds=kinds)
    if dtype is torch.bfloat16:
        return _fastest(tuning, [rival], _products(dtype, LIMITS[dtype]))
    with precision("high"):
        return _fastest(tuning, [rival], _products(torch.float32, TF32_ERROR))


def _with_streaming(tuning: Tuning) -> Tuning:
    x = torch.randn(3 * least_streamed_bytes() // 4096, 1024)
    limit = 2 * LIMITS[torch.float32]
    works = [
        (partial(functional.layer_norm, x, [1024]), F.layer_norm(x, [1024]), limit),
        (partial(functional.softmax, x, 1), x.softmax(1), limit),
    ]
    return _fastest(tuning, [tuning._replace(streams=not tuning.streams)], works)


@jit.kernel
def _idle_kernel(team: jit.Team) -> None:
    """Does nothing, so that a launch of it takes only the time to reach its threads."""


def _with_waking(tuning: Tuning) -> Tuning:
    """Sets the work that one thread does while the pool wakes, as for a pool of two."""
    threads = torch.get_num_threads()
    if threads == 1 or is_loaded():
        return tuning
    alone, shared = (jit.bind(_idle_kernel, count) for count in (1, threads))
    waking = median(seconds_of(shared) - seconds_of(alone) for _ in range(_WAKINGS))
    peak = limits.peak(2e8 * threads)
    per_second = 1e8 / (least_seconds(peak.run) * peak.share)  # of one thread
    work = _WAKING_MARGIN * waking * per_second * threads / (threads - 1) / math.sqrt(threads / 2)
    return tuning._replace(wake_work=1 << round(math.log2(max(work, _LEAST_WAKE_WORK))))


STEPS: tuple[Callable[[Tuning], Tuning], ...] = (
    _with_blocks,
    _with_int8,
    partial(_with_kind, "bf16", torch.bfloat16),
    partial(_with_kind, "int16", torch.int16),
    _with_streaming,
    _with_waking,
)
