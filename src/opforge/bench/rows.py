"""The row kernels beside eager PyTorch and Inductor, at the sizes of BERT-base and other models."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional, ops
from ..aten import accelerate
from . import fused_rows
from .benchmarks import Benchmark, Case, Contender
from .building import Shape, beside_eager, compiled, label, random

aten = torch.ops.aten


def _benchmark(
    ours: Callable[..., Any], stock: Callable[..., Any], *inputs: Tensor, traffic: int
) -> Benchmark:
    """Builds a case in which `traffic` bytes have to move for each element of the first input."""
    peers = compiled(stock, *inputs)
    moved = traffic * inputs[0].numel()
    return beside_eager(ours, stock, *inputs, peers=peers, moved_bytes=moved, splits_gain=True)


def _fused_forward(shape: Shape) -> Benchmark:
    """Builds add + softmax + dropout, in which each side returns what its backward pass needs.

    The masks differ, so the probabilities are compared.
    """

    def stock(scores: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        probabilities = torch.add(bias, scores, alpha=0.125).softmax(-1)
        if torch.compiler.is_compiling():  # there an unused mask would never be written
            output, mask = torch.native_dropout(probabilities, 0.1, True)
            return mask, probabilities, output
        return scores, probabilities, F.dropout(probabilities, 0.1)

    def ours(scores: Tensor, bias: Tensor) -> Any:
        return ops.npu_dropout_with_add_softmax(scores, bias, 0.125, 0.1, -1)

    def by_probabilities(contender: Contender) -> Contender:
        return replace(contender, answer=lambda: contender.run()[1])

    benchmark = _benchmark(ours, stock, *random(shape, (shape[0], 1, 1, shape[-1])), traffic=13)
    return replace(
        benchmark,
        ours=by_probabilities(benchmark.ours),
        peers=[by_probabilities(peer) for peer in benchmark.peers],
        expected=lambda: benchmark.expected()[1],
    )


def _fused_backward(shape: Shape) -> Benchmark:
    grad, scores = random(shape, shape)
    mask, probabilities, _ = ops.npu_dropout_with_add_softmax(scores, scores, 0.125, 0.1, -1)
    kept = mask[: grad.numel()].view(shape).bool()

    def stock(grad: Tensor, probabilities: Tensor, saved: Tensor) -> Any:
        # Eager dropout saves its noise in floats, and Inductor's saves a mask of booleans.
        grad = grad * saved if saved.is_floating_point() else grad * saved * (1 / 0.9)
        grad_bias = aten._softmax_backward_data(grad, probabilities, -1, grad.dtype)
        return 0.125 * grad_bias, grad_bias

    def ours(grad: Tensor, probabilities: Tensor, _: Tensor) -> Any:
        return ops.npu_dropout_with_add_softmax_backward(grad, mask, probabilities, 0.125, 0.1, -1)

    return beside_eager(
        *(ours, stock, grad, probabilities, kept / 0.9),
        peers=compiled(stock, grad, probabilities, kept),
        moved_bytes=17 * grad.numel(),
        splits_gain=True,
    )


def _dropout(shape: Shape) -> Benchmark:
    """Builds dropout. Our mask is not stock's, so only the scaling of survivors is checked."""
    (x,) = random(shape)

    def seeded() -> Tensor:
        torch.manual_seed(0)
        return F.dropout(x, 0.1)

    with accelerate():
        kept = seeded() != 0
    run = partial(F.dropout, x, 0.1)
    return Benchmark(
        Contender("opforge", run, accelerate, answer=seeded),
        [
            Contender("eager", run, answers_alike=False),
            *compiled(lambda x: torch.native_dropout(x, 0.1, True), x, answers_alike=False),
        ],
        lambda: x.double() * kept / 0.9,
        moved_bytes=9 * x.numel(),
        splits_gain=True,
    )


def _softmax(name: str, shape: Shape, dim: int = 1) -> Benchmark:
    ours, stock = getattr(functional, name), getattr(F, name)
    return _benchmark(lambda x: ours(x, dim), lambda x: stock(x, dim), *random(shape), traffic=8)


def _softmax_backward(
    op: Callable[..., Tensor], name: str, shape: Shape, dim: int = 1
) -> Benchmark:
    grad, logits = random(shape, shape)

    def using(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda grad, output: op(grad, output, dim, grad.dtype)

    stock = using(getattr(torch, f"_{name}_backward_data"))
    return _benchmark(using(op), stock, grad, getattr(F, name)(logits, dim), traffic=12)


def _layer_norm(shape: Shape) -> Benchmark:
    def using(layer_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, weight, bias: layer_norm(x, shape[-1:], weight, bias)

    pair = using(functional.layer_norm), using(F.layer_norm)
    return _benchmark(*pair, *random(shape, shape[-1:], shape[-1:]), traffic=8)


def _layer_norm_backward(shape: Shape) -> Benchmark:
    grad, x, weight = random(shape, shape, shape[-1:])
    _, mean, rstd = torch.native_layer_norm(x, shape[-1:], weight, weight, 1e-5)

    def using(op: Callable[..., Any]) -> Callable[..., Any]:
        return lambda grad, x, mean, rstd, w: op(grad, x, shape[-1:], mean, rstd, w, w, [True] * 3)

    pair = using(ops.native_layer_norm_backward), using(aten.native_layer_norm_backward.default)
    return _benchmark(*pair, grad, x, mean, rstd, weight, traffic=12)


_ATTENTION = (16, 8, 77, 77), (8, 12, 128, 128), (2, 12, 512, 512), (8, 12, 512, 512)
_NORMS = (20658, 33), (1024, 768), (4096, 1024), (512, 16384), (32768, 1024)
_LOGITS = (65536, 10), (4096, 1000), (8, 21, 128, 128), (128, 50257), (1024, 30522)


def cases() -> Iterator[Case]:
    softmax_backward = torch.ops.opforge._softmax_backward_data
    groups: list[tuple[str, Callable[[Shape], Benchmark], Any]] = [
        ("add-softmax-dropout", _fused_forward, _ATTENTION),
        ("add-softmax-dropout-backward", _fused_backward, _ATTENTION),
        ("dropout", _dropout, _NORMS[1:3]),
        ("softmax", partial(_softmax, "softmax", dim=-1), _ATTENTION[:3]),
        (
            "softmax-backward",
            partial(_softmax_backward, softmax_backward, "softmax", dim=-1),
            _ATTENTION[:3],
        ),
        ("layer-norm", _layer_norm, _NORMS),
        ("layer-norm-backward", _layer_norm_backward, _NORMS),
        ("log-softmax", partial(_softmax, "log_softmax"), _LOGITS),
        (
            "log-softmax-backward",
            partial(_softmax_backward, ops._log_softmax_backward_data, "log_softmax"),
            _LOGITS,
        ),
    ]
    for group, build, shapes in groups:
        for shape in shapes:
            yield Case(group, label(shape), partial(build, shape))
    yield from fused_rows.cases()
