"""One GRU layer in one or both directions: the primitive under `gru`, `nn.GRU` and `nn.GRUCell`."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import internals, routing
from ..recurrent import Gates, Weights
from . import _checks as check
from ._registry import grads_via_reference, primitive

PARAMETER_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def grouped(params: Sequence[Tensor], has_biases: bool) -> list[Weights]:
    size = 4 if has_biases else 2
    return [Weights(*params[first : first + size]) for first in range(0, len(params), size)]


def check_sequence(input: Tensor, is_packed: bool, hx: Tensor) -> None:
    check.alike(input=input, hx=hx)
    check.rank(2 if is_packed else 3, input=input)
    check.rank(3, hx=hx)
    if input.shape[0] == 0:
        raise check.ArgumentError(
            "Expected sequence length to be larger than 0 in RNN, but input is empty"
        )
    if not is_packed and hx.shape[1] != input.shape[1]:
        check.shape((hx.shape[0], input.shape[1], hx.shape[2]), hx=hx)


def check_params(
    params: Sequence[Tensor], has_biases: bool, hx: Tensor, inputs: int, layers: int
) -> None:
    """`hx` is (layers * directions, B, H), and decides what shapes the parameters must have."""
    states, _, hidden = hx.shape
    size, directions = 4 if has_biases else 2, states // layers
    if len(params) != states * size:
        raise check.ArgumentError(
            f"params must have {states * size} tensors, but got {len(params)}"
        )
    dtype, device, gates = hx.dtype, hx.device, 3 * hidden
    shapes = [(gates, inputs), (gates, hidden), (gates,), (gates,)]
    for place, param in enumerate(params):
        if place == directions * size:
            shapes[0] = gates, directions * hidden
        shape = shapes[place % size]
        if param is None or param.shape != shape or param.dtype != dtype or param.device != device:
            named = {f"params[{place}] ({PARAMETER_NAMES[place % size]})": param}
            check.alike(hx=hx, **named)
            check.shape(shape, **named)


def check_batch_sizes(batch_sizes: Tensor, input: Tensor, hx: Tensor) -> None:
    """Reads the values, so fake kernels leave this out."""
    if batch_sizes.dtype is not torch.int64 or batch_sizes.dim() != 1 or not batch_sizes.is_cpu:
        raise check.ArgumentError("batch_sizes must be a one-dimensional int64 tensor on the CPU")
    sizes = batch_sizes.tolist()
    if sum(sizes) != input.shape[0] or sizes != sorted(sizes, reverse=True) or sizes[-1] < 0:
        raise check.ArgumentError(
            f"batch_sizes must never grow, and must sum to the {input.shape[0]} rows of input"
        )
    check.shape((hx.shape[0], sizes[0], hx.shape[2]), hx=hx)


def _check(
    input: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Any, has_biases: bool
) -> None:
    check_sequence(input, batch_sizes is not None, hx)
    if hx.shape[0] not in (1, 2):
        raise check.ArgumentError(f"hx must have 1 or 2 directions, but got {hx.shape[0]}")
    check_params(params, has_biases, hx, input.shape[-1], layers=1)


def _output_shape(input: Tensor, hx: Tensor) -> tuple[int, ...]:
    return *input.shape[:-1], hx.shape[0] * hx.shape[2]


_LAYER = "Tensor input, Tensor? batch_sizes, Tensor hx, Tensor[] params, bool has_biases"


@primitive(f"_gru_layer({_LAYER}, bool save) -> Tensor[]")
def gru_layer(
    input: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Any, has_biases: bool, save: bool
) -> list[Tensor]:
    """Returns the output, the final state and, with `save`, the gates."""
    _check(input, batch_sizes, hx, params, has_biases)
    if batch_sizes is not None:
        check_batch_sizes(batch_sizes, input, hx)
    backend, weights = routing.choose("gru", input, hx, *params), grouped(params, has_biases)
    y, final, gates = backend.gru_forward(input, batch_sizes, hx, weights, input.dtype, save)
    return [y, final, *(gates or ())]


def _fake_layer(
    input: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Any, has_biases: bool, save: bool
) -> list[Tensor]:
    _check(input, batch_sizes, hx, params, has_biases)
    shape = _output_shape(input, hx)
    wide = torch.promote_types(input.dtype, torch.float32)
    gates = [input.new_empty(shape, dtype=wide) for _ in Gates._fields if save]
    return [input.new_empty(shape), input.new_empty(hx.shape), *gates]


@primitive(
    f"_gru_layer_backward(Tensor? grad_y, Tensor? grad_final, {_LAYER}, Tensor[] gates,"
    " bool[] needs) -> Tensor[]"
)
def gru_layer_backward(
    grad_y: Tensor | None,
    grad_final: Tensor | None,
    input: Tensor,
    batch_sizes: Tensor | None,
    hx: Tensor,
    params: Any,
    has_biases: bool,
    gates: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor]:
    """`needs` covers the input, hx and the parameters. Returns only those gradients."""
    _check(input, batch_sizes, hx, params, has_biases)
    if batch_sizes is not None:
        check_batch_sizes(batch_sizes, input, hx)
    if len(gates) != len(Gates._fields) or len(needs) != 2 + len(params):
        raise check.ArgumentError("gates or needs has the wrong length")
    per_step = check.present(grad_y=grad_y) | Gates(*gates)._asdict()
    tensors = per_step | check.present(grad_final=grad_final)
    check.floats(input=input, **tensors)
    check.dtype_of("input", input, or_float32=True, **tensors)
    check.shape(_output_shape(input, hx), **per_step)
    check.shape(hx.shape, **check.present(grad_final=grad_final))
    backend = routing.choose("gru_backward", grad_y, grad_final, input, hx, *params, *gates)
    return _gradients(
        backend, grad_y, grad_final, input, batch_sizes, hx, params, has_biases, gates, needs
    )


def _gradients(backend: ModuleType, *arguments: Any) -> list[Tensor]:
    grad_y, grad_final, input, batch_sizes, hx, params, has_biases, gates, needs = arguments
    weights, size = grouped(params, has_biases), 4 if has_biases else 2
    by_direction = [[*needs[at : at + size], False, False][:4] for at in range(2, len(needs), size)]
    grad_x, grad_hx, grad_weights = backend.gru_backward(
        grad_y, grad_final, input, batch_sizes, hx, weights, Gates(*gates), *needs[:2], by_direction
    )
    grads = grad_x, grad_hx, *(grad for own in grad_weights for grad in own)
    return [grad for grad in grads if grad is not None]


def _fake_backward(*args: Any) -> list[Tensor]:
    _, _, input, _, hx, params, _, _, needs = args
    wanted = zip((input, hx, *params), needs, strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, needed in wanted if needed]


def _signature(batch_sizes: Tensor | None, tensors: Sequence[Tensor]) -> list[Any]:
    """All that the checks looked at."""
    sizes = None if batch_sizes is None else batch_sizes.tolist()
    return [sizes, *[(each.shape, each.dtype) for each in tensors]]


class _Layer(torch.autograd.Function):
    """A `direct` call has been checked and routed to the CPU, and skips doing both again."""

    @staticmethod
    def forward(
        ctx: Any,
        direct: bool,
        batch_sizes: Tensor | None,
        has_biases: bool,
        input: Tensor,
        hx: Tensor,
        *params: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if direct:
            weights = grouped(params, has_biases)
            y, final, gates = routing.chosen("gru").gru_forward(
                input, batch_sizes, hx, weights, input.dtype, True
            )
        else:
            y, final, *gates = gru_layer(input, batch_sizes, hx, params, has_biases, True)
        ctx.save_for_backward(batch_sizes, input, hx, *params, *gates)
        ctx.set_materialize_grads(False)
        ctx.has_biases = has_biases
        ctx.signature = direct and _signature(batch_sizes, (input, hx, *params, *gates))
        return y, final

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[3:]
        batch_sizes, *saved = ctx.saved_tensors
        (input, hx, *params), gates = saved[: len(needs)], saved[len(needs) :]
        if torch.is_grad_enabled():  # a second derivative, which saved gates cannot carry

            def again(input: Tensor, hx: Tensor, *params: Tensor) -> list[Tensor]:
                return gru_layer.run(input, batch_sizes, hx, params, ctx.has_biases, False)

            return None, None, None, *grads_via_reference(again, (input, hx, *params), needs, grads)
        arguments = *grads, input, batch_sizes, hx, params, ctx.has_biases, gates, needs
        # Hooks and `.data` can swap a saved tensor for anything.
        if (
            ctx.signature
            and routing.may_bypass_dispatcher(*grads, *saved)
            and ctx.signature == _signature(batch_sizes, saved)
        ):
            found = iter(_gradients(routing.chosen("gru_backward"), *arguments))
        else:
            found = iter(gru_layer_backward(*arguments))
        return None, None, None, *[next(found) if needed else None for needed in needs]


def own_copy(input: Tensor) -> Tensor:
    """For an input that stock would not keep, and that its owner may change before backward."""
    return input.clone(memory_format=torch.contiguous_format)


def run_layer(
    direct: bool,
    input: Tensor,
    batch_sizes: Tensor | None,
    hx: Tensor,
    params: Any,
    has_biases: bool,
) -> Sequence[Tensor]:
    """Returns the output and the final state."""
    if not internals.needs_grad(input, hx, *params):
        return gru_layer(input, batch_sizes, hx, params, has_biases, False)
    if not (input.is_contiguous() and params[0].requires_grad):
        input = own_copy(input)
    if direct:
        return _Layer.apply(True, batch_sizes, has_biases, input, hx, *params)
    return gru_layer(input, batch_sizes, hx, params, has_biases, False)


def _with_grad(
    input: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Any, has_biases: bool, save: bool
) -> list[Tensor]:
    results = _Layer.apply(False, batch_sizes, has_biases, input, hx, *params)
    with torch.no_grad():  # only a graph that was traced through torch.func wants both
        gates = gru_layer(input, batch_sizes, hx, params, has_biases, True)[2:] if save else []
    return [*results, *gates]


gru_layer.fake, gru_layer.with_grad = _fake_layer, _with_grad
gru_layer_backward.fake = _fake_backward
