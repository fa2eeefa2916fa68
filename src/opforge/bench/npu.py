"""The npu device beside stock PyTorch on the CPU. These are host timings, not an Ascend chip's.

The device is for the rest of the process, so these cases come last, and install it when built.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..npu import install
from . import models, pretrained
from .benchmarks import Benchmark, Case, Contender

_TINY_CALLS: dict[str, Callable[[Tensor], Tensor]] = {
    "add": lambda x: x + x,
    "multiply by a number": lambda x: x * 2,
    "in place": lambda x: x.relu_(),
    "sum": lambda x: x.sum(),
    "mm": lambda x: torch.mm(x, x),
    "softmax": lambda x: x.softmax(-1),
    "cat": lambda x: torch.cat([x, x]),
    "view": lambda x: x.view(-1),
    "cast": lambda x: x.half(),
}


def _tiny_call(call: Callable[[Tensor], Tensor]) -> Benchmark:
    """The difference between the two is the device's overhead for an operator."""
    install()
    x = torch.randn(4, 4)
    stock = Contender("stock", partial(call, x))
    return Benchmark(Contender("opforge", partial(call, x.to("npu"))), [stock], stock.run)


def _bert_step(batch: int, length: int) -> Benchmark:
    install()  # before transformers looks for it
    import transformers

    model = transformers.BertForMaskedLM(transformers.BertConfig())
    tokens = torch.randint(model.config.vocab_size, (batch, length))

    def steps(device: str) -> dict[str, Any]:
        own, ids = copy.deepcopy(model).to(device), tokens.to(device)
        return models.training_steps(own, lambda: own(ids, labels=ids).loss)

    stock = steps("cpu")
    ours, peer = Contender("opforge", **steps("npu")), Contender("stock", **stock)
    return Benchmark(ours, [peer], stock["answer"], tolerance=models.DEEP_ERROR)


def cases() -> Iterator[Case]:
    for name, call in _TINY_CALLS.items():
        yield Case("npu-call", name, partial(_tiny_call, call))
    if not pretrained.missing():
        yield Case("npu-model", "BERT-base masked words 4x128", partial(_bert_step, 4, 128))
