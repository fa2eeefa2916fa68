"""The formats of a quantised matrix. State dicts hold them, so they are the same on every machine.

A matrix of (rows, depth) is stored as

    weight = ((codes - 128) * scales) @ H * balance,    so that
    x @ weight.T = ((x * balance) @ H) @ ((codes - 128) * scales).T

`balance` has a factor for each feature, which evens out columns of different sizes. H is made of
64 x 64 Hadamard matrices along its diagonal, and spreads an outlier of either operand over a block.
Both operands are then nearly normal, which is what lets a group of 128 terms share a scale.

The bytes are `balance` in float32, and then *panels* of 16 rows. The depth is padded to whole
blocks, and the rows to whole panels. A panel is made of lines, with a 32-bit word for each row:

    group    a line of float32 scales, and two blocks; the last group may have only one
    block    in 8 bits, 16 lines, whose words hold the codes of four adjacent terms
             in 4 bits, 8 lines, whose words hold four terms in their low nibbles and the next four
             in their high ones

In 4 bits, a code is LEVELS[nibble] + 2 * shift. Each half of a block has its own shift, from 0 to
15. The shifts of a group are the four low nibbles of its scale, which is read with those cleared.

The first format of 4 bits had evenly spaced levels, and whole scales. There a block begins with a
line of (step, start, step, start) for its two halves, and a code is start + step * nibble.

Everything is little-endian.
"""

from typing import Any, NamedTuple

VERSION = 1

PANEL_ROWS = 16
BLOCK, GROUP = 64, 128  # terms
HALF_BLOCK = BLOCK // 2
WORD_TERMS = 4
LINE_BYTES = 4 * PANEL_ROWS
ZERO_CODE = 128
LARGEST = 127  # the magnitude of a code, once its zero is taken away

# These minimise the error on normal values. Every gap is odd, so no code lies halfway between two.
LEVELS = 14, 39, 56, 69, 80, 91, 100, 109, 118, 127, 136, 147, 158, 171, 188, 213
SHIFTS = 16
SCALE_MASK = -0x10000  # clears the shifts in a scale
# A group is rounded with its largest term at each of these distances from zero, and the best wins.
TRIED_PEAKS = 101, 107, 113
LEAST_SCALE = 2.0**-126  # other than zero, so that its inverse is finite


# A depth is a number in a planner, and a traced value in a kernel.
def count_blocks(depth: Any) -> Any:
    return (depth + (BLOCK - 1)) // BLOCK


def count_groups(depth: Any) -> Any:
    return (depth + (GROUP - 1)) // GROUP


def balance_bytes(depth: Any) -> Any:
    return count_blocks(depth) * (4 * BLOCK)


class WeightFormat(NamedTuple):
    """One way of storing the codes. Stored files and operators' schemas know it by its `number`."""

    name: str  # which the versions of a format share
    number: int
    bits: int
    header_lines: int  # that come before a block's codes

    @property
    def block_lines(self) -> int:
        return self.header_lines + BLOCK * self.bits // 32

    @property
    def group_lines(self) -> int:
        return 1 + GROUP // BLOCK * self.block_lines

    @property
    def scale_mask(self) -> int:
        """The bits of a group's first word that are its scale."""
        return SCALE_MASK if self == INT4_WEIGHTS else -1

    def panel_bytes(self, depth: Any) -> Any:
        return (count_groups(depth) + count_blocks(depth) * self.block_lines) * LINE_BYTES


INT8_WEIGHTS = WeightFormat("int8", number=8, bits=8, header_lines=0)
INT4_V1_WEIGHTS = WeightFormat("int4", number=4, bits=4, header_lines=1)
INT4_WEIGHTS = WeightFormat("int4", number=425, bits=4, header_lines=0)  # 4.25 bits for a weight
WEIGHT_FORMATS = {format.name: format for format in (INT8_WEIGHTS, INT4_WEIGHTS)}
FORMATS_BY_NUMBER = {
    format.number: format for format in (*WEIGHT_FORMATS.values(), INT4_V1_WEIGHTS)
}


def format_name(number: int) -> str:
    """Returns what `explain()` calls a format, even one that a check is about to refuse."""
    return FORMATS_BY_NUMBER[number].name if number in FORMATS_BY_NUMBER else "unknown"


class QuantisedForm(NamedTuple):
    rows: int
    depth: int
    format: WeightFormat

    @staticmethod
    def from_numbers(rows: int, depth: int, number: int) -> "QuantisedForm":
        return QuantisedForm(rows, depth, FORMATS_BY_NUMBER[number])

    def numbers(self) -> tuple[int, int, int]:
        """Returns what operators take, and pickles hold."""
        return self.rows, self.depth, self.format.number

    @property
    def groups(self) -> int:
        return count_groups(self.depth)

    @property
    def panels(self) -> int:
        return (self.rows + (PANEL_ROWS - 1)) // PANEL_ROWS

    @property
    def balance_bytes(self) -> int:
        return balance_bytes(self.depth)

    @property
    def panel_bytes(self) -> int:
        return self.format.panel_bytes(self.depth)

    @property
    def nbytes(self) -> int:
        return self.balance_bytes + self.panels * self.panel_bytes
