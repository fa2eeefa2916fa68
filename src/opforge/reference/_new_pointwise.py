"""Exports of operators under construction."""

# ruff: noqa: F401

from .activations import activation_backward, activation_forward, gated_backward, gated_forward
from .dropout import apply_mask
from .rotary import rotary_product, rotary_table_backward
