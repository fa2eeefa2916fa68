"""The parts that the benchmarks of GRUs and LSTMs are made from."""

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


class RecurrentShape(NamedTuple):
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
        """Returns a random input and a random initial state."""
        x = torch.randn(self.steps, self.batch, self.inputs)
        return x, torch.randn(self.layers * self.directions, self.batch, self.hidden)

    def output_grad(self) -> Tensor:
        return torch.randn(self.steps, self.batch, self.directions * self.hidden)

    def for_training(self, kind: Any) -> tuple[Any, Tensor, Tensor]:
        """Returns a module, an input, and a gradient for the output."""
        return self.make(kind), self.tensors()[0], self.output_grad()

    def flops(self, gates: int = 3) -> float:
        depth = self.inputs + self.hidden + (self.layers - 1) * (1 + self.directions) * self.hidden
        return 2 * gates * self.steps * self.batch * self.directions * self.hidden * depth


@contextmanager
def accelerated_inference() -> Iterator[None]:
    with accelerate(), torch.inference_mode():
        yield


def training_step(model: Any, x: Any, grad: Tensor) -> Callable[[], Any]:
    """Returns a function that runs a model and finds the gradients of its input and weights."""
    is_padded = isinstance(x, Tensor)
    leaves = [(x if is_padded else x.data).requires_grad_(), *model.parameters()]
    return lambda: torch.autograd.grad(model(x)[0] if is_padded else model(x)[0].data, leaves, grad)


def exact_step(model: Any, x: Any, grad: Tensor) -> Any:
    """Returns the gradients of a training step in float64."""
    is_padded = isinstance(x, Tensor)
    wide = x.detach().double() if is_padded else x._replace(data=x.data.detach().double())
    return training_step(copy.deepcopy(model).double(), wide, grad.double())()


def ragged(kind: type, dtype: torch.dtype, layer: RecurrentShape) -> Benchmark:
    """Builds a training step on lengths from half of T to T, unsorted."""
    model, x, grad = (part.to(dtype) for part in layer.for_training(kind))
    lengths = torch.linspace(layer.steps // 2, layer.steps, layer.batch).long()
    lengths = lengths[torch.randperm(layer.batch)]
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    packed_grad = pack_padded_sequence(grad, lengths, enforce_sorted=False)
    step = training_step(model, packed, packed_grad.data)
    padded = Contender("padded", training_step(model, x, grad), accelerate, answers_alike=False)
    exact = partial(exact_step, model, packed, packed_grad.data)
    stock = Contender(f"nn.{kind.__name__}", step)
    return Benchmark(Contender("opforge", step, accelerate), [padded, stock], exact, dtype)
