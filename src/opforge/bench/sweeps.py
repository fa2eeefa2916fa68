"""Stock code under `accelerate()` over classes of shapes, none of which may fall behind PyTorch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..aten import accelerate
from .benchmarks import Benchmark, Case, Contender
from .building import label, random
from .recurrent import RecurrentShape, exact_step, training_step

# (rows, inputs, outputs)
_PRODUCTS = {
    "tall": (
        (8192, 4096, 1),
        (100_000, 384, 1),
        (50_000, 768, 4),
        (20_000, 64, 64),
        (9000, 300, 24),
    ),
    "wide": ((1, 576, 49152), (6, 768, 30522), (40, 384, 20_000), (256, 32, 8192)),
    "thin": ((2, 1024, 1024), (12, 1536, 576), (24, 768, 3072), (2048, 8, 2048), (3000, 3, 500)),
    "deep": ((1, 500_000, 16), (16, 65536, 16), (64, 32768, 96), (300, 12_000, 300)),
    "square": ((48, 48, 48), (100, 100, 100), (132, 384, 384), (500, 500, 500), (2048, 384, 1536)),
}
_LAYERS = (
    RecurrentShape(1, 1, 2048, 2048),
    RecurrentShape(1, 16, 2048, 2048),
    RecurrentShape(1, 256, 512, 512),
    RecurrentShape(2, 4, 1024, 1024),
    RecurrentShape(4, 64, 1024, 1024),
    RecurrentShape(8, 1, 64, 1536),
    RecurrentShape(3, 32, 4096, 64),
    RecurrentShape(16, 8, 256, 256, directions=2),
)


def _beside_stock(run: Callable[[], Any], exact: Callable[[], Any], **options: Any) -> Benchmark:
    return Benchmark(
        Contender("opforge", run, accelerate),
        [Contender("stock", run)],
        exact,
        may_decline=True,
        **options,
    )


def _product(is_training: bool, rows: int, inputs: int, outputs: int) -> Benchmark:
    tensors = random((rows, inputs), (outputs, inputs), (rows, outputs), (outputs,))

    def run(x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor, bias: torch.Tensor) -> Any:
        return (grad @ weight, grad.t() @ x) if is_training else F.linear(x, weight, bias)

    flops = 2 * rows * inputs * outputs * (1 + is_training)
    return _beside_stock(
        partial(run, *tensors), lambda: run(*(x.double() for x in tensors)), flops=flops
    )


def _layer(is_training: bool, kind: type[nn.Module], layer: RecurrentShape) -> Benchmark:
    model, x, grad = layer.for_training(kind)
    if is_training:
        return _beside_stock(training_step(model, x, grad), partial(exact_step, model, x, grad))
    run = torch.no_grad()(lambda: model(x)[0])
    return _beside_stock(run, run)


def cases() -> Iterator[Case]:
    for is_training in False, True:
        group = "sweep-product" + "-backward" * is_training
        for kind, shapes in _PRODUCTS.items():
            for shape in shapes:
                yield Case(group, f"{kind} {label(shape)}", partial(_product, is_training, *shape))
    for is_training in False, True:
        group = "sweep-recurrent" + "-training" * is_training
        for cell, layer in itertools.product((nn.GRU, nn.LSTM), _LAYERS):
            yield Case(group, f"{cell.__name__} {layer}", partial(_layer, is_training, cell, layer))
