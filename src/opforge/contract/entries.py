"""One entry for each operator, with sizes around vector widths, tiles and blocks."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .. import functional, ops
from ..ops import _dropout
from . import oracle
from .trials import Case, Entry, Large, Trial

ENTRIES: dict[str, Entry] = {}
Shape = tuple[int, ...]


def _entry(*cases: Case, triton: Sequence[Case] = ()) -> Callable[[Callable[..., None]], None]:
    def register(run: Callable[..., None]) -> None:
        ENTRIES[run.__name__] = Entry(run, cases, triton)

    return register


_WIDTHS = 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129

# (shape, dim): rows and strips, threaded and not, past a block of sums, and empty.
_LINES = (
    Large(((6, 50, 77), -1)),
    ((5, 19, 237), 1),
    *(((5, width), 1) for width in _WIDTHS),
    *(((2, 9, inner), -2) for inner in (2, 7, 31, 32, 33, 64)),
    ((3, 8300), -1),
    ((300, 3), 0),
    ((4, 1), 1),
    ((), 0),
    ((0, 5), 1),
    ((5, 0), 1),
    ((2, 3, 0), 1),
)
# The longest rows that are held in registers and the shortest that are not, then long strips.
_LONG_LINES = (
    *(((2, width), 1) for width in (1000, 16384, 16392, 32768, 32776)),
    ((2, 300, 40), 1),
    ((2, 5000, 3), 1),
)


@_entry(*_LINES, triton=_LONG_LINES)
def softmax(trial: Trial, shape: Shape, dim: int) -> None:
    x = trial.tensor(*shape)
    trial.both_ways(lambda x: functional.softmax(x, dim), lambda x: oracle.softmax(x, dim), x)


@_entry(*_LINES, triton=_LONG_LINES)
def log_softmax(trial: Trial, shape: Shape, dim: int) -> None:
    x = trial.tensor(*shape)
    trial.both_ways(
        lambda x: functional.log_softmax(x, dim), lambda x: oracle.log_softmax(x, dim), x
    )


@_entry(*_LINES, triton=_LONG_LINES)
def _log_softmax_backward_data(trial: Trial, shape: Shape, dim: int) -> None:
    grad, output = trial.tensor(*shape), trial.tensor(*shape)  # positive outputs too
    exact = grad.double() - output.double().exp() * grad.double().sum(dim, keepdim=True)
    arguments = grad, output, dim, trial.dtype
    trial.compare("result", ops._log_softmax_backward_data(*arguments), exact)
    out = trial.layout(torch.full(shape, math.nan, dtype=trial.dtype, device=trial.device))
    out = out.clone() if 0 in out.stride() else out
    ops._log_softmax_backward_data(*arguments, out=out)
    trial.compare("out", out, exact)


# (scores, bias, dim, p)
_FUSED = (
    Large(((2, 3, 50, 77), (2, 1, 1, 77), -1, 0.25)),
    ((5, 19, 237), (19, 1), 1, 0.25),
    *((shape, shape, dim, 0.25) for shape, dim in _LINES),
    ((3, 4, 20), (3, 4, 20), 2, 0.0),
    ((4, 1, 9), (5, 9), -1, 0.5),
    ((9,), (3, 9), 1, 0.5),
)
_LONG_FUSED = (
    *((shape, shape[1:], dim, 0.25) for shape, dim in _LONG_LINES),
    ((2, 3, 2, 5, 24), (3, 1, 5, 24), -1, 0.25),
)


def _fused_formula(kept: Tensor, dim: int, p: float) -> Callable[..., tuple[Tensor, Tensor]]:
    def formula(scores: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = oracle.softmax(0.5 * scores + bias, dim)
        return probabilities * kept / (1 - p), probabilities

    return formula


@_entry(*_FUSED, triton=_LONG_FUSED)
def npu_dropout_with_add_softmax(
    trial: Trial, scores: Shape, bias: Shape, dim: int, p: float
) -> None:
    kept = torch.empty(torch.broadcast_shapes(scores, bias), device=trial.device)

    def run(scores: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        mask, probabilities, out = ops.npu_dropout_with_add_softmax(scores, bias, 0.5, p, dim)
        kept.copy_(mask[: kept.numel()].view(kept.shape))
        return out, probabilities

    trial.both_ways(run, _fused_formula(kept, dim, p), trial.tensor(*scores), trial.tensor(*bias))


@_entry(*_FUSED, triton=_LONG_FUSED)
def add_softmax_dropout(trial: Trial, scores: Shape, bias: Shape, dim: int, p: float) -> None:
    kept = torch.empty(torch.broadcast_shapes(scores, bias), device=trial.device)
    formula = _fused_formula(kept, dim, p)

    def run(scores: Tensor, bias: Tensor) -> Tensor:
        out = functional.add_softmax_dropout(scores, bias, scale=0.5, p=p, dim=dim)
        kept.copy_(out.detach() != 0)
        return out

    trial.both_ways(
        run, lambda *each: formula(*each)[0], trial.tensor(*scores), trial.tensor(*bias)
    )


@_entry(*_LINES, triton=_LONG_LINES)
def npu_dropout_with_add_softmax_backward(trial: Trial, shape: Shape, dim: int) -> None:
    scores, grad, kept = trial.tensor(*shape), trial.tensor(*shape), trial.tensor(*shape) > -0.7
    inputs = scores, scores.new_zeros(shape)
    (_, probabilities), exact = trial.exact_grads(_fused_formula(kept, dim, 0.25), inputs, [grad])
    mask = torch.cat([kept.flatten().to(torch.uint8), kept.new_ones(3, dtype=torch.uint8)])
    saved = trial.layout(probabilities.detach().to(trial.dtype))
    grads = ops.npu_dropout_with_add_softmax_backward(grad, mask, saved, 0.5, 0.25, dim)
    for name, found, expected in zip(("self", "x1"), grads, exact, strict=True):
        trial.compare(name, found, expected)


@_entry((70_001,), (3, 5, 7), *((width,) for width in _WIDTHS), (), (0, 4))
def dropout(trial: Trial, *shape: int) -> None:
    kept = torch.empty(shape, device=trial.device)

    def run(x: Tensor) -> Tensor:
        out = _dropout.dropout(x, 0.25)
        kept.copy_(out.detach() != 0)
        return out

    trial.both_ways(run, lambda x: x * kept / 0.75, trial.tensor(*shape))


# (shape, normalised axes, parameters: w for a weight, b for a bias, and f for float32 ones)
_NORMS = (
    ((3, 100, 77), 1, "wb"),
    ((7, 5, 6), 2, "wbf"),
    *(((5, width), 1, "wb") for width in _WIDTHS[2:]),
    *(((9, 21), 1, parameters) for parameters in ("", "w", "b")),
    ((1031, 7), 1, "wb"),
    ((3, 8300), 1, "wb"),
    ((4, 1, 8), 2, "wb"),
    ((24,), 1, "wb"),
    ((0, 5), 1, "wb"),
    ((5, 0), 1, "wb"),
)
_LONG_NORMS = (
    ((3, 1000), 1, "wb"),
    *(Large(((3, width), 1, "wb")) for width in (8192, 16384, 16392)),
    Large(((4500, 768), 1, "wbf")),  # several tiles for each program of a large GPU
)


def _norm_inputs(trial: Trial, shape: Shape, axes: int, which: str) -> dict[str, Tensor]:
    dtype = torch.promote_types(trial.dtype, torch.float32) if "f" in which else trial.dtype
    names = [name for name in ("weight", "bias") if name[0] in which]
    return {name: trial.tensor(*shape[-axes:], dtype=dtype) for name in names}


@_entry(*_NORMS, triton=_LONG_NORMS)
def layer_norm(trial: Trial, shape: Shape, axes: int, which: str) -> None:
    parameters = _norm_inputs(trial, shape, axes, which)

    def given(values: tuple[Tensor, ...]) -> tuple[Tensor | None, Tensor | None]:
        named = dict(zip(parameters, values, strict=True))
        return named.get("weight"), named.get("bias")

    trial.both_ways(
        lambda x, *values: functional.layer_norm(x, shape[-axes:], *given(values), 1e-3),
        lambda x, *values: oracle.layer_norm(x, axes, 1e-3, *given(values)),
        trial.layout(trial.tensor(*shape) + 4),
        *parameters.values(),
    )


def _norm_backward(
    op: Callable[..., Any], trial: Trial, shape: Shape, axes: int, which: str
) -> None:
    x, grad = trial.tensor(*shape), trial.tensor(*shape)
    parameters = _norm_inputs(trial, shape, axes, which)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    ones = x.new_ones(shape[-axes:])
    inputs = x, ones if weight is None else weight, ones if bias is None else bias
    _, exact = trial.exact_grads(
        lambda x, *each: oracle.layer_norm(x, axes, 1e-3, *each), inputs, [grad]
    )
    wide = torch.promote_types(trial.dtype, torch.float32)
    statistics = (trial.layout(each.to(wide)) for each in oracle.statistics(x.double(), axes, 1e-3))
    grads = op(grad, x, shape[-axes:], *statistics, weight, bias)
    for name, found, expected, owner in zip(("dx", "dw", "db"), grads, exact, inputs, strict=True):
        trial.compare(name, found, expected, owner.dtype)


@_entry(*_NORMS, triton=_LONG_NORMS)
def native_layer_norm_backward(trial: Trial, *case: Any) -> None:
    _norm_backward(lambda *args: ops.native_layer_norm_backward(*args, [True] * 3), trial, *case)


@_entry(*_NORMS, triton=_LONG_NORMS)
def npu_layernorm_grad(trial: Trial, *case: Any) -> None:
    _norm_backward(ops.npu_layernorm_grad, trial, *case)


# (leading shape, K, N)
_PRODUCTS = (
    ((3, 43), 300, 101),
    ((3,), 531, 270),
    *(((rows,), 37, 50) for rows in (1, 2, 4, 5, 7, 8, 9, 24, 25, 33)),
    *(((26,), 11, columns) for columns in (1, 7, 8, 12, 16, 17, 23, 24, 25, 47, 48, 49, 97)),
    *(((rows,), depth, 9) for rows, depth in product((1, 30), (1, 3, 4, 5, 16, 17, 256, 257))),
    ((530,), 20, 1100),
    ((9000,), 12, 10),
    ((2,), 300, 2200),
    ((0,), 4, 5),
    ((3,), 0, 5),
    ((3,), 4, 0),
)


@_entry(*_PRODUCTS)
def npu_linear(trial: Trial, leading: Shape, depth: int, columns: int) -> None:
    x, weight, bias = (
        trial.tensor(*leading, depth),
        trial.tensor(columns, depth),
        trial.tensor(columns),
    )
    trial.both_ways(ops.npu_linear, oracle.linear, x, weight, bias)
    trial.compare("no bias", ops.npu_linear(x, weight), oracle.linear(x.double(), weight.double()))


@_entry(*_PRODUCTS)
def npu_linear_backward(trial: Trial, leading: Shape, depth: int, columns: int) -> None:
    x, weight = trial.tensor(*leading, depth), trial.tensor(columns, depth)
    grad = trial.tensor(*leading, columns)
    _, exact = trial.exact_grads(oracle.linear, (x, weight), [grad])
    for name, found, expected in zip(
        ("dx", "dw"), ops.npu_linear_backward(grad, x, weight), exact, strict=True
    ):
        trial.compare(name, found, expected)


def _gru_params(
    trial: Trial, inputs: int, hidden: int, bias_dtype: torch.dtype | None
) -> list[Tensor]:
    matrices = [
        trial.tensor(3 * hidden, size, scale=max(size, 1) ** -0.5) for size in (inputs, hidden)
    ]
    return matrices + [trial.tensor(3 * hidden, dtype=bias_dtype) for _ in range(2) if bias_dtype]


def _running(steps: int, batch: int, lengths: Shape | None, device: str) -> Tensor:
    ends = torch.tensor([steps] * batch if lengths is None else lengths, device=device)
    return (torch.arange(steps, device=device)[:, None] < ends)[..., None]


# (T, B, I, H, lengths, whether the biases and hx are float32)
_NPU_GRUS = (
    (6, 5, 11, 19, None, False),
    (6, 5, 11, 19, (2, 6, 0, 4, 3), True),
    *((4, 3, 5, hidden, None, False) for hidden in (1, 4, 7, 8, 9, 16, 17, 33)),
    (1, 1, 20, 40, None, True),
    (3, 2, 4, 5, (0, 0), False),
    (3, 2, 4, 5, (1, 2), False),
    (4, 0, 3, 5, None, False),
)
_WIDE_NPU_GRUS = ((3, 3, 5, 130, (2, 3, 0), True),)


def _npu_gru_inputs(
    trial: Trial,
    steps: int,
    batch: int,
    inputs: int,
    hidden: int,
    lengths: Shape | None,
    wide: bool,
) -> tuple[list[Tensor], Tensor, Callable[..., Any]]:
    """Returns the six tensors, `seq_length`, and the formula."""
    dtype = torch.promote_types(trial.dtype, torch.float32) if wide else trial.dtype
    w_ih, w_hh, *biases = _gru_params(trial, inputs, hidden, dtype)
    x, hx = trial.tensor(steps, batch, inputs), trial.tensor(batch, hidden, dtype=dtype)

    def formula(x: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Tensor) -> list[Tensor]:
        running = _running(steps, batch, lengths, trial.device)
        return oracle.gru_steps(x, hx, [w_ih.T, w_hh.T, *biases], running)

    seq_length = torch.tensor(lengths or [steps], device=trial.device)
    return [x, hx, w_ih.T, w_hh.T, *biases], seq_length, formula


_FLAGS = True, 1, 0.0, False, False, False


@_entry(*_NPU_GRUS, triton=_WIDE_NPU_GRUS)
def npu_gru(trial: Trial, *case: Any) -> None:
    tensors, seq_length, formula = _npu_gru_inputs(trial, *case)

    def run(*tensors: Tensor) -> Any:
        return ops.npu_gru(*tensors, seq_length, *_FLAGS)

    trial.both_ways(run, formula, *tensors, differentiable=2, dtype=tensors[4].dtype)


@_entry(*_NPU_GRUS, triton=_WIDE_NPU_GRUS)
def npu_gru_backward(trial: Trial, *case: Any) -> None:
    tensors, seq_length, formula = _npu_gru_inputs(trial, *case)
    x, hx, *params = tensors
    grady = trial.tensor(*x.shape[:2], hx.shape[1], dtype=hx.dtype)
    outputs, exact = trial.exact_grads(formula, tensors, [grady])
    saved = (each.detach().to(hx.dtype) for each in outputs)
    grads = ops.npu_gru_backward(grady, None, x, *params, seq_length, hx, *saved)
    for grad, place in zip(grads, (2, 3, 0, 4, 5, 1), strict=True):
        trial.compare(f"gradient {place}", grad, exact[place], tensors[place].dtype)


@_entry(
    (7, 9, 10, 21, 2, "bias both first"),
    (6, 5, 7, 70, 1, "bias both packed"),
    *((5, batch, 6, 9, 1, "bias") for batch in (1, 2, 3, 4, 5, 7, 8, 9, 17)),
    *((4, 4, 3, hidden, 1, "bias") for hidden in (2, 3, 4, 5, 12, 15, 16, 23, 24, 25, 48, 49)),
    *((1, batch, 21, 37, 2, "bias") for batch in (1, 2, 5)),
    (3, 5, 4, 6, 3, "first"),
    (2, 2, 4, 6, 1, ""),
    (3, 3, 4, 6, 2, "bias packed"),
    Large((20, 2, 30, 400, 1, "bias packed")),  # threads share the hidden units
    Large((1, 1, 300, 420, 1, "bias")),
    Large((70, 1, 5, 12, 1, "bias both")),  # past a chunk of steps
    Large((5, 150, 8, 4, 1, "bias both packed")),  # several slices of the batch
    (4, 0, 3, 5, 2, "bias both"),
    (3, 4, 0, 5, 1, "bias"),
    triton=(
        Large((3, 9, 5, 128, 1, "bias both")),  # the most that one program holds
        Large((60, 20, 8, 256, 1, "bias both packed")),  # many meetings, to catch a race
        # On an H100, each way to tile a crew, and then more programs than can run at once.
        *(Large((3, batch, 8, 512, 1, "bias both")) for batch in (16, 64, 250, 300)),
        *(Large((3, batch, 8, 1024, 1, "bias")) for batch in (16, 64)),
        Large((3, 5, 8, 1100, 1, "bias both packed")),
    ),
)
def gru(
    trial: Trial, steps: int, batch: int, inputs: int, hidden: int, layers: int, flags: str
) -> None:
    both, first, biased = (flag in flags for flag in ("both", "first", "bias"))
    directions = 2 if both else 1
    params = [
        param
        for size in [inputs] * directions + [directions * hidden] * directions * (layers - 1)
        for param in _gru_params(trial, size, hidden, trial.dtype if biased else None)
    ]
    options, hx = (
        (biased, layers, 0.0, True, both),
        trial.tensor(layers * directions, batch, hidden),
    )
    lengths = (
        tuple(steps - row * steps // batch for row in range(batch)) if "packed" in flags else None
    )
    running = _running(steps, batch, lengths, trial.device)
    tokens = running[..., 0]

    def run(x: Tensor, hx: Tensor, *params: Tensor) -> Any:
        if lengths:
            return ops.gru(x, tokens.sum(1).cpu(), hx, params, *options)
        return ops.gru(x, hx, params, *options, first)

    def formula(x: Tensor, hx: Tensor, *params: Tensor) -> Any:
        if lengths:
            x = x.new_zeros(steps, batch, inputs).index_put((tokens,), x)
        y, final = oracle.gru(x.transpose(0, 1) if first else x, hx, params, layers, running)
        return y[tokens] if lengths else y.transpose(0, 1) if first else y, final

    leading = (sum(lengths),) if lengths else (batch, steps) if first else (steps, batch)
    x = trial.tensor(*leading, inputs)
    trial.both_ways(run, formula, x, hx, *params, differentiable=2)
    exact = formula(*(each.double() for each in (x, hx, *params)))
    for name, found, expected in zip(
        ("inference", "inference state"), run(x, hx, *params), exact, strict=True
    ):
        trial.compare(name, found, expected)
