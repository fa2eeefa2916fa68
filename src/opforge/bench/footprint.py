"""What the pool of outputs gains in time, and what a step costs in memory."""

import ctypes
import gc
import multiprocessing
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..aten import accelerate, restore
from ..dispatch.routing import backend
from ..runtime import memory, threads
from . import pretrained
from .benchmarks import Benchmark, Case, Contender
from .building import Shape, random

GROUP = "footprint"
_THREAD_COUNTS = 2, 16, 64
_PEAK_RESET = Path("/proc/self/clear_refs")
UNPOOLED = "unpooled"

Result = TypeVar("Result")


def unpooled(benchmark: Benchmark) -> list[Contender]:
    """Returns our contender on PyTorch's own allocator, if the benchmark asks for that."""

    @contextmanager
    def context() -> Iterator[None]:
        limit = memory.pool.limit
        memory.pool.limit = 0
        try:
            with benchmark.ours.context():
                yield
        finally:
            memory.pool.limit = limit

    if not benchmark.splits_gain:
        return []
    return [replace(benchmark.ours, name=UNPOOLED, context=context)]


def can_measure() -> bool:
    return _PEAK_RESET.exists() and platform.libc_ver()[0] == "glibc"


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Footprint(NamedTuple):
    """Resident sizes in MB."""

    before: float
    growth: float  # from there to the peak
    left: float  # of that growth, after `restore()`
    seconds: float  # of the last call


def reset_peak() -> float:
    """Frees what is idle, and returns the resident size in MB, which `peak` now starts from."""
    gc.collect()
    memory.release()
    ctypes.CDLL(None).malloc_trim(0)
    _PEAK_RESET.write_text("5")
    return _megabytes("VmRSS")


def peak() -> float:
    return _megabytes("VmHWM")


def _footprint(contender: Contender) -> Footprint:
    """Measures a contender over two calls, so that the second meets a full pool."""
    before = reset_peak()
    with contender.context():
        contender.run()
        start = time.perf_counter()
        contender.run()
        seconds = time.perf_counter() - start
    restore()
    return Footprint(before, peak() - before, _megabytes("VmRSS") - before, seconds)


def peak_ratio(benchmark: Benchmark) -> float | None:
    """Returns our peak memory over the first peer's, or None where it cannot be measured."""
    if not (benchmark.weighs_memory and can_measure()):
        return None
    ours, stock = (
        max(side.growth + (0 if benchmark.weighs_growth else side.before), 1e-3)
        for side in map(_footprint, (benchmark.ours, benchmark.peers[0]))
    )
    return ours / stock


def _measure(case: Case, is_ours: bool, count: int) -> Footprint:
    """Measures one side on `count` threads, after a call on one thread has loaded the code."""
    torch.set_num_threads(1)
    benchmark = case.build()
    contender = benchmark.ours if is_ours else benchmark.peers[0]
    with contender.context():
        contender.run()
    torch.set_num_threads(count)
    threads.usable_cores = lambda: count  # type: ignore[assignment]  # as on a machine of that size
    return _footprint(contender)


def in_a_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a function in a process of its own.

    MKL and malloc keep buffers for each thread, which a later case would get for nothing.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments).result()


def compare(group: Sequence[Case], counts: Sequence[int] | None) -> Iterator[dict[str, Any]]:
    """Prints a table of this module's cases, and yields its rows."""
    line = "{:48}" + "{:>10}" * 8
    titles = "threads", "peak MB", "stock", "ratio", "left MB", "stock", "ms", "stock"
    print("\n" + line.format(f"{GROUP}: growth, and what restore() leaves", *titles))
    for case in group:
        for count in counts or _THREAD_COUNTS[: 1 if "kept" in case.label else None]:
            both = [in_a_new_process(_measure, case, is_ours, count) for is_ours in (True, False)]
            ours, stock = both
            cells = [f"{side.growth:.0f}" for side in both]
            cells += [f"{ours.growth / max(stock.growth, 1):.0%}"]
            cells += [f"{side.left:.0f}" for side in both]
            cells += [f"{1e3 * side.seconds:.0f}" for side in both]
            print(line.format(f"  {case.label}", count, *cells), flush=True)
            sides = {"ours": ours._asdict(), "stock": stock._asdict()}
            yield {"label": case.label, "threads": count, **sides}


@contextmanager
def _forced() -> Iterator[None]:
    """Forces our kernels, since a call that is PyTorch's here may be ours on another machine."""
    with accelerate(), backend("cpu"):
        yield


def _benchmark(run: Callable[[], Any]) -> Benchmark:
    return Benchmark(Contender("opforge", run, _forced), [Contender("stock", run)], run)


def _kept(count: int, shape: Shape, *functions: Callable[[Tensor], Tensor]) -> Benchmark:
    """Builds a case that keeps all of a function's results, and frees them before the next's."""
    x = torch.randn(shape)
    return _benchmark(lambda: [len([function(x) for _ in range(count)]) for function in functions])


def _kept_in_many_sizes() -> Benchmark:
    x = torch.randn(4096, 1024)
    return _benchmark(
        lambda: [len([F.gelu(x[:rows]) for _ in range(20)]) for rows in range(1024, 4096, 400)]
    )


def _inference(function: Callable[..., Tensor], *shapes: Shape, **options: Any) -> Benchmark:
    return _benchmark(partial(function, *random(*shapes, **options)))


def _training(function: Callable[..., Tensor], *shapes: Shape, **options: Any) -> Benchmark:
    leaves = [x.requires_grad_() for x in random(*shapes, **options)]
    grad = torch.randn_like(function(*leaves))
    return _benchmark(lambda: torch.autograd.grad(function(*leaves), leaves, grad))


def _recurrent(kind: type[nn.Module]) -> Benchmark:
    layer = kind(256, 256)
    x = torch.randn(32, 256, 256)
    return _benchmark(lambda: torch.autograd.grad(layer(x)[0].sum(), list(layer.parameters())))


def _changing_lengths() -> Benchmark:
    """Builds steps of many lengths, as with batches that are padded to their longest member."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    x = torch.randn(16, 160, 256)
    lengths = 96, 144, 71, 160, 120, 83, 151, 110
    weights = list(model.parameters())
    return _benchmark(
        lambda: [len(torch.autograd.grad(model(x[:, :n]).sum(), weights)) for n in lengths]
    )


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _cross_entropy(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, torch.arange(len(logits)))


_ATTEND = partial(F.scaled_dot_product_attention, enable_gqa=True)
_CAUSAL: Any = partial(_ATTEND, is_causal=True), (1, 8, 2048, 64), *[(1, 2, 2048, 64)] * 2
_BFLOAT16: Any = {"dtype": torch.bfloat16}
_BUILDERS: dict[str, Callable[[], Benchmark]] = {
    "20 kept of gelu, then of relu 4096x4096": partial(_kept, 20, (4096, 4096), F.gelu, F.relu),
    "200 kept of gelu, then of relu 1024x1024": partial(_kept, 200, (1024, 1024), F.gelu, F.relu),
    "5000 kept of gelu 128x1024": partial(_kept, 5000, (128, 1024), F.gelu),
    "20 kept of gelu, in 8 sizes": _kept_in_many_sizes,
    "attention N8/2 S2048 D64 causal": partial(_training, *_CAUSAL),
    "attention N8/2 S2048 D64 causal bfloat16": partial(_training, *_CAUSAL, **_BFLOAT16),
    "attention N8/2 S2048 D64 causal inference": partial(_inference, *_CAUSAL),
    "attention B8 N12 S256 D64": partial(_training, _ATTEND, *[(8, 12, 256, 64)] * 3),
    "decoding N32/8 S8192 D128": partial(
        _inference, _ATTEND, (1, 32, 1, 128), *[(1, 8, 8192, 128)] * 2
    ),
    "linear 2048x1024x2048": partial(_training, F.linear, (2048, 1024), (2048, 1024), (2048,)),
    "linear 16384x384x384": partial(_training, F.linear, (16384, 384), (384, 384), (384,)),
    "layer_norm 4096x1024": partial(_training, _layer_norm, (4096, 1024), (1024,), (1024,)),
    "layer_norm 64x65536": partial(_training, _layer_norm, (64, 65536), (65536,), (65536,)),
    "softmax 64x131072 bfloat16": partial(
        _inference, partial(torch.softmax, dim=1), (64, 131072), **_BFLOAT16
    ),
    "cross_entropy 256x32768": partial(_training, _cross_entropy, (256, 32768)),
    "GRU T32 B256 H256": partial(_recurrent, nn.GRU),
    "LSTM T32 B256 H256": partial(_recurrent, nn.LSTM),
    "encoder steps of 8 lengths": _changing_lengths,
}
_MODELS = {
    "MiniLM step 16x128": (
        *("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification", 16, 128),
    ),
    "distilgpt2 step 4x128": pretrained.TRAINED["distilgpt2 4x128"],
}


def cases() -> Iterator[Case]:
    if can_measure():
        yield from (Case(GROUP, label, build) for label, build in _BUILDERS.items())
        for label, settings in () if pretrained.missing() else _MODELS.items():
            yield Case(GROUP, label, partial(pretrained.training, *settings))
