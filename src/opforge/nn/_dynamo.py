"""Lets Dynamo trace our GRUs. It refuses every instance of `torch.nn.GRU`, whatever its forward."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ..runtime import internals
from ..runtime.imports import after_import


@cache
def allow(is_exempt: Callable[[Any], bool]) -> None:
    """Lets Dynamo trace these modules. Others still break the graph, and reach `accelerate()`."""
    after_import(internals.DYNAMO_BUILDER, partial(internals.exempt_from_rnn_ban, is_exempt))
