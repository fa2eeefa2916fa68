"""Activations."""

from ._records import Override

ACTIVATIONS: list[Override] = []
