"""Stock LSTMs under `accelerate()`, beside themselves without it, which is oneDNN in float32."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..aten import accelerate
from ..spec.recurrent import LSTM
from . import runtimes
from .benchmarks import Benchmark, Case, Contender
from .recurrent import RecurrentShape, accelerated_inference, exact_step, ragged, training_step

# EnCodec is shortened in time, which leaves the work of a step as it is.
MODELS = {
    "silero-vad-frame": RecurrentShape(1, 1, 128, 128),
    "dtln": RecurrentShape(200, 8, 257, 128, layers=2),
    "ppo-update": RecurrentShape(16, 256, 64, 64),
    "ptb-small": RecurrentShape(20, 20, 200, 200, layers=2),
    "tagger": RecurrentShape(40, 16, 100, 100, directions=2),
    "crnn": RecurrentShape(26, 32, 512, 256, directions=2),
    "encodec": RecurrentShape(50, 1, 512, 512, layers=2),
    "ptb-medium": RecurrentShape(35, 20, 650, 650),
}
_RAGGED = (
    RecurrentShape(100, 16, 32, 32),
    RecurrentShape(40, 16, 100, 100, 1, 2),
    RecurrentShape(60, 64, 128, 128, 2, 2),
)
# Stock takes seconds for a large layer in 16 bits, on a CPU where oneDNN does not have them.
_BFLOAT16 = (
    RecurrentShape(16, 256, 64, 64),
    RecurrentShape(40, 16, 100, 100, 1, 2),
    RecurrentShape(20, 20, 200, 200),
)
_SINGLE = RecurrentShape(128, 16, 128, 128), RecurrentShape(50, 32, 256, 256)


def _inference(layer: RecurrentShape) -> Benchmark:
    model = layer.make(torch.nn.LSTM).eval()
    x, h = layer.tensors()
    c = torch.randn_like(h)

    def last(model: Callable[..., Any], x: Tensor, *states: Tensor) -> Tensor:
        final = model(x, states)[1][0]
        return final if layer.layers == 1 else final[-layer.directions :]

    run = partial(last, model, x, h, c)
    return Benchmark(
        Contender("opforge", run, accelerated_inference),
        [Contender("nn.LSTM", run, torch.inference_mode), *runtimes.contenders(model, x, (h, c))],
        partial(last, copy.deepcopy(model).double(), x.double(), h.double(), c.double()),
        flops=layer.flops(LSTM.gates),
    )


def _training(dtype: torch.dtype, layer: RecurrentShape) -> Benchmark:
    """Builds a step. Beside 16 bits, stock also runs in float32, which may be much faster."""
    wide = layer.for_training(torch.nn.LSTM)
    given = [copy.deepcopy(part).to(dtype) for part in wide]
    step = training_step(*given)
    peers = [Contender("nn.LSTM", step)]
    if dtype is not torch.float32:
        peers.append(Contender("in float32", training_step(*wide)))
    ours = Contender("opforge", step, accelerate)
    flops = 3 * layer.flops(LSTM.gates)
    return Benchmark(ours, peers, partial(exact_step, *given), dtype, flops)


def _npu_lstm(layer: RecurrentShape) -> Benchmark:
    """Builds a training step beside `nn.LSTM`. The input's gradient is what is compared."""
    stock = layer.make(torch.nn.LSTM)
    x, h = layer.tensors()
    grad = layer.output_grad()
    w_ih, w_hh, b_ih, b_hh = (weight.detach() for weight in stock.parameters())
    leaves = [leaf.requires_grad_() for leaf in (x, torch.cat([w_ih.T, w_hh.T]), b_ih + b_hh)]
    others = torch.empty(0), h.zero_(), h.clone(), True, 1, 0.0, True, False, False, False, False
    step = training_step(stock, x, grad)
    ours = Contender(
        "opforge", lambda: torch.autograd.grad(ops.npu_lstm(*leaves, *others)[0], leaves, grad)[0]
    )
    eager = Contender("nn.LSTM", lambda: step()[0])
    return Benchmark(ours, [eager], eager.run, flops=3 * layer.flops(LSTM.gates))


def cases() -> Iterator[Case]:
    for group, build in (
        ("lstm-inference", _inference),
        ("lstm-training", partial(_training, torch.float32)),
    ):
        for name, layer in MODELS.items():
            yield Case(group, f"{layer} ({name})", partial(build, layer))
    others: list[tuple[str, Callable[[RecurrentShape], Benchmark], tuple[RecurrentShape, ...]]] = [
        ("lstm-training-bfloat16", partial(_training, torch.bfloat16), _BFLOAT16),
        ("lstm-packed", partial(ragged, torch.nn.LSTM, torch.float32), _RAGGED),
        ("lstm-packed-bfloat16", partial(ragged, torch.nn.LSTM, torch.bfloat16), _RAGGED[:2]),
        ("npu-lstm", _npu_lstm, _SINGLE),
    ]
    for group, make, layers in others:
        for layer in layers:
            yield Case(group, str(layer), partial(make, layer))
