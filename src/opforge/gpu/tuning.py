"""The numbers that were chosen for speed, with their reasons.

None has been timed. They come from an H100's limits and from the registers, shared memory and
instructions of the compiled kernels.
"""

from typing import NamedTuple

VECTOR_BYTES = 16  # the widest load or store of a thread


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that reaches `count`. Triton's own helper takes microseconds a call."""
    return 1 << max(count - 1, 0).bit_length()


# A thread with 16 elements has two to four vector loads in flight for each tensor, and needs few
# enough registers for several programs to share a processor and hide each other's reductions.
_THREAD_ELEMENTS = 16
_MOST_WARPS = 16  # with 32, a thread may have only 64 registers
TILE_ELEMENTS = 4 * 32 * _THREAD_ELEMENTS  # short rows are grouped up to four warps' worth

# With fewer elements than this in a vector, four warps would spread a short row so thinly that its
# reductions took most of the instructions. One warp takes such rows.
NARROW_VECTOR = 4
NARROW_TILE_ELEMENTS = 32 * _THREAD_ELEMENTS


def warps_for(elements: int) -> int:
    return min(max(elements // (32 * _THREAD_ELEMENTS), 1), _MOST_WARPS)


# The longest line that is read once and held in registers, by how many float32 values the kernel
# keeps alive for an element. Each fills more than half of the 128 registers that a thread may have.
HELD_ELEMENTS = {1: 32768, 2: 16384, 5: 8192}
HELD_NARROW = 4096  # in strips and narrow vectors, elements have addresses and masks of their own

# Longer lines are read twice, in blocks of this size. The blocks are large so that few lines are
# under way at once, and the second reading finds them in L2.
LOOP_ELEMENTS = 8192

STRIP_COLUMNS = 32  # along an inner axis: two whole 32-byte sectors even in 16 bits

# A thread draws four Philox chains at once, and stores their 32 verdicts as one word.
DRAW_BYTES = 4 * 128

# Layer norm's backward keeps its programs alive over many rows, and each adds a row of partial
# sums. At up to 128 registers a thread, this many warps fill a processor.
NORM_WARPS_PER_PROCESSOR = 16
NORM_STAGES = 3  # two tiles are on their way into shared memory while one is worked on
SUM_ROWS, SUM_COLUMNS = 128, 16  # narrow, so that even 768 columns make 48 programs


STREAM_STAGES = 3  # for recurrent weights that come from L2, as for any product
COUNTER_STRIDE = 16  # a 128-byte line for each crew, so that its polling delays no other's
SPARE_SHARED_BYTES = 2048  # for reductions and changes of layout


class Tiling(NamedTuple):
    """One program's part of a recurrent step."""

    rows: int
    units: int
    depth: int  # of the product, at a time
    split: int  # how many warps share that depth
    warps: int


def tilings(hidden: int, itemsize: int, shared_bytes: int) -> list[Tiling]:
    """From the least work for a program to the most.

    A step's latency is what counts, so the first is taken whose programs can all run at once.
    """
    depth = max(power_of_two(hidden), 16)
    element_bytes = 2 if itemsize == 2 else 8  # float32 is kept as a high and a low part

    def fits(tiling: Tiling) -> bool:
        operands = (3 * tiling.units + tiling.rows) * tiling.depth * element_bytes
        return operands + SPARE_SHARED_BYTES <= shared_bytes

    # Eight rows are half a tensor-core tile, but halve the gates' arithmetic, which costs more.
    if fits(alone := Tiling(8, depth, depth, 1, min(depth // 8, 8))):
        return [alone]
    # The warps that share a depth each have at least 64 of it in 16 bits, to outweigh their sum.
    split = 4 if depth * element_bytes <= 512 else 8
    shapes = (16, 16), (16, 32), (32, 16), (32, 32)
    resident = [Tiling(rows, units, depth, split, split) for rows, units in shapes]
    # Weights that come from L2 at every step: for few rows, and then as an ordinary product.
    streamed = Tiling(16, 32, 256 // itemsize, 1, 4), Tiling(64, 32, 128 // element_bytes, 1, 8)
    return [*filter(fits, resident), *streamed]
