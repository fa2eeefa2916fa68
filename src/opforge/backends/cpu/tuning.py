"""The choices that kernels share and that were made for speed, with their reasons.

Those that differ between CPUs come from the target's part of the machine's profile. The constants
were measured on AMD Zen 3 (AVX2, 32 KB L1, 512 KB L2).
"""

import math
import sys

from ...jit import CACHE_LINE, Count, Split, ceil_div, max_threads, target
from ...runtime.threads import planning

# A compiled program asks this.
__all__ = ["repays_waking"]

LINE_FLOATS = CACHE_LINE // 4
ELEMENT_WORK = 32  # an element of a row kernel takes as long as this many multiply-adds
STEP_VECTORS = 2  # in a step of a row kernel. Four spill registers, and on AVX2 lose a tenth
_MOST_THREADS_IN_FULL_BLOCKS = 16
LEAST_STREAMED_BYTES = 16 << 20  # a smaller result may still be in a cache when it is next read
_STREAMED_BYTES_PER_THREAD = 2 << 20
_MOST_USED_L2_BYTES = 1536 << 10  # blocks do not grow with a cache beyond this

# A launch that is too short for two such tasks on each thread has its data in their L2 caches, and
# even parts find it where the last launch left it. With the most tasks, a launch waits at its end
# for an eighth of a slow core's share at worst.
_LEAST_TASK_WORK = 1 << 21
_MOST_TASKS_PER_THREAD = 8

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
    return target().tuning.is_fast(kind, target().has)


def max_kc() -> int:
    """Returns the depth at which a strip of the left operand stays in L1 as a block passes it.

    As with `is_fast` and `block_floats`, only planners may ask.
    """
    return target().tuning.kc


def max_int16_kc() -> int:
    """Returns the greatest depth of a block in int16, which bounds the error of its rounding."""
    return target().tuning.int16_kc


def _l2_floats(eighths: int) -> int:
    return min(target().l2_bytes, _MOST_USED_L2_BYTES) * eighths // 8 // 4


def block_floats() -> int:
    """Returns the most floats in a packed KC x NC block of the right operand, which stays in L2."""
    return _l2_floats(target().tuning.l2_eighths)


def sweep_floats() -> int:
    """Returns the most floats in a sweep of packed weights. The next is fetched during one."""
    return _l2_floats(2)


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


def least_streamed_bytes() -> int:
    """Returns the size of a result that no cache holds. A CPU of many cores has more L3."""
    return max(LEAST_STREAMED_BYTES, _STREAMED_BYTES_PER_THREAD * max_threads())


def streams(result_bytes: int) -> bool:
    """Says whether the result of a row kernel should bypass the caches."""
    return target().tuning.streams and result_bytes >= least_streamed_bytes()


def _least_work_to_wake() -> float:
    """Returns the work that repays waking the pool, which takes longer the more threads it has."""
    return target().tuning.wake_work * math.sqrt(max_threads() / 2)


def repays_waking(shares: int) -> bool:
    """Says whether launches with this many threads in all are certain to repay waking the pool."""
    return shares * target().tuning.work_per_thread >= _least_work_to_wake()


def least_shared_work() -> int:
    """Returns the least work of a launch that gains by more than one thread."""
    to_wake = 0 if planning.is_pool_awake else int(_least_work_to_wake())
    return max(2 * target().tuning.work_per_thread, to_wake)


def threads_for(work: int) -> int:
    """Returns how many threads this many multiply-adds can keep busy, given a launch's cost."""
    if work < least_shared_work():
        return 1
    return min(max_threads(), work // target().tuning.work_per_thread)


def split_for(work: int, units: int = sys.maxsize) -> Split:
    """Returns the threads for this many multiply-adds, with tasks if there are enough for several.

    The work consists of so many `units`, which cannot be cut.
    """
    threads = min(threads_for(work), units)
    most = min(work // (max(threads, 1) * _LEAST_TASK_WORK), _MOST_TASKS_PER_THREAD)
    return Split(threads, threads << max(most.bit_length() - 1, 0)).within(units)


def padded(floats: Count) -> Count:
    """Rounds up to whole cache lines, which are whole vectors on every target."""
    return ceil_div(floats, LINE_FLOATS) * LINE_FLOATS


def even_block(total: Count, limit: Count, granule: int) -> Count:
    """Returns the block size, of at most about `limit`, that leaves no sliver of `total`."""
    return ceil_div(ceil_div(total, ceil_div(total, limit)), granule) * granule
