"""The choices that kernels share and that were made for speed, with their reasons.

Those that differ between CPUs come from the target's part of the machine's profile. The constants
were measured on AMD Zen 3 (AVX2, 32 KB L1, 512 KB L2).
"""

from ...jit import CACHE_LINE, Count, ceil_div, max_threads, target

LINE_FLOATS = CACHE_LINE // 4
ELEMENT_WORK = 32  # an element of a row kernel takes as long as this many multiply-adds
STEP_VECTORS = 2  # in a step of a row kernel. Four spill registers, and on AVX2 lose a tenth
_MOST_THREADS_IN_FULL_BLOCKS = 16

# Past this width, a row's own loops outweigh what it costs to start and finish them, and a bundle
# of rows would only double the streams that memory has to serve.
WIDEST_BUNDLED = 256

# Attention packs a block of keys once for a chunk of queries, at the cost of about eight rows, and
# both stay in L2. Twice or half these sizes are within 3%. Strips are low so that they follow a
# causal mask closely, but in the backward pass their height is the depth of two products.
ATTENTION_CHUNK_ROWS = 512
FORWARD_BLOCK_KEYS = 384
FORWARD_STRIP_ROWS = 8
BACKWARD_BLOCK_KEYS = 192
BACKWARD_STRIP_ROWS = 32
MOST_UNPACKED_QUERIES = 16

# Decoding, on Zen 5 with heads of 64 and 128 in float16. Nothing is prefetched while a block's
# masks are read, so blocks are long. Half or twice the distance of the prefetches gains nothing.
DECODING_BLOCK_KEYS = 1024
DECODING_AHEAD_ROWS = 32


def is_fast(kind: str) -> bool:
    """Says whether micro-kernels of this kind, "bf16" or "int16", beat float32's on the target.

    Only planners may ask, since the answer is not part of a kernel's name in the cache.
    """
    needed = target().tuning.fast_kinds.get(kind)
    return needed is not None and all(map(target().has, needed))


def max_kc() -> int:
    """Returns the depth at which a strip of the left operand stays in L1 as a block passes it."""
    return target().tuning.kc


def max_int16_kc() -> int:
    """Returns the greatest depth of a block in int16, which bounds the error of its rounding."""
    return target().tuning.int16_kc


def block_floats() -> int:
    """Returns the most floats in a packed KC x NC block of the right operand, which stays in L2."""
    return min(target().l2_bytes // 2, target().tuning.block_bytes) // 4


def affordable(limit: int, threads: int) -> int:
    """Halves a limit on a block for many threads, which cannot have megabytes of scratch each."""
    return limit // 2 if threads > _MOST_THREADS_IN_FULL_BLOCKS else limit


def int16_pays(rows: int, columns: int, depth: int) -> bool:
    """Says whether one thread's part of a product uses each element often enough to round it."""
    tuning = target().tuning
    is_ample = rows >= tuning.int16_rows and min(columns, depth) >= tuning.int16_side
    return is_ample and rows * columns * depth >= tuning.int16_rows << 15


def int16_pays_in_attention() -> bool:
    """Says whether attention of any size gains by int16 on the target."""
    return target().tuning.int16_attention


def int16_pays_for_scores(rows: int, keys: int, width: int) -> bool:
    """Says whether attention of these sizes gains by int16, where any does.

    Only the products along a head's width are rounded, which gains 6 to 19% on Zen 5. The others
    would have to round every score, and that costs as much as it saves.
    """
    return min(rows, keys) >= 192 and 64 <= width <= max_int16_kc()


def threads_for(work: int) -> int:
    """Returns how many threads this many multiply-adds can keep busy, given a launch's cost."""
    repaid = work // target().tuning.work_per_thread
    return 1 if repaid < 2 else min(max_threads(), repaid)


def padded(floats: Count) -> Count:
    """Rounds up to whole cache lines, which are whole vectors on every target."""
    return ceil_div(floats, LINE_FLOATS) * LINE_FLOATS


def even_block(total: Count, limit: Count, granule: int) -> Count:
    """Returns the block size, of at most about `limit`, that leaves no sliver of `total`."""
    return ceil_div(ceil_div(total, ceil_div(total, limit)), granule) * granule
