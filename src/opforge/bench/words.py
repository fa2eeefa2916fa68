"""The word error rate of the texts that a model writes."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def _edits(found: list[str], expected: list[str]) -> int:
    """Returns the Levenshtein distance between two lists of words."""
    above = list(range(len(expected) + 1))
    for word in found:
        row = [above[0] + 1]
        for at, other in enumerate(expected):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
        above = row
    return above[-1]


def error_rate(found: Sequence[str], expected: Sequence[str]) -> float:
    """Returns the edits for each expected word. Case and punctuation do not count."""
    pairs = [(_words(own), _words(other)) for own, other in zip(found, expected, strict=True)]
    return sum(_edits(*pair) for pair in pairs) / max(sum(len(other) for _, other in pairs), 1)


def padded(rows: list[list[int]], padding: int) -> Tensor:
    """Returns rows of tokens as one tensor, which is the form that answers are checked in."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=padding)
