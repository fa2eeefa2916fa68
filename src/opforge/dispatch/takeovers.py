"""Declares that `accelerate()` takes over one of PyTorch's operators.

A *leaf* is replaced below autograd, which stays PyTorch's own. A *composite* is replaced above it,
since PyTorch would otherwise differentiate the pieces that it is made of.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch

from .. import native
from ..runtime import internals
from ..runtime.errors import KernelError
from . import attribution, costs, routing
from .checks import ArgumentError
from .operators import Function, Signature
from .planning import Declined, Planned, Ready, Unplanned, guard

LEAF = "CPU", "CUDA"
CPU_LEAF = ("CPU",)
# Inference mode skips the autograd keys. BackendSelect is the next that every call passes; a
# kernel under CPU would stop torch.export from decomposing the operator.
COMPOSITE = "AutogradCPU", "AutogradCUDA", "BackendSelect"
CPU_COMPOSITE = "AutogradCPU", "BackendSelect"

TAKE_OVERS: dict[str, "TakeOver"] = {}


@dataclass(eq=False)
class TakeOver:
    """`planned` and `run` get every argument of the schema. The predicates get the first few."""

    name: str  # such as "mm" or "gru.input"
    _: KW_ONLY
    keys: tuple[str, ...] = LEAF
    is_small: Callable[..., bool] | None = None  # asked first, and of every call, so it is brief
    planned: Planned | None = None
    # Takes what no plan can: calls that are `Unplanned`, and a composite's under autograd. It
    # returns its result, or a reason to let PyTorch; "" if there is none to tell.
    run: Function | None = None
    reads_values: bool = False  # whether `run` may decline by more than a call's guard
    draws: Callable[..., bool] | None = None  # whether we and stock would draw different numbers
    # From Python, a leaf's stock kernel keeps the GIL, which stalls other threads. This reaches
    # the same code through another operator, or returns None, or raises.
    fallback: Function | None = None
    has_unchecked_stock: bool = False  # PyTorch's kernel would read out of bounds where ours raises
    is_explained: Callable[..., bool] | None = None  # whether a call left to PyTorch has a record

    def __post_init__(self) -> None:
        self.is_composite = "CPU" not in self.keys
        TAKE_OVERS[self.name] = self
        attribution.covered.add(self.name.partition(".")[0])

    @cached_property
    def signature(self) -> Signature:
        return Signature(internals.find_overload(torch.ops.aten, self.name))

    def _decide(self, args: tuple[Any, ...], publish: native.Publish | None) -> Any:
        planned = self.planned
        if planned and not (self.is_composite and internals.is_more_than_arithmetic(*args)):
            addresses: list[int] = []
            outcome = planned.lookup(args, addresses)
            if type(outcome) is Ready:
                if publish and not outcome.program.needs_python:
                    publish(outcome.program)
                return outcome.run(addresses)
            if type(outcome) is Declined:
                return outcome.reason
            if outcome is None and not self.is_composite:
                if reason := planned.obstacle(args):
                    return reason
                try:
                    with routing.past_take_overs():
                        return planned.run_routed(args)
                except Unplanned:
                    pass
        assert self.run
        with routing.without_recovery() if self.is_composite else nullcontext():
            return self.run(*args)

    def attempt(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        is_small: bool = False,
        publish: native.Publish | None = None,
    ) -> Any:
        """Our result, or else a string: the reason why the call is PyTorch's."""
        if routing.is_past_take_overs():
            return ""
        if is_small and not routing.is_forced():
            return costs.TOO_SMALL
        args = self.signature.complete(args, kwargs)
        try:
            result = self._decide(args, publish)
        except Declined as declined:
            result = declined.reason
        except ArgumentError:
            if self.has_unchecked_stock:
                raise
            return routing.UNUSUAL  # PyTorch knows which, and says so
        except KernelError as error:
            return routing.give_up(error)
        if type(result) is str and publish and not self.reads_values and _is_plain(args):
            publish(None)
        return result


def _is_plain(args: tuple[Any, ...]) -> bool:
    """Native code cannot see a tensor's Python class, so a subclass must decide nothing for it."""
    try:
        return bool(guard(args, []))
    except (TypeError, RuntimeError):
        return False


def take_over(name: str, op: Any = None, **options: Any) -> Callable[[Function], Function]:
    """For a body with the signature of an aten operator. `op` is the name to record, if another.

    The options are the fields of `TakeOver`, and those of `Planned`.
    """

    def declare(body: Function) -> Function:
        own = {key: options.pop(key) for key in ("cpu_only", "unread") if key in options}
        TakeOver(name, planned=Planned(op or name.partition(".")[0], body, **own), **options)
        return body

    return declare


def by_out_form(name: str, overload: str = "out") -> Function:
    """A fallback for an operator whose result has the common dtype of its tensors."""

    def fallback(first: torch.Tensor, *others: Any, **kwargs: Any) -> torch.Tensor:
        if any(isinstance(each, torch.Tensor) and each.dtype != first.dtype for each in others):
            raise RuntimeError("the out form would cast the result")
        op = internals.find_overload(torch.ops.aten, f"{name}.{overload}")
        return op(first, *others, **kwargs, **{overload: first.new_empty(0)})

    return fallback
