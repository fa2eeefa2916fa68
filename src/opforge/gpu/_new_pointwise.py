"""Exports of operators under construction."""

# ruff: noqa: F401

from .dropout import apply_mask
