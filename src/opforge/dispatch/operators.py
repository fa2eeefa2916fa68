"""Turns a checked Python function into an operator under `torch.ops.opforge`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..runtime import internals
from ..runtime.errors import KernelError
from . import routing

_library = torch.library.Library("opforge", "DEF")
OPERATORS: dict[str, "Operator"] = {}


class Operator:
    """Calling it goes through torch's dispatcher. `run` is the function itself.

    By default the fake kernel is `run` on the reference, and the derivative is autograd's of the
    reference. Set `fake` where that would be slow, and `with_grad` to differentiate on kernels.
    """

    def __init__(
        self, schema: str, run: Callable[..., Any], tags: Sequence[torch.Tag] = ()
    ) -> None:
        _library.define(schema, tags=tags)
        self.name = schema.partition("(")[0]
        self.overload = internals.find_overload(torch.ops.opforge, self.name)
        self.run = run
        self.fake: Callable[..., Any] = self._run_on_reference
        self.with_grad: Callable[..., Any] = functools.partial(_ViaReference.apply, self)
        OPERATORS[self.name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_exporting_onnx():  # which has no node for us, but has for the reference's
            return self._run_on_reference(*args, **kwargs)
        return self.overload(*args, **kwargs)

    def _run_on_reference(self, *args: Any, **kwargs: Any) -> Any:
        with routing.reference_only(""):
            return self.run(*args, **kwargs)

    @internals.hidden_from_dynamo
    def _compute(self, *args: Any) -> Any:
        try:
            return self.run(*args)
        except KernelError as error:
            return self._recover(error, args)

    def _recover(self, error: KernelError, args: Sequence[Any]) -> Any:
        with routing.recover(error):
            return self.run(*args)

    @internals.hidden_from_dynamo
    def _differentiate(self, keys: Any, *args: Any) -> Any:
        if internals.is_transformed():
            if (
                internals.saving_hooks()
                and internals.is_only_dual()
                and internals.needs_grad(*args)
            ):
                return self._with_tangents(args)
            return self.run(*args)  # routed to the reference, which the transform can follow
        if internals.needs_grad(*args):
            return self.with_grad(*args)
        try:
            return internals.continue_below_autograd(self.overload, keys, self.run, args)
        except KernelError as error:
            return self._recover(error, args)

    def _with_tangents(self, args: Sequence[Any]) -> Any:
        """Shows saved-tensor hooks what a call without forward-mode AD would, and nothing else.

        A checkpoint may run only one of its two passes under it, and pairs their tensors by order.
        """
        self.with_grad(*map(_primal, args))
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept):
            return self.run(*args)


def _primal(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_primal, value))
    return forward_ad.unpack_dual(value).primal if isinstance(value, Tensor) else value


def primitive(schema: str) -> Callable[[Callable[..., Any]], Operator]:
    """An operator that checks its arguments and calls a back end. Graphs show it as one node."""

    def register(run: Callable[..., Any]) -> Operator:
        op = Operator(schema, run)
        for key in internals.known_keys("CompositeExplicitAutograd", "FuncTorchBatched", "Batched"):
            _library.impl(op.name, op._compute, key)
        _library.impl(op.name, op._differentiate, "Autograd", with_keyset=True)
        torch.library.register_fake(op.overload, lambda *args: op.fake(*args), lib=_library)
        return op

    return register


def composite(schema: str, *tags: torch.Tag) -> Callable[[Callable[..., Any]], Operator]:
    """An operator made of others, from which it gets its derivative and its fake kernel."""

    def register(run: Callable[..., Any]) -> Operator:
        op = Operator(schema, internals.hidden_from_dynamo(run), tags)
        # At the front of torch.func, `run` sees its transforms as a caller in Python would.
        for key in internals.known_keys("CompositeImplicitAutograd", internals.FUNCTORCH_KEY):
            _library.impl(op.name, run, key)
        return op

    return register


def grads_via_reference(
    run: Callable[..., Any], args: Sequence[Any], needs: Sequence[bool], grads: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """Differentiates `run(*args)` by doing it again on the reference, to any order."""
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad(), routing.reference_only(routing.NO_DERIVATIVE):
        # Aliases keep apart the gradients of one tensor that was passed twice.
        args = [arg.view_as(arg) if need else arg for arg, need in zip(args, needs, strict=True)]
        results = run(*args)
    pairs = zip([results] if isinstance(results, Tensor) else results, grads, strict=False)
    live = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
    if not live:
        return (None,) * len(args)
    outputs, cotangents = zip(*live, strict=True)
    wanted = [arg for arg, need in zip(args, needs, strict=True) if need]
    found = iter(
        torch.autograd.grad(outputs, wanted, cotangents, create_graph=keep_graph, allow_unused=True)
    )
    return tuple(next(found) if need else None for need in needs)


class _ViaReference(torch.autograd.Function):
    """Runs an operator on its kernel, and differentiates the reference if it comes to that."""

    @staticmethod
    def forward(ctx: Any, op: Operator, *args: Any) -> Any:
        ctx.op, ctx.others = op, [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)
        return op(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        args = [other if tensor is None else tensor for tensor, other in saved]
        return None, *grads_via_reference(ctx.op.run, args, ctx.needs_input_grad[1:], grads)
