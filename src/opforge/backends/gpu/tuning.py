"""The numbers that were chosen for speed, with their reasons.

None has been timed. They come from an H100's limits and from the registers, shared memory and
instructions of the compiled kernels.
"""

from typing import NamedTuple

VECTOR_BYTES = 16  # the widest load or store of a thread


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """Returns the least power of two that reaches `count`. Triton's helper takes microseconds."""
    return 1 << max(count - 1, 0).bit_length()


# A thread with 16 elements has two to four vector loads in flight for each tensor, and needs few
# enough registers for several programs to share a processor and hide each other's reductions.
_WARP_ELEMENTS = 32 * 16
_MOST_WARPS = 16  # with 32, a thread may have only 64 registers


class Budget(NamedTuple):
    """The sizes of a row kernel's tiles, in elements."""

    held: int  # the most that is read once and kept in registers
    looped: int  # longer lines are read twice, in blocks of this size
    least: int = 4 * _WARP_ELEMENTS  # short lines are grouped up to this
    per_warp: int = _WARP_ELEMENTS

    def warps(self, elements: int) -> int:
        return min(max(elements // self.per_warp, 1), _MOST_WARPS)


# A kernel picks its budget by the values that it keeps alive for each element. Twice the `held`
# would spill. Blocks are large so that few long lines are under way at once, and the second reading
# finds them in L2.
ONE_VALUE = Budget(32768, 8192)
TWO_VALUES = Budget(16384, 8192)
FIVE_VALUES = Budget(8192, 4096)

# In strips, and in vectors narrower than this, elements have addresses and masks of their own.
NARROW_VECTOR = 4
STRIPS = Budget(4096, 4096)
NARROW_STRIPS = Budget(2048, 2048, 1024, per_warp=256)
# Four warps would spread a short row so thinly that its reductions took most of the instructions.
NARROW_ROWS = Budget(4096, 4096, least=_WARP_ELEMENTS)

STRIP_COLUMNS = 32  # along an inner axis: two whole 32-byte sectors even in 16 bits

# A thread draws four Philox chains at once, and stores their 32 verdicts as one word.
DRAW_WARPS = 4
DRAW_BYTES = 4 * 32 * DRAW_WARPS

# Layer norm's backward keeps its programs alive over many rows, and each adds a row of partial
# sums. So many warps fill a processor: whole rows in wide vectors need up to 128 registers a
# thread, and other tiles more.
NORM_WARPS, HEAVY_NORM_WARPS = 16, 8
NORM_STAGES = 3  # two tiles are on their way into shared memory while one is worked on
SUM_ROWS, SUM_COLUMNS, SUM_WARPS = 128, 16, 4  # narrow, so that even 768 columns make 48 programs

STREAM_STAGES = 3  # for recurrent weights that come from L2, as for any product
COUNTER_STRIDE = 16  # a 128-byte line for each team, so that its polling delays no other's
SPARE_SHARED_BYTES = 2048  # for reductions and changes of layout


class Tiling(NamedTuple):
    """One program's part of a recurrent step."""

    rows: int
    units: int
    depth: int  # how many terms of the product it takes at a time
    split: int  # how many warps share that depth
    warps: int


def tilings(hidden: int, itemsize: int, shared_bytes: int) -> list[Tiling]:
    """Returns the possible tilings, from the least work for a program to the most.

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
    # Adding up the warps' parts is dear beside a shallow product, so that has only four.
    split = 4 if depth * element_bytes <= 512 else 8
    # More units read less of the board than more rows do, but in float32 they would spill.
    shapes = (16, 16), (16, 32) if itemsize == 2 else (32, 16)
    resident = [Tiling(rows, units, depth, split, split) for rows, units in shapes]
    # Weights that come from L2 at every step: for few rows, and then as an ordinary product.
    # Each warp has 8 units. With no more units than rows, Triton has warps repeat each other.
    # Chunks are as deep as the registers allow, and a padded hidden size leaves fewer of those.
    chunk = 32 if itemsize == 4 else 64 if hidden % 16 else 128
    streamed = Tiling(16, 32, chunk, 1, 4), Tiling(32, 64, chunk // 2, 1, 8)
    most_rows = 16 if hidden % NARROW_VECTOR else 32  # or the addresses would spill
    return [option for option in (*filter(fits, resident), *streamed) if option.rows <= most_rows]
