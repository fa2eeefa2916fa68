"""Operations across the lanes of vectors."""

from collections.abc import Callable, Sequence
from operator import add

from llvmlite import ir

from .values import INT8, Value, shuffle

Combine = Callable[[Value, Value], Value]

_GROUP = 4  # lanes in 128 bits; x86 shuffles are cheap within such a group, or of whole groups


def combine_all(values: Sequence[Value], combine: Combine = add) -> Value:
    """Combines values as a balanced tree, which has the shortest chain of dependencies."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(combine_all(values[:half], combine), combine_all(values[half:], combine))


def fold(vector: Value, combine: Combine = add, lanes: int = 1) -> Value:
    """Combines the halves of a vector until `lanes` are left."""
    while vector.lanes > lanes:
        half = vector.lanes // 2
        vector = combine(shuffle([vector], range(half)), shuffle([vector], range(half, 2 * half)))
    return vector


def fold_each(joined: Value, count: int, combine: Combine = add) -> Value:
    """Folds each of `count` joined vectors, and leaves its result in all of its lanes."""
    distance = joined.lanes // count
    while (distance := distance // 2) > 0:
        joined = combine(joined, shuffle([joined], [at ^ distance for at in range(joined.lanes)]))
    return joined


def split(joined: Value, count: int) -> list[Value]:
    """Undoes `concatenate`."""
    size = joined.lanes // count
    starts = range(0, joined.lanes, size)
    return [joined] if count == 1 else [shuffle([joined], range(at, at + size)) for at in starts]


def concatenate(parts: Sequence[Value]) -> Value:
    """Joins a power of two of equally wide values."""
    return combine_all(parts, lambda low, high: shuffle([low, high], range(2 * low.lanes)))


def transpose_groups(rows: Sequence[Value]) -> list[Value]:
    """Transposes each 4 x 4 block of four vectors, leaving the blocks where they are."""
    lanes = rows[0].lanes

    def pick(left: Value, right: Value, pattern: tuple[int, ...]) -> Value:
        picks = [lane if lane < _GROUP else lane - _GROUP + lanes for lane in pattern]
        return shuffle(
            [left, right], [at + lane for at in range(0, lanes, _GROUP) for lane in picks]
        )

    pairs = [
        (pick(rows[0], rows[1], pattern), pick(rows[2], rows[3], pattern))
        for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [pick(*pair, pattern) for pair in pairs for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


def four_sums(rows: Sequence[Value]) -> Value:
    """The sums of four vectors, as one vector of four."""
    return fold(combine_all(transpose_groups(rows)), lanes=_GROUP)


def any_lane(flags: Value) -> Value:
    """Says whether any of a vector's booleans is true."""
    return flags.view(ir.IntType(flags.lanes), 1) != 0


def pack_bits(flags: Value) -> Value:
    """Turns eight booleans into each byte, the first in the lowest bit."""
    return flags.view(INT8, flags.lanes // 8)
