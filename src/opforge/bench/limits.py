"""The machine's own limits: a loop of nothing but multiply-adds, and a plain sum of tensors."""

import torch

from .. import jit
from ..jit import Int, Pointer, Span, Team, Variable, combine_all, fma, kernel, loop, target
from .benchmarks import Benchmark, Contender

_CHAINS = 12  # more than any CPU's FMA latency times its ports, and few enough for 16 registers
_FEWEST_ROUNDS = 1 << 18


@kernel
def _fma_kernel(team: Team, values: Pointer, rounds: Int) -> None:
    """Runs independent chains of multiply-adds.

    `values` is (threads, chains, lanes). Loading them keeps LLVM from merging the chains.
    """
    lanes = target().lanes
    own = values + team.index * (_CHAINS * lanes)
    factor = own[Span(0, lanes)]
    chains = [Variable(own[Span(chain * lanes, lanes)]) for chain in range(_CHAINS)]
    for _ in loop(0, rounds):
        for chain in chains:
            chain.set(fma(factor, chain, factor))
    own[Span(0, lanes)] = combine_all(chains)


def peak(flops: float) -> Contender:
    """Returns a contender that takes the least possible time for `flops` float32 operations."""
    threads = jit.max_threads()
    values = torch.zeros(threads, _CHAINS, target().lanes)
    per_round = 2 * values.numel()
    # As long as the work itself, so that a busy neighbour disturbs both alike.
    rounds = max(int(flops / per_round), _FEWEST_ROUNDS)
    share = flops / (per_round * rounds)
    return Contender("peak", jit.bind(_fma_kernel, threads, values, rounds), share=share)


def _bandwidth(moved_bytes: int, device: str) -> Contender:
    """Returns a contender that moves this many bytes, two thirds in and one third out."""
    left, right, out = (torch.ones(moved_bytes // 12, device=device) for _ in range(3))
    return Contender("bandwidth", lambda: torch.add(left, right, out=out))


def contenders(benchmark: Benchmark) -> list[Contender]:
    """Returns a contender for each limit that applies to a benchmark."""
    found = [peak(benchmark.flops)] if benchmark.flops and benchmark.device == "cpu" else []
    if benchmark.read_bytes:
        found.append(Contender("bandwidth", torch.ones(benchmark.read_bytes // 4).sum))
    elif benchmark.moved_bytes:
        found.append(_bandwidth(benchmark.moved_bytes, benchmark.device))
    return found
