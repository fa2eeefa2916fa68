"""Losses."""

from ._records import Override

LOSSES: list[Override] = []
