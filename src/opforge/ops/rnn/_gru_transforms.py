"""A GRU layer under `torch.func.grad` and `vmap`, on the kernels.

Samples that share their weights become more rows of one batch. Those with weights or weight
gradients of their own run one after the other.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...backends.reference.rnn import rnn_forward
from ...dispatch import explaining, routing
from ...runtime import internals
from ...spec.recurrent import GRU, Layer
from ._rnn_layer import as_arguments, rnn_layer, rnn_layer_backward, sizes_of, with_own_input

Dims = Sequence[Any]  # for each argument, the axis that is mapped, or None
_HEAD = 3  # arguments before the first floating-point tensor
_GATES = len(GRU.saved)


def _one_by_one(function: Any, samples: int, dims: Dims, args: Sequence[Any]) -> Any:
    """Applies the function to each sample in turn, and stacks the results."""

    def own(sample: int) -> list[Any]:
        pairs = zip(args, dims, strict=True)
        return [arg.select(dim, sample) if isinstance(dim, int) else arg for arg, dim in pairs]

    results = zip(*(function.apply(*own(sample)) for sample in range(samples)), strict=True)
    stacked = tuple(map(torch.stack, results))
    return stacked, (0,) * len(stacked)


def _as_rows(samples: int, tensors: Sequence[Tensor], dims: Dims) -> list[Tensor]:
    """Folds the samples into the rows of sequences or states, which are (..., rows, features).

    A row's samples go next to each other, which keeps a packed sequence sorted by length.
    """
    spread = (
        tensor.unsqueeze(-2).expand(*tensor.shape[:-1], samples, -1)
        if dim is None
        else tensor.movedim(dim, -2)
        for tensor, dim in zip(tensors, dims, strict=True)
    )
    return [tensor.flatten(-3, -2) for tensor in spread]


def _mapped(function: Any, samples: int, dims: Dims, args: Sequence[Any], by_row: int) -> Any:
    """Applies the function to all samples at once, unless they have weights of their own.

    `args` are batch_sizes, two options, `by_row` tensors that end in hx, and the parameters.
    """
    batch_sizes, *options = args[:_HEAD]
    end = _HEAD + by_row
    if any(dim is not None for dim in (dims[0], *dims[end:])):
        return _one_by_one(function, samples, dims, args)
    rows = _as_rows(samples, args[_HEAD:end], dims[_HEAD:end])
    sizes = None if batch_sizes is None else batch_sizes * samples
    results = function.apply(sizes, *options, *rows, *args[end:])
    split = tuple(result.unflatten(-2, (result.size(-2) // samples, samples)) for result in results)
    return split, tuple(result.dim() - 2 for result in split)


def _by_reference(
    batch_sizes: Tensor | None, has_biases: bool, needs: Sequence[bool], *tensors: Tensor
) -> tuple[Tensor, ...]:
    """Computes `_Backward` without the saved gates, which cannot carry a second derivative."""

    def run(*tensors: Tensor) -> Any:
        layer = Layer.of(GRU, has_biases, sizes, tensors)
        return tuple(rnn_forward(layer, layer.x.dtype, False)[0])

    sizes = sizes_of(batch_sizes)
    explaining.record("gru_backward", "reference", routing.NO_DERIVATIVE)
    grads = torch.func.vjp(run, *tensors[2:])[1](tensors[:2])
    return tuple(grad for grad, needed in zip(grads, needs, strict=True) if needed)


class _Forward(torch.autograd.Function):
    """Takes (batch_sizes, has_biases, save, input, hx, *params)."""

    @staticmethod
    def forward(batch_sizes: Tensor | None, has_biases: bool, save: bool, *tensors: Tensor) -> Any:
        layer = Layer.of(GRU, has_biases, batch_sizes, tensors)
        return tuple(rnn_layer(*as_arguments(layer), save))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        batch_sizes, ctx.has_biases, _, *tensors = inputs
        gates = output[2:]
        ctx.save_for_backward(batch_sizes, *gates, *tensors)
        ctx.mark_non_differentiable(*gates)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_final: Tensor | None, *_: None) -> Any:
        needs = ctx.needs_input_grad[_HEAD:]
        batch_sizes, *saved = ctx.saved_tensors
        gates = saved[:_GATES]
        input, hx, *params = saved[_GATES:]
        grad_y = torch.zeros_like(gates[0], dtype=hx.dtype) if grad_y is None else grad_y
        grad_final = torch.zeros_like(hx) if grad_final is None else grad_final
        leading = batch_sizes, ctx.has_biases, needs, grad_y, grad_final
        if internals.has_dual_level():
            found = iter(_by_reference(*leading, input, hx, *params))
        else:
            found = iter(_Backward.apply(*leading, *saved))
        return *[None] * _HEAD, *[next(found) if needed else None for needed in needs]

    @staticmethod
    def vmap(info: Any, dims: Dims, *args: Any) -> Any:
        return _mapped(_Forward, info.batch_size, dims, args, by_row=2)


class _Backward(torch.autograd.Function):
    """Takes (batch_sizes, has_biases, needs, grad_y, grad_final, *gates, input, hx, *params)."""

    @staticmethod
    def forward(batch_sizes: Tensor | None, has_biases: bool, needs: Any, *tensors: Tensor) -> Any:
        grads, saved = tensors[:2], tensors[2:]
        layer = Layer.of(GRU, has_biases, batch_sizes, saved[_GATES:])
        return tuple(rnn_layer_backward(*as_arguments(layer), saved[:_GATES], grads, needs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        batch_sizes, ctx.has_biases, ctx.needs, grad_y, grad_final, *saved = inputs
        ctx.save_for_backward(batch_sizes, grad_y, grad_final, *saved[_GATES:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        batch_sizes, *tensors = ctx.saved_tensors
        gradients = partial(_by_reference, batch_sizes, ctx.has_biases, ctx.needs)
        found = torch.func.vjp(gradients, *tensors)[1](cotangents)
        return *[None] * _HEAD, *found[:2], *[None] * _GATES, *found[2:]

    @staticmethod
    def vmap(info: Any, dims: Dims, *args: Any) -> Any:
        _, _, (_, _, *needs_params) = args[:_HEAD]
        if any(needs_params):
            return _one_by_one(_Backward, info.batch_size, dims, args)
        return _mapped(_Backward, info.batch_size, dims, args, by_row=2 + _GATES + 2)


def run_transformed(layer: Layer) -> Sequence[Tensor]:
    """Returns the output and the final state."""
    save = torch.is_grad_enabled()
    tensors = (with_own_input(layer) if save else layer).tensors
    return _Forward.apply(layer.batch_sizes, layer.has_biases, save, *tensors)[:2]
