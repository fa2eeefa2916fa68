"""Unmodified code, stock and under `accelerate()`: training steps."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional
from .. import nn as our_nn
from ..aten import accelerate
from ..testing.rounding import precision
from ..testing.tolerance import LIMITS, TF32_ERROR
from .benchmarks import Benchmark, Case, Contender
from .building import can_compile

DEEP_ERROR = 10  # the error of many layers, over that of one operator
ROUNDED_ERROR = 2 * DEEP_ERROR * TF32_ERROR / LIMITS[torch.float32]  # the same at "high" precision


@contextmanager
def at_high_precision() -> Iterator[None]:
    with accelerate(), precision("high"):
        yield


def training_steps(model: nn.Module, loss: Callable[[], Tensor]) -> dict[str, Any]:
    """Returns a contender's `run` and `answer` for a training step.

    A learning rate of 0 takes as long as any other, and keeps the weights as they are.
    """
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def run() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    def gradients_without_dropout() -> Tensor:
        model.eval()
        grads = torch.autograd.grad(loss(), list(model.parameters()), materialize_grads=True)
        model.train()
        return torch.cat([grad.flatten()[:10_000] for grad in grads])

    model.train()
    return {"run": run, "answer": gradients_without_dropout}


def training_benchmark(model: nn.Module, loss: Callable[[], Tensor]) -> Benchmark:
    steps = training_steps(model, loss)
    return Benchmark(
        Contender("opforge", context=accelerate, **steps),
        [Contender("stock", **steps)],
        steps["answer"],
        weighs_memory=True,
        splits_gain=True,
        tolerance=DEEP_ERROR,
    )


def _classifier(make: Callable[[], nn.Module], *shape: int) -> Benchmark:
    model = make()
    x = torch.randn(shape)
    labels = torch.randint(10, shape[:1])
    return training_benchmark(model, lambda: F.cross_entropy(model(x).flatten(1), labels))


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.GELU(), nn.Dropout(0.2), nn.Linear(512, 10))


def _convolutions() -> nn.Module:
    features = nn.Conv2d(1, 32, 3, 2), nn.GELU(), nn.Conv2d(32, 64, 3, 2), nn.GELU(), nn.Flatten()
    return nn.Sequential(*features, nn.Dropout(0.25), nn.Linear(64 * 6 * 6, 10))


def _encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2)


class _Tagger(nn.Module):
    """A GRU, attention and a linear layer, made of `torch.nn`'s parts or of ours."""

    def __init__(self, parts: Any, width: int) -> None:
        super().__init__()
        self.gru = parts.GRU(width, width, batch_first=True)
        self.linear = parts.Linear(width, 32)
        self.is_fused = parts is our_nn

    def forward(self, x: Tensor) -> Tensor:
        x = self.gru(x)[0]
        if self.is_fused:
            weights = functional.add_softmax_dropout(x @ x.mT, p=0.1, training=self.training)
        else:
            weights = F.dropout((x @ x.mT).softmax(-1), 0.1, self.training)
        return self.linear(weights @ x).square().mean()


def _under_compile(batch: int, length: int, width: int) -> Benchmark:
    """Builds a step under Inductor, whose graph stock's GRU breaks and ours does not."""
    torch.compiler.reset()
    stock, ours = _Tagger(nn, width), _Tagger(our_nn, width)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(batch, length, width)
    exact = copy.deepcopy(stock).double()
    whole = torch.compile(ours, fullgraph=True)
    pieces = torch.compile(stock)
    return Benchmark(
        Contender("opforge", **training_steps(ours, partial(whole, x))),
        [
            Contender("stock compiled", **training_steps(stock, partial(pieces, x))),
            Contender("stock eager", **training_steps(stock, partial(stock, x))),
        ],
        training_steps(exact, partial(exact, x.double()))["answer"],
        tolerance=DEEP_ERROR,
    )


def cases() -> Iterator[Case]:
    yield Case("small-model", "perceptron 128x784", partial(_classifier, _perceptron, 128, 784))
    yield Case("small-model", "CNN 64x28x28", partial(_classifier, _convolutions, 64, 1, 28, 28))
    yield Case("small-model", "encoder 16x32x64", partial(_classifier, _encoder, 16, 32, 64))
    for shape in ((16, 128, 128), (4, 512, 64)) if can_compile() else ():
        yield Case("compiled-model", "B{} T{} H{}".format(*shape), partial(_under_compile, *shape))
