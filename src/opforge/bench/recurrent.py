"""What the benchmarks of GRUs and LSTMs are made from."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from ..aten import accelerate
from .benchmarks import Benchmark, Contender


class Layer(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    directions: int = 1

    def __str__(self) -> str:
        extras = f" x{self.layers}" * (self.layers > 1) + " bi" * (self.directions > 1)
        return f"T{self.steps} B{self.batch} I{self.inputs} H{self.hidden}{extras}"

    def make(self, kind: Any = torch.nn.GRU) -> Any:
        return kind(self.inputs, self.hidden, self.layers, bidirectional=self.directions > 1)

    def tensors(self) -> tuple[Tensor, Tensor]:
        states = self.layers * self.directions
        return torch.randn(self.steps, self.batch, self.inputs), torch.randn(
            states, self.batch, self.hidden
        )

    def flops(self, gates: int = 3) -> float:
        depth = self.inputs + self.hidden + (self.layers - 1) * (1 + self.directions) * self.hidden
        return 2 * gates * self.steps * self.batch * self.directions * self.hidden * depth


@contextmanager
def accelerated_inference() -> Iterator[None]:
    with accelerate(), torch.inference_mode():
        yield


def training_step(model: Any, x: Any, grad: Tensor) -> Callable[[], Any]:
    """Forward, and the gradients of the input and of every parameter."""
    is_padded = isinstance(x, Tensor)
    leaves = [(x if is_padded else x.data).requires_grad_(), *model.parameters()]
    return lambda: torch.autograd.grad(model(x)[0] if is_padded else model(x)[0].data, leaves, grad)


def exact_step(model: Any, x: Any, grad: Tensor) -> Any:
    wide = (
        x.detach().double() if isinstance(x, Tensor) else x._replace(data=x.data.detach().double())
    )
    return training_step(copy.deepcopy(model).double(), wide, grad.double())()


def output_grad(layer: Layer) -> Tensor:
    return torch.randn(layer.steps, layer.batch, layer.directions * layer.hidden)


def ragged(kind: type, dtype: torch.dtype, layer: Layer) -> Benchmark:
    """A training step on lengths from half of T to T, unsorted."""
    model, x, grad = (
        each.to(dtype) for each in (layer.make(kind), layer.tensors()[0], output_grad(layer))
    )
    lengths = torch.linspace(layer.steps // 2, layer.steps, layer.batch).long()[
        torch.randperm(layer.batch)
    ]
    packed, packed_grad = (
        pack_padded_sequence(each, lengths, enforce_sorted=False) for each in (x, grad)
    )
    step = training_step(model, packed, packed_grad.data)
    padded = Contender("padded", training_step(model, x, grad), accelerate, answers_alike=False)
    exact = partial(exact_step, model, packed, packed_grad.data)
    stock = Contender(f"nn.{kind.__name__}", step)
    return Benchmark(Contender("opforge", step, accelerate), [padded, stock], exact, dtype)
