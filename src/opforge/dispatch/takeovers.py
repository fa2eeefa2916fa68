"""Runs an operator of `aten::` in place of PyTorch's, or says why the call stays with PyTorch.

A *leaf* is replaced below autograd, which stays PyTorch's own. A *composite* is replaced above it,
since PyTorch would otherwise differentiate the pieces that it is made of.

A body declines a call by raising `Declined`. A plain function may also return the reason as a
string, which is empty if there is nothing to tell. The body's `unplanned` function gets the calls
that raise `Unplanned`, and those of a composite that autograd or a transform has to follow.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from .. import native
from ..runtime import internals
from ..runtime.errors import KernelError
from . import costs, routing
from .checks import ArgumentError
from .operators import Function, Operator
from .planning import Declined, Ready, Unplanned, guard


def keys_of(operator: Operator) -> tuple[str, ...]:
    """Returns the dispatch keys under which the operator replaces PyTorch's."""
    if operator.keys:
        return operator.keys
    devices = ("CPU",) if operator.cpu_only else ("CPU", "CUDA")
    if not operator.is_composite:
        return devices
    # Inference mode skips the autograd keys. BackendSelect is the next that every call passes; a
    # kernel under CPU would stop torch.export from decomposing the operator.
    return *(f"Autograd{device}" for device in devices), "BackendSelect"


def attempt(
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    is_small: bool = False,
    publish: native.Publish | None = None,
) -> Any:
    """Returns our result, or else a string: the reason why the call is PyTorch's."""
    if routing.is_past_take_overs():
        return ""
    if is_small and not routing.is_forced():
        return costs.TOO_SMALL
    args = operator.signature.complete(args, kwargs)
    try:
        result = _run(operator, args, publish)
    except Declined as declined:
        result = declined.reason
    except ArgumentError:
        if operator.has_unchecked_stock:
            raise
        return routing.UNUSUAL  # PyTorch then computes it, or raises its own error
    except KernelError as error:
        return routing.give_up(error)
    if type(result) is str and publish and not operator.reads_values and _is_plain(args):
        publish(None)
    return result


def _run(operator: Operator, args: tuple[Any, ...], publish: native.Publish | None) -> Any:
    """Tries the CPU's plan, then the body on another back end, and then plain Python."""
    is_composite = operator.is_composite
    if operator.has_body and not (is_composite and internals.is_more_than_arithmetic(*args)):
        planned = operator.planned
        addresses: list[int] = []
        outcome = planned.lookup(args, addresses)
        if type(outcome) is Ready:
            return outcome.run(addresses, publish)
        if type(outcome) is Declined:
            return outcome.reason
        if outcome is None and not is_composite:
            if reason := planned.obstacle(args):
                return reason
            try:
                with routing.past_take_overs():
                    return planned.run_routed(args)
            except Unplanned:
                pass
    function = operator.unplanned if operator.has_body else operator.function
    assert function
    with routing.without_recovery() if is_composite else nullcontext():
        return function(*args)


def _is_plain(args: tuple[Any, ...]) -> bool:
    """Returns whether no tensor is a subclass, which native code could not tell from any other."""
    try:
        return bool(guard(args, []))
    except (TypeError, RuntimeError):
        return False


def by_out_form(name: str, overload: str = "out") -> Function:
    """Returns a `fallback` for an operator whose result has the common dtype of its tensors."""

    def fallback(first: torch.Tensor, *others: Any, **kwargs: Any) -> torch.Tensor:
        if any(isinstance(arg, torch.Tensor) and arg.dtype != first.dtype for arg in others):
            raise RuntimeError("the out form would cast the result")
        out_form = internals.find_overload(torch.ops.aten, f"{name}.{overload}")
        return out_form(first, *others, **kwargs, **{overload: first.new_empty(0)})

    return fallback
