"""Convolution, batch norm and pooling, which only stock's calls and compiled graphs reach."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends import Backend
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...dispatch.operators import OPERATORS
from ...nn._quantised import Quantised
from ...ops.conv._convolution import images_layout
from ...spec.convolution import windows_of
from ...spec.quantised import INT8_WEIGHTS
from ..tolerance import INT8_INPUT_ERROR
from ..trials import Trial
from .quantised import exact_values
from .table import Shape, entry


def _ours(name: str, *args: Any) -> Any:
    with nullcontext() if routing.is_forced() else routing.past_the_cost_model():
        return OPERATORS[f"aten::{name}"].planned.call_or_decline(args)


def _options(taps: Shape, stride: int = 1, padding: int = 0, dilation: int = 1) -> list[list[int]]:
    return [[value] * len(taps) for value in (stride, padding, dilation)]


# (input, weight, stride, padding, dilation, groups, whether it is transposed)
@entry(
    ((2, 20, 9, 14), (35, 20, 3, 3), 1, 1, 1, 1, False),
    ((2, 19, 11, 9), (19, 1, 3, 5), 2, 2, 1, 19, False),
    ((9, 17, 13, 12), (16, 17, 3, 3), 1, 2, 1, 1, False),
    ((1, 150, 7, 6), (150, 50, 3, 3), 1, 0, 1, 1, True),
    ((2, 3, 23, 21), (9, 3, 7, 7), 2, 3, 1, 1, False),
    ((3, 34, 10, 11), (50, 17, 2, 3), 1, 1, 2, 2, False),
    ((2, 40, 10, 11), (24, 40, 1, 1), 1, 0, 1, 1, False),
    ((2, 9, 5, 7), (12, 9, 1, 1), 2, 0, 1, 1, False),
    ((2, 10, 4, 5), (10, 9, 4, 4), 2, 1, 1, 2, True),
    ((2, 5, 301), (17, 5, 10), 3, 4, 2, 1, False),
    ((1, 33, 70), (33, 1, 7), 3, 2, 1, 33, True),
    triton=None,
)
def convolution(trial: Trial, shape: Shape, weight_shape: Shape, *settings: Any) -> None:
    *steps, groups, is_transposed = settings
    outputs = weight_shape[1] * groups if is_transposed else weight_shape[0]
    tensors = trial.tensor(*shape), trial.tensor(*weight_shape), trial.tensor(outputs)
    options: Any = *_options(weight_shape[2:], *steps), is_transposed, [0] * len(shape[2:]), groups
    grad = trial.tensor(*(result := _ours("convolution", *tensors, *options)).shape)
    grads = _ours("convolution_backward", grad, *tensors[:2], None, *options, [True] * 3)
    (exact,), exact_grads = trial.exact_grads(
        lambda *operands: torch.convolution(*operands, *options), tensors, [grad]
    )
    for index, pair in enumerate(zip((result, *grads), (exact, *exact_grads), strict=True)):
        trial.compare(f"result {index}", *pair)


# (input, weight, stride, padding, dilation)
@entry(
    ((2, 70, 7, 9), (32, 70, 3, 2), 2, 1, 1),
    ((1, 64, 17, 18), (16, 64, 3, 3), 1, 1, 1),
    ((2, 130, 5, 6), (21, 130, 1, 1), 1, 0, 1),
    ((2, 64, 5, 6), (70, 64, 1, 1), 2, 0, 1),
    ((1, 200, 150), (80, 200, 5), 1, 7, 3),
    triton=None,
)
def quantised_convolution(trial: Trial, shape: Shape, weight_shape: Shape, *steps: int) -> None:
    values = trial.tensor(torch.Size(weight_shape).numel()).reshape(weight_shape)
    weight = Quantised.of(values, INT8_WEIGHTS, False)
    trial.allowance = INT8_INPUT_ERROR
    exact = (
        exact_values(weight).view(*weight_shape[2:], *weight_shape[:2]).movedim((-2, -1), (0, 1))
    )
    options: Any = *_options(weight_shape[2:], *steps), False, [0] * len(shape[2:]), 1
    trial.inference(
        lambda x, bias: torch.convolution(x, weight, bias, *options),
        lambda x, bias: torch.convolution(x, exact, bias, *options),
        trial.tensor(*shape),
        trial.tensor(weight_shape[0]),
    )


def _normalised(x: Tensor, gain: Tensor, shift: Tensor, *statistics: Tensor) -> Tensor:
    last = x.movedim(1, -1)
    variance, mean = statistics or torch.var_mean(last.flatten(0, -2), 0, correction=0)
    return ((last - mean) / (variance + 1e-3).sqrt() * gain + shift).movedim(-1, 1)


# (whether it is channels-last, *shape)
@entry(
    (False, 3, 5, 7, 9), (True, 5, 35, 20, 21), (False, 300, 19), (False, 2, 3, 9001), triton=None
)
def batch_norm(trial: Trial, is_last: bool, *shape: int) -> None:
    format = torch.channels_last if is_last else torch.contiguous_format
    x = (trial.tensor(torch.Size(shape).numel()) + 3).view(shape).contiguous(memory_format=format)
    wide = torch.promote_types(trial.dtype, torch.float32)
    grad = trial.tensor(*shape)
    gain, shift, mean, variance = (
        trial.tensor(shape[1], dtype=wide).abs().contiguous() for _ in range(4)
    )
    run = partial(_ours, "native_batch_norm", x, gain, shift, mean, variance)
    exact = [tensor.double().clone() for tensor in (x, gain, shift, variance, mean)]
    trial.compare("inference", run(False, 0.1, 1e-3)[0], _normalised(*exact))
    result, *saved = run(True, 0.1, 1e-3)
    grads = _ours(
        "native_batch_norm_backward", grad, x, gain, None, None, *saved, True, 1e-3, [True] * 3
    )
    (expected,), exact_grads = trial.exact_grads(_normalised, (x, gain, shift), [grad])
    trial.compare("result", result, expected)
    for index, pair in enumerate(zip(grads, exact_grads, strict=True)):
        trial.compare(f"gradient {index}", *pair, wide if index else None)
    batch = torch.var_mean(exact[0].movedim(1, -1).flatten(0, -2), 0)
    for name, found, old, new in zip("vm", (variance, mean), exact[3:], batch, strict=True):
        trial.compare(f"running {name}", found, old.lerp(new, 0.1), wide)


@declare("internal::pooling", cpu_only=True)
def _pooled(backend: Backend, x: Tensor, shape: Shape, *fields: int) -> tuple[Tensor, Tensor]:
    windows = windows_of(*([field] * 2 for field in fields))
    peaks = backend.max_pool(x, windows, images_layout(shape, x.dtype, True))
    return peaks, backend.channel_means(x)


# (input, taps, stride, padding, dilation)
@entry(
    ((2, 35, 11, 14), 3, 2, 1, 1),
    ((1, 3, 20, 70), 2, 1, 0, 2),
    ((3, 70, 2, 2), 2, 2, 0, 1),
    triton=None,
)
def pooling(trial: Trial, shape: Shape, *fields: Any) -> None:
    x = trial.tensor(*shape)
    expected = F.max_pool2d(x.double(), *fields), x.double().mean((2, 3))
    peaks, means = _pooled(x, tuple(expected[0].shape), *fields)
    trial.compare("max", peaks, expected[0])
    trial.compare("mean", means, expected[1])
