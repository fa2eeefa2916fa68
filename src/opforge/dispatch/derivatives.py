"""Autograd for our operators: from a formula, or else from the reference."""

import inspect
from collections.abc import Callable, Mapping, Sequence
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
    wanted, names = list(inspect.signature(formula).parameters), [*arguments, *results]
    kept = [(each, names.index(each)) for each in wanted if each in names]
    grads = [(at, f"grad_{each}") for at, each in enumerate(results) if f"grad_{each}" in wanted]
    facts = [
        (f"{each}_{fact}", at, fact)
        for at, each in enumerate(arguments)
        for fact in ("shape", "dtype")
        if f"{each}_{fact}" in wanted
    ]
    fixed = [at for at, each in enumerate(results) if f"grad_{each}" not in wanted]
    if len(kept) + len(grads) + len(facts) + ("needs" in wanted) != len(wanted):
        raise TypeError(f"the derivative of {name} has a parameter that names nothing")

    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        values = (*args, output) if len(results) == 1 else (*args, *output)
        ctx.needs = {each for each, need in zip(arguments, ctx.needs_input_grad) if need}  # noqa: B905
        ctx.given = given = {key: getattr(args[at], fact, None) for key, at, fact in facts}
        tensors: dict[str, Any] = {}
        for key, at in kept:
            value = (
                None if key in saves_for and ctx.needs.isdisjoint(saves_for[key]) else values[at]
            )
            (tensors if isinstance(value, Tensor) else given)[key] = value
        ctx.saved_names = tuple(tensors)
        ctx.save_for_backward(*tensors.values())
        ctx.mark_non_differentiable(*[output[at] for at in fixed if output[at] is not None])
        ctx.set_materialize_grads(False)
        return output

    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        given = {key: incoming[at] for at, key in grads}
        if all(each is None for each in given.values()):
            return (None,) * len(arguments)
        given.update(zip(ctx.saved_names, ctx.saved_tensors, strict=True), **ctx.given)
        found = formula(**given, needs=ctx.needs) if "needs" in wanted else formula(**given)
        return tuple([found.get(each) if each in ctx.needs else None for each in arguments])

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
    wanted = [arg for arg, need in zip(args, needs, strict=True) if need]
    found = iter(
        torch.autograd.grad(outputs, wanted, cotangents, create_graph=keep_graph, allow_unused=True)
    )
    return tuple(next(found) if need else None for need in needs)


class ViaReference(torch.autograd.Function):
    """Runs an operator on its kernel, and differentiates the reference if it comes to that."""

    @staticmethod
    def forward(ctx: Any, op: Any, *args: Any) -> Any:
        ctx.op, ctx.others = op, [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)
        return op(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        args = [other if tensor is None else tensor for tensor, other in saved]
        return None, *grads_via_reference(ctx.op.run, args, ctx.needs_input_grad[1:], grads)
