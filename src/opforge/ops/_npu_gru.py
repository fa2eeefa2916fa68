"""`npu_gru`: one layer with transposed weights, which shows its gates and may take lengths."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import routing
from ..recurrent import Gates, Weights
from . import _checks as check
from ._registry import grads_via_reference, primitive

_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


def _check(
    input: Tensor,
    hx: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    bias_input: Tensor,
    bias_hidden: Tensor,
) -> tuple[int, int, int]:
    """Returns (T, B, H)."""
    matrices = {"weight_input": weight_input, "weight_hidden": weight_hidden}
    biases = {"bias_input": bias_input, "bias_hidden": bias_hidden}
    check.floats(input=input, hx=hx, **matrices, **biases)
    check.dtype_of("input", input, or_float32=False, **matrices)
    check.dtype_of("input", input, or_float32=True, hx=hx, **biases)
    check.rank(3, input=input)
    check.rank(2, **matrices)
    (steps, batch, inputs), hidden = input.shape, weight_hidden.shape[0]
    if steps == 0:
        raise check.ArgumentError("input must have at least one step")
    check.shape((hidden, 3 * hidden), weight_hidden=weight_hidden)
    check.shape((inputs, 3 * hidden), weight_input=weight_input)
    check.shape((3 * hidden,), **biases)
    check.shape((1, batch, hidden) if hx.dim() == 3 else (batch, hidden), hx=hx)
    return steps, batch, hidden


@dataclass(frozen=True)
class _Packing:
    """Turns (T, B, features) with lengths into the packed sequence that the back ends take."""

    lengths: Tensor  # (B,)
    rows: Tensor  # those that are not empty, longest first
    times: Tensor  # of each token
    token_rows: Tensor
    batch_sizes: Tensor

    @staticmethod
    def of(seq_length: Tensor | None, input: Tensor) -> "_Packing | None":
        """None unless `seq_length` is a length for each row, and some row is cut short."""
        steps, batch, _ = input.shape
        if seq_length is None or seq_length.dtype not in _INTEGERS or seq_length.shape != (batch,):
            return None
        lengths = seq_length.to("cpu", torch.int64)
        if ((lengths < 0) | (lengths > steps)).any():
            raise check.ArgumentError(
                f"seq_length must be in [0, {steps}], but got {lengths.tolist()}"
            )
        if (lengths == steps).all():
            return None
        longest_first, order = lengths.sort(descending=True, stable=True)
        running = torch.arange(steps, device="cpu")[:, None] < longest_first
        times, places = running.nonzero(as_tuple=True)
        indices = lengths, order[longest_first > 0], times, order[places]
        lengths, rows, times, token_rows = (each.to(input.device) for each in indices)
        return _Packing(lengths, rows, times, token_rows, running.sum(1))

    def pack(self, sequence: Tensor) -> Tensor:
        return sequence[self.times, self.token_rows]

    def unpack(self, tokens: Tensor) -> Tensor:
        """Zero past each row's length."""
        shape = len(self.batch_sizes), len(self.lengths), tokens.shape[-1]
        return tokens.new_zeros(shape).index_put_((self.times, self.token_rows), tokens)

    def has_ended(self) -> Tensor:
        """(T, B, 1)."""
        times = torch.arange(len(self.batch_sizes), device=self.lengths.device)
        return (times[:, None] >= self.lengths)[..., None]


def _as_state(hx: Tensor) -> Tensor:
    return hx if hx.dim() == 3 else hx[None]


def _weights(weight_input: Tensor, weight_hidden: Tensor, *biases: Tensor) -> list[Weights]:
    return [Weights(weight_input.t(), weight_hidden.t(), *biases)]


@primitive(
    "npu_gru(Tensor input, Tensor hx, Tensor weight_input, Tensor weight_hidden, Tensor bias_input,"
    " Tensor bias_hidden, Tensor seq_length, bool has_biases, int num_layers, float dropout,"
    " bool train, bool bidirectional, bool batch_first)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_gru(input: Tensor, hx: Tensor, *others: Any) -> tuple[Tensor, ...]:
    params, seq_length = others[:4], others[4]
    _check(input, hx, *params)
    packing = _Packing.of(seq_length, input)
    backend = routing.choose("npu_gru", input, hx, *params)
    initial, weights, dtype = _as_state(hx), _weights(*params), params[2].dtype
    if packing is None:
        y, _, gates = backend.gru_forward(input, None, initial, weights, dtype, True)
        return y, y.clone(), *(gate.to(dtype) for gate in gates[:4])
    y, final, gates = backend.gru_forward(
        packing.pack(input), packing.batch_sizes, initial[:, packing.rows], weights, dtype, True
    )
    y, last = packing.unpack(y), initial.to(dtype).index_copy(1, packing.rows, final)
    states = torch.where(packing.has_ended(), last, y).contiguous()
    return y, states, *(packing.unpack(gate.to(dtype)) for gate in gates[:4])


def _fake(input: Tensor, hx: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shape = _check(input, hx, *others[:4])
    return tuple(others[2].new_empty(shape) for _ in range(6))


_OUTPUTS = "y_output", "h_output", "output_updata", "output_reset", "output_new", "hidden_new"


def _check_backward(
    grady: Tensor | None, gradh: Tensor | None, input: Tensor, *others: Any
) -> None:
    params, hx, outputs = others[:4], others[5], others[6:]
    shape = _check(input, hx, *params)
    per_step = check.present(grady=grady, gradh=gradh) | dict(zip(_OUTPUTS, outputs, strict=True))
    check.floats(input=input, **per_step)
    check.dtype_of("input", input, or_float32=True, **per_step)
    check.shape(shape, **per_step)


@primitive(
    "npu_gru_backward(Tensor? grady, Tensor? gradh, Tensor input, Tensor weight_input,"
    " Tensor weight_hidden, Tensor bias_input, Tensor bias_hidden, Tensor seq_length, Tensor hx,"
    f" {', '.join(f'Tensor {name}' for name in _OUTPUTS)})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_gru_backward(
    grady: Tensor | None, gradh: Tensor | None, input: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    _check_backward(grady, gradh, input, *others)
    params, (seq_length, hx, _, states, *gates) = others[:4], others[4:]
    packing = _Packing.of(seq_length, input)
    backend = routing.choose("npu_gru_backward", grady, gradh, input, *params, hx, states, *gates)
    wide = torch.promote_types(input.dtype, torch.float32)
    grad = gradh if grady is None else grady if gradh is None else grady.to(wide) + gradh
    initial, weights = _as_state(hx), _weights(*params)
    gates.append(torch.cat([initial, states[:-1]]))
    needs = True, True, [[True] * 4]
    if packing is None:
        grad_x, grad_hx, (grads,) = backend.gru_backward(
            grad, None, input, None, initial, weights, Gates(*gates), *needs
        )
    else:
        # Past its length a row repeats its last state, so those gradients all belong to that.
        late = torch.zeros_like(initial, dtype=wide)
        if gradh is not None:
            late = gradh.where(packing.has_ended(), 0).sum(0, keepdim=True, dtype=wide)
        grad_x, grad_hx, (grads,) = backend.gru_backward(
            *(None if grad is None else packing.pack(grad), late[:, packing.rows]),
            *(packing.pack(input), packing.batch_sizes, initial[:, packing.rows]),
            *(weights, Gates(*map(packing.pack, gates)), *needs),
        )
        grad_x = packing.unpack(grad_x)
        grad_hx = late.to(hx.dtype).index_copy(1, packing.rows, grad_hx).contiguous()
    transposed = (each.t().contiguous() for each in grads[:2])
    return *transposed, grad_x, *grads[2:], grad_hx.view(hx.shape).clone()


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
        dtype = args[4].dtype
        wide_bias = args[4].to(torch.promote_types(dtype, torch.float32))
        results = npu_gru(*args[:4], wide_bias, *args[5:])
        ctx.save_for_backward(*args[:7], *results[1:])
        y, states, *gates = (each.to(dtype) for each in results)
        ctx.mark_non_differentiable(*gates)
        ctx.set_materialize_grads(False)
        return y, states, *gates

    @staticmethod
    def backward(ctx: Any, grady: Tensor | None, gradh: Tensor | None, *_: None) -> Any:
        saved, ignored = ctx.saved_tensors, [None] * 6
        if torch.is_grad_enabled():  # a second derivative, which saved gates cannot carry
            needs = ctx.needs_input_grad[:7]
            return *grads_via_reference(npu_gru.run, saved[:7], needs, (grady, gradh)), *ignored
        (input, hx, *params, seq_length), (states, *gates) = saved[:7], saved[7:]
        # The backward never reads y, so the caller may change it in place.
        *matrices, grad_x, grad_bias_input, grad_bias_hidden, grad_hx = npu_gru_backward(
            grady, gradh, input, *params, seq_length, hx, states, states, *gates
        )
        return grad_x, grad_hx, *matrices, grad_bias_input, grad_bias_hidden, None, *ignored


npu_gru.fake, npu_gru.with_grad, npu_gru_backward.fake = _fake, _NpuGru.apply, _fake_backward
