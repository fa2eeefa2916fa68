"""`npu_gru`: one layer with transposed weights, which shows its gates and may take lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import grads_via_reference
from ...spec.recurrent import GRU, Layer
from ._npu_layer import (
    INTEGERS,
    Packing,
    as_state,
    backward_body,
    before_each_step,
    check_steps,
    forward_body,
    gradients,
)

_run_forward = declare("internal::npu_gru")(forward_body)
_run_backward = declare("internal::npu_gru_backward")(backward_body)
_TENSORS = 7  # among the arguments of `npu_gru`, before its flags


def _check(
    input: Tensor,
    hx: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    bias_input: Tensor,
    bias_hidden: Tensor,
) -> tuple[int, int, int]:
    """Checks the tensors that both operators take, and returns (T, B, H)."""
    matrices = {"weight_input": weight_input, "weight_hidden": weight_hidden}
    biases = {"bias_input": bias_input, "bias_hidden": bias_hidden}
    check.floats_in_memory(input=input, hx=hx, **matrices, **biases)
    check.dtype_of("input", input, or_float32=False, **matrices)
    check.dtype_of("input", input, or_float32=True, hx=hx, **biases)
    check.rank(3, input=input)
    check.rank(2, **matrices)
    hidden = weight_hidden.shape[0]
    check.shape((hidden, 3 * hidden), weight_hidden=weight_hidden)
    check.shape((input.shape[2], 3 * hidden), weight_input=weight_input)
    check.shape((3 * hidden,), **biases)
    return check_steps(input, hidden, hx=hx)


def _packing(seq_length: Tensor | None, input: Tensor) -> Packing | None:
    """Returns the packing by `seq_length`, which counts only if it has a length for each row."""
    if seq_length is None or seq_length.dtype not in INTEGERS:
        return None
    is_per_row = seq_length.shape == (input.shape[1],)
    return Packing.of("seq_length", seq_length, input) if is_per_row else None


def _layer(input: Tensor, hx: Tensor, params: Sequence[Tensor]) -> Layer:
    transposed = params[0].t(), params[1].t(), *params[2:]
    return Layer(GRU, True, None, input, [as_state(hx)], transposed)


@declare(
    "opforge::npu_gru(Tensor input, Tensor hx, Tensor weight_input, Tensor weight_hidden,"
    " Tensor bias_input, Tensor bias_hidden, Tensor seq_length, bool has_biases, int num_layers,"
    " float dropout, bool train, bool bidirectional, bool batch_first)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_gru(input: Tensor, hx: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *params, seq_length = others[:5]  # the flags that follow have no effect
    _check(input, hx, *params)
    packing = _packing(seq_length, input)
    layer = _layer(input, hx, params)
    dtype = params[2].dtype  # of the biases
    y, *saved = _run_forward(packing.pack_layer(layer) if packing else layer, dtype)
    gates = [gate.to(dtype) for gate in saved[:4]]
    if packing is None:
        return y, y.clone(), *gates
    y = packing.unpack(y)
    return y, packing.held(y, layer.states[0], False), *map(packing.unpack, gates)


@npu_gru.register_fake
def _fake(input: Tensor, hx: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shape = _check(input, hx, *others[:4])
    return tuple(others[2].new_empty(shape) for _ in range(6))


_OUTPUTS = "y_output", "h_output", "output_updata", "output_reset", "output_new", "hidden_new"


def _check_backward(
    grady: Tensor | None, gradh: Tensor | None, input: Tensor, *others: Any
) -> None:
    params = others[:4]
    _, hx, *outputs = others[4:]
    shape = _check(input, hx, *params)
    per_step = check.present(grady=grady, gradh=gradh) | dict(zip(_OUTPUTS, outputs, strict=True))
    check.floats_in_memory(input=input, **per_step)
    check.dtype_of("input", input, or_float32=True, **per_step)
    check.shape(shape, **per_step)


@declare(
    "opforge::npu_gru_backward(Tensor? grady, Tensor? gradh, Tensor input, Tensor weight_input,"
    " Tensor weight_hidden, Tensor bias_input, Tensor bias_hidden, Tensor seq_length, Tensor hx,"
    f" {', '.join(f'Tensor {name}' for name in _OUTPUTS)})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_gru_backward(
    grady: Tensor | None, gradh: Tensor | None, input: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    """Returns the gradients of the two weights, the input, the two biases and hx."""
    _check_backward(grady, gradh, input, *others)
    params = others[:4]
    seq_length, hx, _, states, *gates = others[4:]
    packing = _packing(seq_length, input)
    layer = _layer(input, hx, params)
    saved = *gates, before_each_step(states, layer.states[0], False)
    grad_x, grad_hx, *grads = gradients(
        _run_backward, layer, packing, saved, (grady, gradh), [True] * 4
    )
    transposed = (grad.t().contiguous() for grad in grads[:2])
    return *transposed, grad_x, *grads[2:], grad_hx.view(hx.shape).clone()


@npu_gru_backward.register_fake
def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    _check_backward(*args)
    _, _, input, weight_input, weight_hidden, bias_input, bias_hidden, _, hx, *_ = args
    owners = weight_input, weight_hidden, input, bias_input, bias_hidden, hx
    return tuple(owner.new_empty(owner.shape) for owner in owners)


class _NpuGru(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        _check(*args[:6])
        # A float32 bias gets float32 results, so the backward sees gates that were never rounded.
        bias = args[4]
        dtype = bias.dtype
        wide_bias = bias.to(torch.promote_types(dtype, torch.float32))
        results = npu_gru(*args[:4], wide_bias, *args[5:])
        ctx.save_for_backward(*args[:_TENSORS], *results[1:])
        y, states, *gates = (result.to(dtype) for result in results)
        ctx.mark_non_differentiable(*gates)
        ctx.set_materialize_grads(False)
        return y, states, *gates

    @staticmethod
    def backward(ctx: Any, grady: Tensor | None, gradh: Tensor | None, *_: None) -> Any:
        saved = ctx.saved_tensors
        ignored = [None] * 6  # for the flags
        if torch.is_grad_enabled():  # a second derivative, which saved gates cannot carry
            needs = ctx.needs_input_grad[:_TENSORS]
            grads = grads_via_reference(npu_gru.run, saved[:_TENSORS], needs, (grady, gradh))
            return *grads, *ignored
        input, hx, *params, seq_length = saved[:_TENSORS]
        states, *gates = saved[_TENSORS:]
        # The backward never reads y, so the caller may change it in place.
        *matrices, grad_x, grad_bias_input, grad_bias_hidden, grad_hx = npu_gru_backward(
            grady, gradh, input, *params, seq_length, hx, states, states, *gates
        )
        return grad_x, grad_hx, *matrices, grad_bias_input, grad_bias_hidden, None, *ignored


npu_gru.register_autograd(_NpuGru.apply)
