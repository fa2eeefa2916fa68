"""Exports of operators under construction."""

# ruff: noqa: F401

from .activations import (
    activation_backward,
    activation_forward,
    gated_backward,
    gated_forward,
    prepare_activation_backward,
    prepare_activation_forward,
    prepare_gated_backward,
    prepare_gated_forward,
)
from .dropout import apply_mask
from .rotary import prepare_rotary_product, rotary_product, rotary_table_backward
