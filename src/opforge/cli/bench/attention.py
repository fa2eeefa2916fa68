"""Races for attention."""

from collections.abc import Iterator

from .races import Case


def cases() -> Iterator[Case]:
    yield from ()
