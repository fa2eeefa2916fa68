"""Autograd for our operators: from a formula, or else from the reference."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from . import routing

Grads = Mapping[str, Tensor | None]  # by the names of the operator's arguments


def from_formula(
    run: Callable[..., Any],
    name: str,
    arguments: Sequence[str],
    results: Sequence[str],
    formula: Callable[..., Grads],
    saves_for: Mapping[str, Sequence[str]],
) -> Callable[..., Any]:
    """Makes `run` differentiable. The names of the formula's parameters say what it is given:

        grad_<result>               that result's gradient; results without one have no derivative
        <argument>, <result>        the value, which is saved
        <argument>_shape, _dtype    just that, or None for an absent tensor
        needs                       the names of the arguments that need a gradient

    A tensor in `saves_for` is saved only if one of those arguments needs a gradient.
    """
    wanted = list(inspect.signature(formula).parameters)
    names = [*arguments, *results]
    kept = [(key, names.index(key)) for key in wanted if key in names]
    grad_keys = [f"grad_{result}" for result in results]
    grads = [(key, index) for index, key in enumerate(grad_keys) if key in wanted]
    without_grad = [index for index, key in enumerate(grad_keys) if key not in wanted]
    facts = [
        (f"{argument}_{fact}", index, fact)
        for index, argument in enumerate(arguments)
        for fact in ("shape", "dtype")
        if f"{argument}_{fact}" in wanted
    ]
    if len(kept) + len(grads) + len(facts) + ("needs" in wanted) != len(wanted):
        raise TypeError(f"the derivative of {name} has a parameter that names nothing")

    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        values = (*args, output) if len(results) == 1 else (*args, *output)
        ctx.needs = set(compress(arguments, ctx.needs_input_grad))
        ctx.given = given = {key: getattr(args[index], fact, None) for key, index, fact in facts}
        tensors: dict[str, Any] = {}
        for key, index in kept:
            is_unused = key in saves_for and ctx.needs.isdisjoint(saves_for[key])
            value = None if is_unused else values[index]
            (tensors if isinstance(value, Tensor) else given)[key] = value
        ctx.saved_names = tuple(tensors)
        ctx.save_for_backward(*tensors.values())
        ctx.mark_non_differentiable(
            *[output[index] for index in without_grad if output[index] is not None]
        )
        ctx.set_materialize_grads(False)
        return output

    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        given = {key: incoming[index] for key, index in grads}
        if all(grad is None for grad in given.values()):
            return (None,) * len(arguments)
        given.update(zip(ctx.saved_names, ctx.saved_tensors, strict=True), **ctx.given)
        found = formula(**given, needs=ctx.needs) if "needs" in wanted else formula(**given)
        return tuple([found.get(key) if key in ctx.needs else None for key in arguments])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    return function.apply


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
    wanted = list(compress(args, needs))
    found = iter(
        torch.autograd.grad(outputs, wanted, cotangents, create_graph=keep_graph, allow_unused=True)
    )
    return tuple(next(found) if need else None for need in needs)


class ViaReference(torch.autograd.Function):
    """Runs an operator on its kernel, and differentiates the reference if it comes to that."""

    @staticmethod
    def forward(ctx: Any, op: Any, *args: Any) -> Any:
        ctx.op = op
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)
        return op(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        args = [other if tensor is None else tensor for tensor, other in saved]
        return None, *grads_via_reference(ctx.op.run, args, ctx.needs_input_grad[1:], grads)
