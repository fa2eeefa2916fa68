"""The format of a quantised matrix. State dicts hold it, so it is the same on every machine.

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
             in 4 bits, a line of (step, start, step, start) for its two halves, and then 8 lines

In 4 bits, a code is start + step * nibble, and a word has four terms in its low nibbles and the
next four in its high ones. Everything is little-endian.
"""

from typing import Any, NamedTuple

VERSION = 1
BITS = {"int8": 8, "int4": 4}

PANEL_ROWS = 16
BLOCK, GROUP = 64, 128  # terms
HALF_BLOCK = BLOCK // 2
WORD_TERMS = 4
LINE_BYTES = 4 * PANEL_ROWS
ZERO_CODE, LARGEST = 128, 127


def block_lines(bits: int) -> int:
    return BLOCK // WORD_TERMS if bits == 8 else 1 + BLOCK // WORD_TERMS // 2


class Format(NamedTuple):
    """A kernel has one whose sizes are traced values."""

    rows: Any
    depth: Any
    bits: int

    @property
    def blocks(self) -> Any:
        return (self.depth + (BLOCK - 1)) // BLOCK

    @property
    def groups(self) -> Any:
        return (self.depth + (GROUP - 1)) // GROUP

    @property
    def panels(self) -> Any:
        return (self.rows + (PANEL_ROWS - 1)) // PANEL_ROWS

    @property
    def balance_bytes(self) -> Any:
        return self.blocks * (4 * BLOCK)

    @property
    def group_lines(self) -> int:
        return 1 + GROUP // BLOCK * block_lines(self.bits)

    @property
    def panel_bytes(self) -> Any:
        return (self.groups + self.blocks * block_lines(self.bits)) * LINE_BYTES

    @property
    def nbytes(self) -> Any:
        return self.balance_bytes + self.panels * self.panel_bytes
