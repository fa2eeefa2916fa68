"""Single layers with quantised weights, and the time that it takes to quantise one."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import backend, freeze
from ..testing.tolerance import relative_error
from .benchmarks import Benchmark, Case, Contender, Loss
from .building import inferring, label

_UNCACHED_BYTES = 600 << 20  # of weights, which no cache holds
_ERROR = Loss("relative error", relative_error, 0.2)


def _layers(weights: str, rows: int, depth: int, columns: int) -> Benchmark:
    """Builds a layer. With a few rows, it runs so many copies that weights come from memory."""
    stock = nn.Linear(depth, columns)
    x = torch.randn(rows, depth)
    ours = freeze(copy.deepcopy(stock), weights)
    size = sum(tensor.nbytes for tensor in ours.state_dict().values())
    count = _UNCACHED_BYTES // size if rows <= 8 else 1

    def contender(name: str, layer: nn.Module, copies: int) -> Contender:
        layers = [copy.deepcopy(layer) for _ in range(copies)]
        return Contender(
            name, inferring(lambda: [twin(x) for twin in layers].pop()), share=1 / copies
        )

    fewer = max(count // 4, 1)
    peers = [contender("eager", stock, fewer), contender("our float32", freeze(stock), fewer)]
    ours_alone = contender("opforge", ours, count)
    if count == 1:
        return Benchmark(
            ours_alone,
            peers,
            inferring(stock, x),
            flops=2 * rows * depth * columns,
            losses=[_ERROR],
        )
    peers = [replace(peer, share=peer.share * count) for peer in peers]
    return Benchmark(
        replace(ours_alone, share=1),
        peers,
        inferring(stock, x),
        read_bytes=count * size,
        losses=[_ERROR],
    )


def _quantising(weights: str, dtype: torch.dtype, is_transposed: bool) -> Benchmark:
    """Times all of `freeze` on a layer of 2^24 weights, beside the reference's code."""
    values = torch.randn(2048, 8192).to(dtype)
    values = values.T.contiguous().T if is_transposed else values

    def frozen() -> torch.Tensor:
        layer = nn.Linear(8192, 2048, bias=False, device="meta")
        layer.weight = nn.Parameter(values)
        return freeze(layer, weights).weight

    def contender(name: str, **options: Any) -> Contender:
        return Contender(name, frozen, answer=lambda: frozen().clone(), **options)

    return Benchmark(
        contender("opforge"),
        [contender("plain PyTorch", context=partial(backend, "reference"))],
        lambda: values,
        read_bytes=values.nbytes,
        losses=[_ERROR],
    )


def cases() -> Iterator[Case]:
    for weights in "int8", "int4":
        for dtype, is_transposed in (
            (torch.float32, False),
            (torch.bfloat16, False),
            (torch.float32, True),
        ):
            name = f"2048x8192 {str(dtype).removeprefix('torch.')}{' transposed' * is_transposed}"
            yield Case(
                f"quantise-{weights}", name, partial(_quantising, weights, dtype, is_transposed)
            )
        for shape in (1, 576, 49152), (1, 4096, 4096), (4, 2048, 8192), (8, 2048, 8192):
            yield Case(f"streamed-{weights}", label(shape), partial(_layers, weights, *shape))
        for shape in (16, 384, 1536), (128, 576, 1536), (333, 517, 1001), (2048, 1536, 384):
            yield Case(f"linear-{weights}", label(shape), partial(_layers, weights, *shape))
