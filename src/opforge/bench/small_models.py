"""Calls and models so small that the cost of reaching a kernel decides."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import freeze
from ..aten import accelerate
from .benchmarks import Benchmark, Case, Contender
from .building import through_backend
from .models import DEEP_ERROR, training_steps
from .recurrent import accelerated_inference

_WIDTH = 64
_TOKENS = 16

_TINY_CALLS = {
    "mm": lambda x, _: torch.mm(x, x),
    "linear": lambda x, row: F.linear(x, x, row),
    "softmax": lambda x, _: x.softmax(-1),
    "layer_norm": lambda x, row: torch.layer_norm(x, (16,), row, row),
    "rms_norm": lambda x, row: torch.rms_norm(x, (16,), row),
    "gelu": lambda x, _: F.gelu(x),
    "attention": lambda x, _: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "dropout": lambda x, _: torch.dropout(x, 0.1, True),
    "dropout, not training": lambda x, _: torch.dropout(x, 0.1, False),
}


def _tiny_call(call: Callable[[Tensor, Tensor], Tensor]) -> Benchmark:
    run = partial(call, torch.randn(16, 16), torch.randn(16))

    def seeded() -> Tensor:
        torch.manual_seed(0)
        return run()

    ours = Contender("opforge", run, accelerate, answer=seeded)
    return Benchmark(ours, [Contender("stock", run, answer=seeded)], seeded)


def _perceptron() -> nn.Module:
    hidden = nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(_WIDTH, 10))


def _encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


class _Block(nn.Module):
    """A transformer block, as GPT has it."""

    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.mixed = nn.Linear(_WIDTH, _WIDTH)
        wide = nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(_WIDTH), *wide)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.heads(x).unflatten(2, (12, -1)).transpose(1, 2).chunk(3, 1)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)  # type: ignore[misc]
        x = x + self.mixed(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


_MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "perceptron B1": (_perceptron, (1,)),
    "perceptron B64": (_perceptron, (64,)),
    "two encoder layers": (_encoder, (1, _TOKENS)),
    "two GPT blocks": (lambda: nn.Sequential(_Block(), _Block()), (1, _TOKENS)),
    "one frame of a GRU": (partial(nn.GRU, _WIDTH, _WIDTH), (1, 1)),
    "one frame of an LSTM": (partial(nn.LSTM, _WIDTH, _WIDTH), (1, 1)),
    "GRUCell": (partial(nn.GRUCell, _WIDTH, _WIDTH), (1,)),
    "LSTMCell": (partial(nn.LSTMCell, _WIDTH, _WIDTH), (1,)),
}


def _output(model: nn.Module, x: Tensor) -> Tensor:
    result = model(x)
    return result[0] if isinstance(result, tuple) else result


def _inference(way: str, make: Callable[[], nn.Module], leading: tuple[int, ...]) -> Benchmark:
    stock = make().eval()
    x = torch.randn(*leading, _WIDTH)
    ours = freeze(copy.deepcopy(stock)) if "frozen" in way else stock
    ours = through_backend(ours) if way == "compiled" else ours
    context: Any = torch.inference_mode if way in ("frozen", "compiled") else accelerated_inference
    return Benchmark(
        Contender("opforge", partial(_output, ours, x), context),
        [Contender("stock", partial(_output, stock, x), torch.inference_mode)],
        lambda: _output(copy.deepcopy(stock).double(), x.double()).detach(),
        tolerance=DEEP_ERROR,
    )


def _training(make: Callable[[], nn.Module], leading: tuple[int, ...]) -> Benchmark:
    model = make()
    x = torch.randn(*leading, _WIDTH)
    target = torch.randn_like(_output(model, x))
    steps = training_steps(model, lambda: F.mse_loss(_output(model, x), target))
    ours = Contender("opforge", context=accelerate, **steps)
    stock = Contender("stock", **steps)
    return Benchmark(ours, [stock], steps["answer"], tolerance=DEEP_ERROR)


def _compiled_training(make: Callable[[], nn.Module], leading: tuple[int, ...]) -> Benchmark:
    model = make()
    x = torch.randn(*leading, _WIDTH)
    target = torch.randn_like(model(x))
    ours, stock = (
        training_steps(model, lambda run=run: F.mse_loss(run(x), target))  # type: ignore[misc]
        for run in (through_backend(model), model)
    )
    peers = [Contender("stock", **stock)]
    return Benchmark(Contender("opforge", **ours), peers, stock["answer"], tolerance=DEEP_ERROR)


def cases() -> Iterator[Case]:
    for name, call in _TINY_CALLS.items():
        yield Case("tiny-call", name, partial(_tiny_call, call))
    for way in "inference", "frozen", "frozen-accelerated", "training":
        build = _training if way == "training" else partial(_inference, way)
        for name, model in _MODELS.items():
            yield Case(f"tiny-model-{way}", name, partial(build, *model))
    for way, build in ("", partial(_inference, "compiled")), ("-training", _compiled_training):
        for name, model in itertools.islice(_MODELS.items(), 4):  # Dynamo refuses recurrent layers
            yield Case(f"compiled-tiny{way}", name, partial(build, *model))
