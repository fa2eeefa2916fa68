"""Composites that become a single operator of ours on a CPU."""

from collections.abc import Callable
from typing import Any

from .. import internals
from ._records import COMPOSITE, Override


def on_cpu(name: str, run: Callable[..., Any]) -> Override:
    """Whatever follows the operators that run gets stock's pieces, of which some are leaves."""

    def unless_observed(*args: Any) -> Any:
        return "" if internals.is_observed() else run(*args)

    return Override(
        name, unless_observed, keys=tuple(key for key in COMPOSITE if "CUDA" not in key)
    )
