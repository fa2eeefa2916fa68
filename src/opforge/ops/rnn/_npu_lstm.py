"""`npu_lstm`: one layer with one joined weight, which shows its gates and may take a mask."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import grads_via_reference
from ...spec.recurrent import LSTM, Layer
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

_run_forward = declare("internal::npu_lstm", cpu_only=True)(forward_body)
_run_backward = declare("internal::npu_lstm_backward", cpu_only=True)(backward_body)

_TENSORS = "Tensor input, Tensor weight, Tensor bias, Tensor seq_mask, Tensor h, Tensor c"
_TENSOR_COUNT = 6


class _LstmArguments(NamedTuple):
    """The arguments that both operators begin with, and the two that both end with."""

    input: Tensor
    weight: Tensor
    bias: Tensor
    seq_mask: Tensor
    h: Tensor
    c: Tensor
    flag_seq: bool  # whether `seq_mask` counts
    direction: bool  # whether time runs backwards

    @staticmethod
    def of(args: Sequence[Any]) -> "_LstmArguments":
        return _LstmArguments(*args[:_TENSOR_COUNT], *args[-2:])


def _check(call: _LstmArguments) -> tuple[int, int, int]:
    """Checks a call, and returns (T, B, H)."""
    input, weight, bias, seq_mask, h, c, flag_seq, _ = call
    check.floats_in_memory(input=input, weight=weight, bias=bias, h=h, c=c)
    check.dtype_of("input", input, or_float32=False, weight=weight)
    check.dtype_of("input", input, or_float32=True, bias=bias, h=h, c=c)
    check.rank(2, weight=weight)
    if weight.shape[1] % 4:
        raise check.ArgumentError(f"weight must have 4H columns, but got {weight.shape[1]}")
    _, batch, hidden = shape = check_steps(input, weight.shape[1] // 4, h=h, c=c)
    check.shape((input.shape[2] + hidden, 4 * hidden), weight=weight)
    check.shape((4 * hidden,), bias=bias)
    if flag_seq:
        check.dense("seq_mask", seq_mask)
        has_lengths = seq_mask.dtype in INTEGERS and seq_mask.shape == (batch,)
        if not (has_lengths or (seq_mask.dim() > 1 and seq_mask.shape == shape[: seq_mask.dim()])):
            raise check.ArgumentError(
                f"seq_mask must be {batch} integer lengths, or a mask of shape {shape} or "
                f"{shape[:2]}, but got {seq_mask.dtype} of shape {tuple(seq_mask.shape)}"
            )
    return shape


def _lengths(seq_mask: Tensor) -> Tensor:
    check.has_memory("seq_mask", seq_mask)
    if seq_mask.dim() == 1:
        return seq_mask
    mask = seq_mask if seq_mask.dim() == 3 else seq_mask[..., None]
    lengths = (mask[..., :1] != 0).sum((0, 2))
    running = torch.arange(len(mask), device=mask.device)[:, None] < lengths
    if (mask != running[..., None]).any():
        raise check.ArgumentError("seq_mask must be 1 for each row's first steps, and then 0")
    return lengths


def _layer(call: _LstmArguments) -> tuple[Layer, Packing | None]:
    input, weight, bias, seq_mask, h, c, flag_seq, direction = call
    packing = Packing.of("seq_mask", _lengths(seq_mask), input) if flag_seq else None
    inputs = input.shape[2]
    params = weight[:inputs].t(), weight[inputs:].t(), bias, torch.zeros_like(bias)
    return Layer(LSTM, True, None, input, [as_state(h), as_state(c)], params, direction), packing


@declare(
    f"opforge::npu_lstm({_TENSORS}, bool has_biases, int num_layers, float dropout, bool train,"
    " bool bidirectional, bool batch_first, bool flag_seq, bool direction)"
    f" -> ({', '.join(['Tensor'] * 8)})"
)
def npu_lstm(*args: Any) -> tuple[Tensor, ...]:
    call = _LstmArguments.of(args)
    _check(call)
    layer, packing = _layer(call)
    dtype = call.bias.dtype
    y, i, f, j, o, kept, _ = _run_forward(packing.pack_layer(layer) if packing else layer, dtype)
    memory = torch.addcmul(kept, i, j)
    results = [result.to(dtype) for result in (y, memory, i, j, f, o, memory.tanh())]
    if packing is None:
        return y, y.clone(), *results[1:]
    y, memory, *gates = map(packing.unpack, results)
    h, c = (
        packing.held(steps, initial, layer.is_reversed)
        for steps, initial in zip((y, memory), layer.states, strict=True)
    )
    return y, h, c, *gates


@npu_lstm.register_fake
def _fake(*args: Any) -> tuple[Tensor, ...]:
    call = _LstmArguments.of(args)
    shape = _check(call)
    return tuple(call.bias.new_empty(shape) for _ in range(8))


_SAVED = "h_steps", "c_steps", "i", "j", "f", "o"
_GRADS = "grad_y", "grad_h", "grad_c"


def _check_backward(call: _LstmArguments, saved: Sequence[Tensor], grads: Sequence[Any]) -> None:
    shape = _check(call)
    if (len(saved), len(grads)) != (len(_SAVED), len(_GRADS)):
        raise check.ArgumentError("saved or grads has the wrong length")
    per_step = check.present(**dict(zip(_SAVED + _GRADS, (*saved, *grads), strict=True)))
    check.floats_in_memory(input=call.input, **per_step)
    check.dtype_of("input", call.input, or_float32=True, **per_step)
    check.shape(shape, **per_step)


@declare(
    f"opforge::_lstm_steps_backward({_TENSORS}, Tensor[] saved, Tensor?[] grads, bool needs_params,"
    " bool flag_seq, bool direction) -> Tensor[]"
)
def _backward(*args: Any) -> list[Tensor]:
    """Returns the gradients of the input, h, c and, if needed, the weight and the bias."""
    call = _LstmArguments.of(args)
    outputs, grads, needs_params = args[_TENSOR_COUNT:-2]
    _check_backward(call, outputs, grads)
    layer, packing = _layer(call)
    *states, i, j, f, o = outputs
    previous, memory = (
        before_each_step(steps, initial, layer.is_reversed)
        for steps, initial in zip(states, layer.states, strict=True)
    )
    saved = i, f, j, o, f * memory, previous
    needs = [*[needs_params] * 3, False]  # the layer's second bias is only zeros
    grad_x, grad_h, grad_c, *params = gradients(_run_backward, layer, packing, saved, grads, needs)
    found = [grad_x, grad_h.view(call.h.shape).clone(), grad_c.view(call.c.shape).clone()]
    if needs_params:
        found += torch.cat([params[0].t(), params[1].t()]).contiguous(), params[2]
    return found


@_backward.register_fake
def _fake_backward(*args: Any) -> list[Tensor]:
    call = _LstmArguments.of(args)
    outputs, grads, needs_params = args[_TENSOR_COUNT:-2]
    _check_backward(call, outputs, grads)
    owners = [call.input, call.h, call.c]
    if needs_params:
        owners += call.weight, call.bias
    return [owner.new_empty(owner.shape) for owner in owners]


class _NpuLstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        call = _LstmArguments.of(args)
        _check(call)
        # A float32 bias gets float32 results, so the backward sees gates that were never rounded.
        dtype = call.bias.dtype
        wide_bias = call.bias.to(torch.promote_types(dtype, torch.float32))
        results = npu_lstm(call.input, call.weight, wide_bias, *args[3:])
        ctx.save_for_backward(*args[:_TENSOR_COUNT], *results[1:-1])
        ctx.flags = args[_TENSOR_COUNT:]
        y, h, c, *gates = (result.to(dtype) for result in results)
        ctx.mark_non_differentiable(*gates)
        ctx.set_materialize_grads(False)
        return y, h, c, *gates

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        kept = ctx.saved_tensors
        needs = ctx.needs_input_grad
        grads = grads[: len(_GRADS)]
        tensors, saved = kept[:_TENSOR_COUNT], kept[_TENSOR_COUNT:]
        if torch.is_grad_enabled():  # a second derivative, which saved gates cannot carry
            return grads_via_reference(npu_lstm.run, (*tensors, *ctx.flags), needs, grads)
        grad_x, grad_h, grad_c, *params = _backward(
            *tensors, saved, grads, any(needs[1:3]), *ctx.flags[-2:]
        )
        return grad_x, *(params or (None, None)), None, grad_h, grad_c, *[None] * len(ctx.flags)


npu_lstm.register_autograd(_NpuLstm.apply)
