"""The numbers that kernels share and that were chosen for speed, with their reasons.

Measurements are from AMD Zen 3 (AVX2, 32 KB L1, 512 KB L2) unless they name Sapphire Rapids
(AVX-512, 48 KB L1, 2 MB L2). The tiles for NEON follow from its register count.
"""

import torch

from ...jit import CACHE_LINE, Count, ceil_div, max_threads, target
from ...runtime import internals, machine

L2_BYTES = machine.current.l2_bytes


def in_pairs(dtype: torch.dtype | None, depth: int) -> bool:
    """Whether a product of this dtype takes two terms in each instruction."""
    return dtype is torch.bfloat16 and target().has_fast_pairs and depth % 2 == 0


def may_round(operation: str = "matmul") -> bool:
    """Says whether products may use int16, which needs the user's precision setting in any dtype.

    A block shares one scale, so its small elements lose digits that even bfloat16 keeps.
    """
    return internals.allows_rounding(operation) and target().has_fast_int16


def is_zen_4_or_later() -> bool:
    return target().has_int16_dots and "znver" in target().cpu


def repays_rounding(rows: int, columns: int, depth: int) -> bool:
    """For one thread's part of a product. Each element has to be used many times.

    Zen 3 breaks even at 64 rows. Intel's floats are faster, so it gets the wide margin too.
    """
    least_rows, least = (64, 32) if is_zen_4_or_later() else (256, 128)
    is_ample = rows >= least_rows and min(columns, depth) >= least
    return is_ample and rows * columns * depth >= least_rows << 15


# A product's register tile is `tile_rows()` rows of three vectors. It needs 3 accumulators a row,
# 3 registers for the right operand and 1 to broadcast the left: 4 rows in 16 registers, 8 in 32.
# Three vectors also hold a GRU's three gates for the same hidden units.
PANEL_VECTORS = 3


def tile_rows(in_integers: bool = False) -> int:
    """Without a dot product, integers need one more register, which sixteen do not have."""
    needs_spare = in_integers and not target().has_int16_dots
    return target().registers // 4 - (needs_spare and target().registers == 16)


def int8_tile() -> tuple[int, int]:
    """Its rows, and its panels of quantised weights. Without a dot product it needs spares."""
    if target().lanes == 4:
        return (6 if target().has("dotprod") else 2), 1
    return (6, 4) if target().lanes == 16 else (6 if target().has_int16_dots else 4, 1)


def most_streamed_rows() -> int:
    """So many use a panel of quantised weights in one pass, even if they are in 4 bits."""
    return {16: 8, 8: 3}.get(target().lanes, target().registers // 16)


def panel_columns() -> int:
    return PANEL_VECTORS * target().lanes


BLOCK_FLOATS = min(L2_BYTES // 2, 768 << 10) // 4  # of the right operand, which stay in L2
MOST_THREADS_IN_FULL_BLOCKS = 16  # more cannot afford megabytes of scratch each


def deepest_rounded_block() -> int:
    """Rounding errs by 9e-6 times the root of this, which has to stay below TF32's 2.9e-4."""
    return 384 if target().lanes == 16 else 256


def deepest_block() -> int:
    """A strip of the left operand of this depth stays in L1, while a block of the right passes it.

    A deeper block loads and stores the sums less often, but is narrower, so the left operand is
    fetched more often. On Zen 3, 256 is 2 to 4% slower than 128. On Sapphire Rapids, whose tile is
    four times as large, 128 is 5% slower than 384.
    """
    return 384 if target().lanes == 16 else 128


# A parallel launch costs microseconds, so each thread should get at least about 5 us of work.
_WORK_PER_THREAD = 1 << 18  # multiply-adds
ELEMENT_WORK = 32  # an element of a row kernel takes as long as this many multiply-adds


def threads_for(work: int) -> int:
    return 1 if work < 2 * _WORK_PER_THREAD else min(max_threads(), work // _WORK_PER_THREAD)


LINE_FLOATS = CACHE_LINE // 4

# Past this a row's own loops outweigh what it costs to start and finish them, and a bundle would
# only double the streams that memory has to serve.
WIDEST_BUNDLED = 256

STEP_VECTORS = 2  # in a step of a row kernel. Four spill registers, and on AVX2 lose a tenth


def padded(floats: Count) -> Count:
    """Rounds up to whole cache lines, which are whole vectors on every target."""
    return ceil_div(floats, LINE_FLOATS) * LINE_FLOATS


def even_block(total: int, limit: int, granule: int) -> int:
    """The block size, at most about `limit`, that leaves no sliver at the end of `total`."""
    return ceil_div(ceil_div(total, ceil_div(total, limit)), granule) * granule


# Attention packs a block of keys once for a chunk of queries, at the cost of about eight rows, and
# both stay in L2. Twice or half these sizes are within 3%. Strips are low so that they follow a
# causal mask closely, but in the backward pass their height is the depth of two products.
ATTENTION_CHUNK_ROWS = 512
FORWARD_BLOCK_KEYS, FORWARD_STRIP_ROWS = 384, 8
BACKWARD_BLOCK_KEYS, BACKWARD_STRIP_ROWS = 192, 32
MOST_UNPACKED_QUERIES = 16


def repays_rounding_scores(rows: int, keys: int, width: int) -> bool:
    """Only the products along a head's width are rounded, which gains 6 to 19% on Zen 5.

    The others would have to round every score, and that costs as much as it saves.
    """
    return min(rows, keys) >= 192 and 64 <= width <= deepest_rounded_block()
