"""GRUs as they are used: deployed, trained, streamed, and on packed batches."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from ... import ops
from ...nn._frozen import freeze
from ...overrides import accelerate
from . import runtimes
from .races import Case, Contender, Race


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

    def flops(self) -> float:
        depth = self.inputs + self.hidden + (self.layers - 1) * (1 + self.directions) * self.hidden
        return 6 * self.steps * self.batch * self.directions * self.hidden * depth


# RNNoise, RMVPE and WaveRNN are shortened in time, which leaves the work of a step as it is.
MODELS = {
    "gtcrn-attention": Layer(626, 1, 8, 16),
    "gtcrn-intra": Layer(33, 626, 8, 4, directions=2),
    "gtcrn-inter": Layer(626, 33, 8, 8),
    "deepfilternet": Layer(1000, 1, 256, 256, layers=2),
    "deepfilternet-frame": Layer(1, 1, 256, 256),
    "rnnoise": Layer(40, 128, 384, 384),
    "rnnoise-frame": Layer(1, 1, 384, 384),
    "rmvpe": Layer(256, 1, 384, 256, directions=2),
    "mappo-rollout": Layer(1, 384, 64, 64),
    "mappo-update": Layer(10, 960, 64, 64),
    "wavernn": Layer(100, 32, 512, 512),
}
_OTHERS = (
    Layer(100, 1, 64, 64),
    Layer(200, 8, 20, 30),
    Layer(20, 1000, 12, 22),
    Layer(100, 4, 100, 100),
    Layer(128, 16, 128, 128),
    Layer(64, 3, 200, 300, directions=2),
    Layer(50, 1, 1024, 1024),
    Layer(16, 64, 1024, 1024),
)
_STREAMS = (
    Layer(1, 1, 8, 16),
    Layer(1, 33, 8, 8),
    Layer(1, 1, 64, 64),
    Layer(1, 384, 64, 64),
    Layer(1, 1, 256, 256),
    Layer(1, 1, 384, 384),
    Layer(1, 8, 512, 512),
)
_RAGGED = Layer(100, 16, 32, 32), Layer(400, 16, 32, 32), Layer(60, 64, 128, 128, 2, 2)
_LONG = Layer(2000, 1, 64, 64), Layer(1000, 16, 128, 128)
_SINGLE = Layer(128, 16, 128, 128), Layer(50, 32, 256, 256)
_LARGE = Layer(40, 128, 384, 384), Layer(16, 64, 1024, 1024)


@contextmanager
def _accelerated_inference() -> Iterator[None]:
    with accelerate(), torch.inference_mode():
        yield


def _inference(layer: Layer) -> Race:
    stock, (x, hx) = layer.make().eval(), layer.tensors()
    frozen, exact = freeze(copy.deepcopy(stock)), copy.deepcopy(stock).double()

    def last(model: Callable[..., Any], x: Tensor = x, hx: Tensor = hx) -> Callable[[], Tensor]:
        if layer.layers == 1:
            return lambda: model(x, hx)[1]
        return lambda: model(x, hx)[1][-layer.directions :]

    peers = runtimes.contenders(stock, x, hx)
    return Race(
        Contender("opforge", last(frozen), torch.inference_mode),
        [Contender("nn.GRU", last(stock), torch.inference_mode), *peers],
        last(exact, x.double(), hx.double()),
        flops=layer.flops(),
    )


def _step(model: Any, x: Any, grad: Tensor) -> Callable[[], Any]:
    """Forward, and the gradients of the input and of every parameter."""
    is_padded = isinstance(x, Tensor)
    leaves = [(x if is_padded else x.data).requires_grad_(), *model.parameters()]
    return lambda: torch.autograd.grad(model(x)[0] if is_padded else model(x)[0].data, leaves, grad)


def _exact_step(model: Any, x: Any, grad: Tensor) -> Any:
    wide = (
        x.detach().double() if isinstance(x, Tensor) else x._replace(data=x.data.detach().double())
    )
    return _step(copy.deepcopy(model).double(), wide, grad.double())()


def _grad(layer: Layer) -> Tensor:
    return torch.randn(layer.steps, layer.batch, layer.directions * layer.hidden)


def _training(layer: Layer) -> Race:
    model, x, grad = layer.make(), layer.tensors()[0], _grad(layer)
    step, lstm = _step(model, x, grad), _step(layer.make(torch.nn.LSTM), x, grad)
    return Race(
        Contender("opforge", step, accelerate),
        [
            Contender("nn.GRU", step),
            Contender("3/4 nn.LSTM", lstm, answers_alike=False, share=0.75),
        ],
        partial(_exact_step, model, x, grad),
        flops=3 * layer.flops(),
    )


def _streaming(is_cell: bool, layer: Layer) -> Race:
    model = torch.nn.GRUCell(layer.inputs, layer.hidden) if is_cell else layer.make()
    x, hx = (each[0] if is_cell else each for each in layer.tensors())
    run = partial(model, x, hx)
    stock = Contender(f"nn.{type(model).__name__}", run, torch.inference_mode)
    exact = partial(copy.deepcopy(model).double(), x.double(), hx.double())
    return Race(Contender("opforge", run, _accelerated_inference), [stock], exact)


def _ragged(layer: Layer) -> Race:
    """A training step on lengths from half of T to T, unsorted."""
    model, x, grad = layer.make(), layer.tensors()[0], _grad(layer)
    lengths = torch.linspace(layer.steps // 2, layer.steps, layer.batch).long()[
        torch.randperm(layer.batch)
    ]
    packed, packed_grad = (
        pack_padded_sequence(each, lengths, enforce_sorted=False) for each in (x, grad)
    )
    step = _step(model, packed, packed_grad.data)
    padded = Contender("padded", _step(model, x, grad), accelerate, answers_alike=False)
    exact = partial(_exact_step, model, packed, packed_grad.data)
    return Race(Contender("opforge", step, accelerate), [padded, Contender("nn.GRU", step)], exact)


def _long(layer: Layer) -> Race:
    """A training step beside ten of a tenth the length: below 1x, time grows faster than T."""
    race, short = _training(layer), _training(layer._replace(steps=layer.steps // 10))
    tenths = Contender("10 of T/10", short.ours.run, accelerate, answers_alike=False, share=10)
    return replace(race, peers=[tenths])


def _bfloat16(layer: Layer) -> Race:
    model, x = layer.make().bfloat16(), layer.tensors()[0].bfloat16()
    wide, wide_x = freeze(copy.deepcopy(model).float()), x.float()
    exact, frozen = copy.deepcopy(model).double(), freeze(model)
    return Race(
        Contender("opforge", partial(frozen, x), torch.inference_mode),
        [Contender("float32", partial(wide, wide_x), torch.inference_mode)],
        partial(exact, x.double()),
        torch.bfloat16,
        layer.flops(),
    )


def _npu_gru(backward: bool, layer: Layer) -> Race:
    """Beside stock `nn.GRU`, which keeps its gates too when it records for autograd."""
    stock, (x, hx), grad, flops = layer.make(), layer.tensors(), _grad(layer), layer.flops()
    w_ih, w_hh, *biases = (each.detach() for each in stock.parameters())
    params, lengths = (
        [w_ih.t().contiguous(), w_hh.t().contiguous(), *biases],
        torch.tensor([len(x)]),
    )
    forward = partial(ops.npu_gru, x, hx, *params, lengths, True, 1, 0.0, True, False, False)
    if not backward:
        eager = Contender("eager", lambda: stock(x, hx)[0])
        return Race(Contender("opforge", lambda: forward()[0]), [eager], eager.run, flops=flops)
    saved, leaf = forward(), x.clone().requires_grad_()
    y, leaves = stock(leaf, hx)[0], [leaf, *stock.parameters()]
    eager = Contender("eager", lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True)[0])
    ours = Contender(
        "opforge", lambda: ops.npu_gru_backward(grad, None, x, *params, lengths, hx, *saved)[2]
    )
    return Race(ours, [eager], eager.run, flops=2 * flops)


def cases() -> Iterator[Case]:
    labelled = {f"{layer} ({name})": layer for name, layer in MODELS.items()}
    labelled |= {str(layer): layer for layer in _OTHERS}
    for group, build in ("gru-inference", _inference), ("gru-training", _training):
        for label, layer in labelled.items():
            yield Case(group, label, partial(build, layer))
    others: list[tuple[str, Callable[[Layer], Race], tuple[Layer, ...]]] = [
        ("gru-streaming", partial(_streaming, False), _STREAMS),
        ("gru-cell", partial(_streaming, True), _STREAMS),
        ("gru-packed", _ragged, _RAGGED),
        ("gru-length", _long, _LONG),
        ("gru-bfloat16", _bfloat16, _LARGE),
        ("npu-gru", partial(_npu_gru, False), _SINGLE),
        ("npu-gru-backward", partial(_npu_gru, True), _SINGLE),
    ]
    for group, make, layers in others:
        for layer in layers:
            yield Case(group, str(layer), partial(make, layer))
