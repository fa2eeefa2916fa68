"""A GRU layer under `torch.func.grad` and `vmap`, on the kernels.

Samples that share their weights become more rows of one batch. Those with weights or weight
gradients of their own run one after the other.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference, routing
from ..recurrent import Gates
from ._gru_layer import grouped, gru_layer, gru_layer_backward

Dims = Sequence[Any]  # for each argument, the axis that is mapped, or None
_GATES = len(Gates._fields)


def _one_by_one(function: Any, samples: int, dims: Dims, args: Sequence[Any]) -> Any:
    def own(sample: int) -> list[Any]:
        pairs = zip(args, dims, strict=True)
        return [arg.select(dim, sample) if isinstance(dim, int) else arg for arg, dim in pairs]

    results = zip(*(function.apply(*own(sample)) for sample in range(samples)), strict=True)
    stacked = tuple(map(torch.stack, results))
    return stacked, (0,) * len(stacked)


def _as_rows(samples: int, tensors: Sequence[Tensor], dims: Dims) -> list[Tensor]:
    """Sequences, packed or not, and states are all (..., rows, features).

    A row's samples go next to each other, which keeps a packed sequence sorted by length.
    """
    spread = (
        tensor.unsqueeze(-2).expand(*tensor.shape[:-1], samples, -1)
        if dim is None
        else tensor.movedim(dim, -2)
        for tensor, dim in zip(tensors, dims, strict=True)
    )
    return [each.flatten(-3, -2) for each in spread]


def _from_rows(samples: int, results: Sequence[Tensor]) -> Any:
    split = tuple(each.unflatten(-2, (each.size(-2) // samples, samples)) for each in results)
    return split, tuple(each.dim() - 2 for each in split)


def _scaled(batch_sizes: Tensor | None, samples: int) -> Tensor | None:
    return None if batch_sizes is None else batch_sizes * samples


class _Forward(torch.autograd.Function):
    """Takes (batch_sizes, has_biases, save, input, hx, *params)."""

    @staticmethod
    def forward(batch_sizes: Tensor | None, has_biases: bool, save: bool, *tensors: Tensor) -> Any:
        input, hx, *params = tensors
        return tuple(gru_layer(input, batch_sizes, hx, params, has_biases, save))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        (batch_sizes, ctx.has_biases, _, *tensors), gates = inputs, output[2:]
        ctx.save_for_backward(batch_sizes, *gates, *tensors)
        ctx.mark_non_differentiable(*gates)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_final: Tensor | None, *_: None) -> Any:
        (batch_sizes, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        hx = saved[_GATES + 1]
        grad_y = torch.zeros_like(saved[0], dtype=hx.dtype) if grad_y is None else grad_y
        grad_final = torch.zeros_like(hx) if grad_final is None else grad_final
        found = iter(
            _Backward.apply(batch_sizes, ctx.has_biases, needs, grad_y, grad_final, *saved)
        )
        return None, None, None, *[next(found) if needed else None for needed in needs]

    @staticmethod
    def vmap(info: Any, dims: Dims, *args: Any) -> Any:
        samples, (batch_sizes, has_biases, save) = info.batch_size, args[:3]
        if any(dim is not None for dim in (dims[0], *dims[5:])):
            return _one_by_one(_Forward, samples, dims, args)
        rows, sizes = _as_rows(samples, args[3:5], dims[3:5]), _scaled(batch_sizes, samples)
        return _from_rows(samples, _Forward.apply(sizes, has_biases, save, *rows, *args[5:]))


class _Backward(torch.autograd.Function):
    """Takes (batch_sizes, has_biases, needs, grad_y, grad_final, *gates, input, hx, *params)."""

    @staticmethod
    def forward(batch_sizes: Tensor | None, has_biases: bool, needs: Any, *tensors: Tensor) -> Any:
        grads, gates, (input, hx, *params) = (
            tensors[:2],
            tensors[2:][:_GATES],
            tensors[2 + _GATES :],
        )
        layer = input, batch_sizes, hx, params, has_biases
        return tuple(gru_layer_backward(*grads, *layer, gates, needs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        batch_sizes, ctx.has_biases, ctx.needs, *tensors = inputs
        ctx.save_for_backward(batch_sizes, *tensors[:2], *tensors[2 + _GATES :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        """A second derivative, which saved gates cannot carry, so the reference starts afresh."""
        batch_sizes, *tensors = ctx.saved_tensors

        def layer(input: Tensor, hx: Tensor, *params: Tensor) -> Any:
            weights = grouped(params, ctx.has_biases)
            return reference.gru_forward(input, batch_sizes, hx, weights, input.dtype, False)[:2]

        def gradients(grad_y: Tensor, grad_final: Tensor, *inputs: Tensor) -> Any:
            grads = torch.func.vjp(layer, *inputs)[1]((grad_y, grad_final))
            return tuple(grad for grad, needed in zip(grads, ctx.needs, strict=True) if needed)

        routing.record("gru_backward", "reference", routing.NO_DERIVATIVE)
        found = torch.func.vjp(gradients, *tensors)[1](cotangents)
        return None, None, None, *found[:2], *[None] * _GATES, *found[2:]

    @staticmethod
    def vmap(info: Any, dims: Dims, *args: Any) -> Any:
        samples, (batch_sizes, has_biases, needs), end = info.batch_size, args[:3], 7 + _GATES
        if any(needs[2:]) or any(dim is not None for dim in (dims[0], *dims[end:])):
            return _one_by_one(_Backward, samples, dims, args)
        rows, sizes = _as_rows(samples, args[3:end], dims[3:end]), _scaled(batch_sizes, samples)
        return _from_rows(samples, _Backward.apply(sizes, has_biases, needs, *rows, *args[end:]))


def run_transformed(
    input: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Any, has_biases: bool
) -> Sequence[Tensor]:
    """Returns the output and the final state."""
    return _Forward.apply(batch_sizes, has_biases, torch.is_grad_enabled(), input, hx, *params)[:2]
