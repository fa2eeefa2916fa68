"""The machine's own limit, measured with a loop of nothing but multiply-adds."""

import torch

from ... import jit
from ...jit import Int, Pointer, Span, Team, Variable, combine_all, fma, kernel, loop, target
from .races import Contender

_CHAINS = 12  # more than any CPU's FMA latency times its ports, and few enough for 16 registers
_FEWEST_ROUNDS = 1 << 18


@kernel
def _fma_kernel(team: Team, values: Pointer, rounds: Int) -> None:
    """`values` is (threads, chains, lanes). Loading them keeps LLVM from merging the chains."""
    lanes = target().lanes
    own = values + team.index * (_CHAINS * lanes)
    factor = own[Span(0, lanes)]
    chains = [Variable(own[Span(chain * lanes, lanes)]) for chain in range(_CHAINS)]
    for _ in loop(0, rounds):
        for chain in chains:
            chain.set(fma(factor, chain, factor))
    own[Span(0, lanes)] = combine_all(chains)


def peak_contender(flops: float) -> Contender:
    """Its time is the least in which this machine could do `flops` float32 operations."""
    threads = jit.max_threads()
    values = torch.zeros(threads, _CHAINS, target().lanes)
    per_round = 2 * values.numel()
    # As long as the work itself, so that a busy neighbour disturbs both alike.
    rounds = max(int(flops / per_round), _FEWEST_ROUNDS)
    share = flops / (per_round * rounds)
    return Contender("peak", lambda: _fma_kernel(threads, values, rounds), share=share)
