"""GRUs as they are used: deployed, trained, streamed, and on packed batches."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..aten import accelerate
from ..nn._freezing import freeze
from . import runtimes
from .benchmarks import Benchmark, Case, Contender
from .recurrent import RecurrentShape, accelerated_inference, exact_step, ragged, training_step

# RNNoise, RMVPE and WaveRNN are shortened in time, which leaves the work of a step as it is.
MODELS = {
    "gtcrn-attention": RecurrentShape(626, 1, 8, 16),
    "gtcrn-intra": RecurrentShape(33, 626, 8, 4, directions=2),
    "gtcrn-inter": RecurrentShape(626, 33, 8, 8),
    "deepfilternet": RecurrentShape(1000, 1, 256, 256, layers=2),
    "deepfilternet-frame": RecurrentShape(1, 1, 256, 256),
    "rnnoise": RecurrentShape(40, 128, 384, 384),
    "rnnoise-frame": RecurrentShape(1, 1, 384, 384),
    "rmvpe": RecurrentShape(256, 1, 384, 256, directions=2),
    "mappo-rollout": RecurrentShape(1, 384, 64, 64),
    "mappo-update": RecurrentShape(10, 960, 64, 64),
    "wavernn": RecurrentShape(100, 32, 512, 512),
}
_OTHERS = (
    RecurrentShape(100, 1, 64, 64),
    RecurrentShape(200, 8, 20, 30),
    RecurrentShape(20, 1000, 12, 22),
    RecurrentShape(100, 4, 100, 100),
    RecurrentShape(128, 16, 128, 128),
    RecurrentShape(64, 3, 200, 300, directions=2),
    RecurrentShape(50, 1, 1024, 1024),
    RecurrentShape(16, 64, 1024, 1024),
)
_STREAMS = (
    RecurrentShape(1, 1, 8, 16),
    RecurrentShape(1, 33, 8, 8),
    RecurrentShape(1, 1, 64, 64),
    RecurrentShape(1, 384, 64, 64),
    RecurrentShape(1, 1, 256, 256),
    RecurrentShape(1, 1, 384, 384),
    RecurrentShape(1, 8, 512, 512),
)
_RAGGED = (
    RecurrentShape(100, 16, 32, 32),
    RecurrentShape(400, 16, 32, 32),
    RecurrentShape(60, 64, 128, 128, 2, 2),
)
_LONG = RecurrentShape(2000, 1, 64, 64), RecurrentShape(1000, 16, 128, 128)
_SINGLE = RecurrentShape(128, 16, 128, 128), RecurrentShape(50, 32, 256, 256)
_LARGE = RecurrentShape(40, 128, 384, 384), RecurrentShape(16, 64, 1024, 1024)


def _inference(layer: RecurrentShape) -> Benchmark:
    stock = layer.make().eval()
    x, hx = layer.tensors()
    frozen = freeze(copy.deepcopy(stock))
    exact = copy.deepcopy(stock).double()

    def last(model: Callable[..., Any], x: Tensor = x, hx: Tensor = hx) -> Callable[[], Tensor]:
        if layer.layers == 1:
            return lambda: model(x, hx)[1]
        return lambda: model(x, hx)[1][-layer.directions :]

    peers = runtimes.contenders(stock, x, [hx])
    return Benchmark(
        Contender("opforge", last(frozen), torch.inference_mode),
        [Contender("nn.GRU", last(stock), torch.inference_mode), *peers],
        last(exact, x.double(), hx.double()),
        flops=layer.flops(),
    )


def _training(layer: RecurrentShape) -> Benchmark:
    model, x, grad = layer.for_training(torch.nn.GRU)
    step = training_step(model, x, grad)
    lstm = training_step(layer.make(torch.nn.LSTM), x, grad)
    return Benchmark(
        Contender("opforge", step, accelerate),
        [
            Contender("nn.GRU", step),
            Contender("3/4 nn.LSTM", lstm, answers_alike=False, share=0.75),
        ],
        partial(exact_step, model, x, grad),
        flops=3 * layer.flops(),
    )


def _streaming(is_cell: bool, layer: RecurrentShape) -> Benchmark:
    model = torch.nn.GRUCell(layer.inputs, layer.hidden) if is_cell else layer.make()
    x, hx = (tensor[0] if is_cell else tensor for tensor in layer.tensors())
    run = partial(model, x, hx)
    stock = Contender(f"nn.{type(model).__name__}", run, torch.inference_mode)
    exact = partial(copy.deepcopy(model).double(), x.double(), hx.double())
    return Benchmark(Contender("opforge", run, accelerated_inference), [stock], exact)


def _long(layer: RecurrentShape) -> Benchmark:
    """Builds a step beside ten of a tenth the length. Below 1x, time grows faster than T."""
    benchmark = _training(layer)
    short = _training(layer._replace(steps=layer.steps // 10))
    tenths = Contender("10 of T/10", short.ours.run, accelerate, answers_alike=False, share=10)
    return replace(benchmark, peers=[tenths])


def _bfloat16(layer: RecurrentShape) -> Benchmark:
    model = layer.make().bfloat16()
    x = layer.tensors()[0].bfloat16()
    wide = freeze(copy.deepcopy(model).float())
    exact = copy.deepcopy(model).double()
    frozen = freeze(model)
    return Benchmark(
        Contender("opforge", partial(frozen, x), torch.inference_mode),
        [Contender("float32", partial(wide, x.float()), torch.inference_mode)],
        partial(exact, x.double()),
        torch.bfloat16,
        layer.flops(),
    )


def _npu_gru(backward: bool, layer: RecurrentShape) -> Benchmark:
    """Builds a pass beside `nn.GRU`, which keeps its gates too when it records for autograd."""
    stock = layer.make()
    x, hx = layer.tensors()
    grad = layer.output_grad()
    flops = layer.flops()
    w_ih, w_hh, *biases = (weight.detach() for weight in stock.parameters())
    params = [w_ih.t().contiguous(), w_hh.t().contiguous(), *biases]
    lengths = torch.tensor([len(x)])
    forward = partial(ops.npu_gru, x, hx, *params, lengths, True, 1, 0.0, True, False, False)
    if not backward:
        eager = Contender("eager", lambda: stock(x, hx)[0])
        return Benchmark(
            Contender("opforge", lambda: forward()[0]), [eager], eager.run, flops=flops
        )
    saved = forward()
    leaf = x.clone().requires_grad_()
    y = stock(leaf, hx)[0]
    leaves = [leaf, *stock.parameters()]
    eager = Contender("eager", lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True)[0])
    ours = Contender(
        "opforge", lambda: ops.npu_gru_backward(grad, None, x, *params, lengths, hx, *saved)[2]
    )
    return Benchmark(ours, [eager], eager.run, flops=2 * flops)


def cases() -> Iterator[Case]:
    labelled = {f"{layer} ({name})": layer for name, layer in MODELS.items()}
    labelled |= {str(layer): layer for layer in _OTHERS}
    for group, build in ("gru-inference", _inference), ("gru-training", _training):
        for label, layer in labelled.items():
            yield Case(group, label, partial(build, layer))
    others: list[tuple[str, Callable[[RecurrentShape], Benchmark], tuple[RecurrentShape, ...]]] = [
        ("gru-streaming", partial(_streaming, False), _STREAMS),
        ("gru-cell", partial(_streaming, True), _STREAMS),
        ("gru-packed", partial(ragged, torch.nn.GRU, torch.float32), _RAGGED),
        ("gru-length", _long, _LONG),
        ("gru-bfloat16", _bfloat16, _LARGE),
        ("npu-gru", partial(_npu_gru, False), _SINGLE),
        ("npu-gru-backward", partial(_npu_gru, True), _SINGLE),
    ]
    for group, make, layers in others:
        for layer in layers:
            yield Case(group, str(layer), partial(make, layer))
