"""An entry for each operator, with sizes around vector widths, tiles and blocks."""

from . import (
    activations,
    attention,
    compositions,
    cross_entropy,
    dropout,
    gru,
    linear,
    lstm,
    norms,
    rotary,
    softmax,
)
from .stock import STOCK_ENTRIES
from .table import ENTRIES, entries_for
