"""Composites that become a single operator of ours on a CPU."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..dispatch import routing
from ._journal import is_observed
from ._records import CPU_COMPOSITE, Override


def on_cpu(name: str, run: Callable[..., Any], fewest_elements: int) -> Override:
    """Whatever follows the operators that run gets stock's pieces, of which some are leaves."""

    def is_small(first: Tensor, *_: Any) -> bool:
        # A subclass's sizes may be symbolic, and comparing them would leave a guard.
        return type(first) in routing.PLAIN_TYPES and first.numel() < fewest_elements

    def attempt(first: Tensor, *others: Any) -> Any:
        if not first.is_cpu or is_observed():
            return ""
        return routing.without_recovery(run, first, *others)

    return Override(name, attempt, is_small, CPU_COMPOSITE)
