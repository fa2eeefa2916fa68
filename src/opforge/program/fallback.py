"""Leaves a whole graph to PyTorch, and says why."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ..dispatch import explaining, routing
from ..dispatch.checks import ArgumentError
from ..dispatch.planning import Declined
from ..runtime.errors import KernelError


def reason_for(error: Exception, warns: bool = True) -> str:
    """Returns why PyTorch has to run a graph that we failed to compile or to plan."""
    if isinstance(error, Declined | ArgumentError):
        return getattr(error, "reason", "") or routing.UNUSUAL
    if isinstance(error, KernelError):
        return routing.give_up(error)
    reason = f"opforge could not compile it: {error!r}"
    if warns:
        warnings.warn(f"PyTorch will run a graph, since {reason}", RuntimeWarning, stacklevel=1)
    return reason


def run_on_torch(graph: Callable[..., Any], args: Sequence[Any], reason: str) -> Any:
    with explaining.running("a whole graph", "torch", reason):
        return graph(*args)
