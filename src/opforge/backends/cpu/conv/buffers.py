"""What the kernels for 3 x 3 filters share in sizing and preparing a thread's scratch."""

from typing import Any

from ....jit import Pointer, Value, vectors, zeros
from ..tuning import LINE_FLOATS, MOST_THREADS_IN_FULL_BLOCKS, padded


def odd_lines(floats: Any) -> Any:
    """Rounds a stride up to an odd number of cache lines, which spreads it over a cache's sets."""
    return padded(floats) | LINE_FLOATS


def affordable(limit: int, threads: int) -> int:
    """Halves the limit of a block's side for many threads, since full blocks take 4 MB each."""
    return limit // 2 if threads > MOST_THREADS_IN_FULL_BLOCKS else limit


def clear(buffer: Pointer, floats: Value) -> None:
    """Writes zeros in whole vectors, and so up to one vector past the count."""
    for at in vectors(0, floats):
        buffer[at.whole] = zeros(at.lanes)
