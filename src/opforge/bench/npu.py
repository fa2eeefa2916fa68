"""The npu device beside stock PyTorch on the CPU. These are host timings, not an Ascend chip's.

The device is for the rest of the process, so these cases come last, and install it when built.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..npu import install
from . import models, pretrained
from .benchmarks import Benchmark, Case, Contender
from .building import label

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
    """Builds a call whose difference from stock is the device's overhead for an operator."""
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
        own = copy.deepcopy(model).to(device)
        ids = tokens.to(device)
        return models.training_steps(own, lambda: own(ids, labels=ids).loss)

    stock = steps("cpu")
    ours = Contender("opforge", **steps("npu"))
    peer = Contender("stock", **stock)
    return Benchmark(ours, [peer], stock["answer"], tolerance=models.DEEP_ERROR)


def _quantised_product(rows: int, depth: int, columns: int) -> Benchmark:
    """Builds exact sums of int8, beside a float32 product of the same values."""
    install()
    x, weight = (torch.randint(-8, 8, (size, depth), dtype=torch.int8) for size in (rows, columns))
    operands = x.to("npu"), weight.to("npu").T, torch.ones(1, device="npu")
    ours = partial(torch.ops.npu.npu_quant_matmul, *operands, output_dtype=torch.int32)
    floats = Contender("stock float32", partial(torch.mm, x.float(), weight.float().T))
    return Benchmark(Contender("opforge", ours), [floats], floats.run)


def _paged_attention(batch: int, keys: int, size: int) -> Benchmark:
    """Builds attention over a paged cache, whose pages stock has to gather first."""
    install()
    query = torch.randn(batch, 16, 128)
    table = torch.randperm(batch * keys // size).view(batch, -1)
    pools = torch.randn(2, table.numel(), size, 4, 128)
    out = query.to("npu")
    args = (
        query.to("npu"),
        *pools.to("npu"),
        4,  # heads of keys
        16,  # heads of queries
        128**-0.5,
        table.to("npu"),
        torch.full([batch], keys),
    )

    def ours() -> Tensor:
        torch.ops.atb._npu_paged_attention(*args, out)
        return out

    def stock() -> Tensor:
        key, value = (pool[table].flatten(1, 2).transpose(1, 2) for pool in pools)
        return F.scaled_dot_product_attention(query.unflatten(1, (4, 4)), key, value).flatten(1, 2)

    return Benchmark(
        Contender("opforge", ours), [Contender("stock", stock)], stock, read_bytes=pools.nbytes
    )


def cases() -> Iterator[Case]:
    for name, call in _TINY_CALLS.items():
        yield Case("npu-call", name, partial(_tiny_call, call))
    for shape in (1, 4096, 4096), (16, 4096, 4096), (512, 2048, 2048):
        yield Case("npu-quant-matmul", label(shape), partial(_quantised_product, *shape))
    for shape in (16, 2048, 128), (16, 2048, 16), (1, 8192, 128):
        yield Case("npu-paged-attention", label(shape), partial(_paged_attention, *shape))
    if not pretrained.missing():
        yield Case("npu-model", "BERT-base masked words 4x128", partial(_bert_step, 4, 128))
