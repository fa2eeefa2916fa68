"""The arguments and results of the operators that choose the next token of a sequence.

Scores are (rows, vocabulary). A draw lays the probabilities of a row's remaining tokens end to end,
in the vocabulary's order, and picks the one in which the row's uniform number falls.

Top-p may keep only some of a group of equal scores. The first ones are then kept, and are laid
after all other tokens. A draw that picks one of them returns `TIED - token`, so that a caller with
another rule for such ties can exchange it.

Where rounding decides whether top-p or min-p keeps a token, a back end may return `UNSURE`. The
caller then filters that row in its own way, and draws again with the same number.

A history is the rows' earlier tokens. It grows at each step, so its sizes are not part of a plan.
It is a flat tensor of tokens, with an int64 *header* that has the fields below.
"""

from typing import NamedTuple

MOST_TOKENS = 1 << 24  # in a vocabulary, so that float32 can count them

INVALID = -1  # the draw of a row that has NaN or +inf, or no finite score
UNSURE = -2
TIED = -3

# An operator sets FAILED if it would have to change the score of a negative token. From STARTS on
# there is one field for each row, with the first position that counts.
FAILED, LENGTH, ROW_STRIDE, COLUMN_STRIDE, STARTS = range(5)


class Filters(NamedTuple):
    """What happens to the scores before a draw, in this order. The defaults do nothing."""

    temperature: float = 1.0  # divides them
    top_k: int = MOST_TOKENS  # drops those below the kth highest
    top_p: float = 1.0  # drops the lowest while their probabilities add up to at most 1 - top_p
    least_kept: int = 1  # by top-p
    min_p: float = 0.0  # drops those whose probability is below this fraction of the highest
