"""Unmodified `scaled_dot_product_attention`, and the attention of a recorded step of decoding."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..aten import accelerate
from ..ops.attention._decoding import decoding_attention
from .benchmarks import Benchmark, Case, Contender
from .building import random

_DROPOUT_RATE = 0.1
_COLD_BYTES = 256 << 20  # of caches that take turns, since a model's weights flush them from L3


class _Shape(NamedTuple):
    batch: int
    heads: int
    length: int
    width: int
    masking: str = ""
    key_heads: int = 0  # if they are fewer than the heads
    queries: int = 0  # if they are fewer than the length

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.key_heads}" if self.key_heads else self.heads
        return f"B{self.batch} N{heads} S{self.length} D{self.width} {self.masking}".rstrip()


def _benchmark(shape: _Shape, dtype: torch.dtype, p: float, trains: bool) -> Benchmark:
    """Builds a case on heads that are cut from a projection's output.

    Stock draws another mask, so the answers are checked without dropout.
    """
    batch, heads, length, width, masking = shape[:5]
    query_shape = batch, shape.queries or length, heads, width
    key_shape = batch, length, shape.key_heads or heads, width
    projections = random(query_shape, key_shape, key_shape, query_shape, dtype=dtype)
    *inputs, grad = (x.transpose(1, 2) for x in projections)
    ends = torch.linspace(length, 0.75 * length, batch)[:, None, None, None]
    attend = partial(
        F.scaled_dot_product_attention,
        attn_mask=torch.arange(length) < ends if masking == "padded" else None,
        is_causal=masking == "causal",
        enable_gqa=bool(shape.key_heads),
    )

    def run(tensors: list[Tensor], p: float) -> Any:
        output = attend(*tensors, dropout_p=p)
        if not trains:
            return output
        return [output, *torch.autograd.grad(output, tensors, grad.to(output))]

    leaves = [x.requires_grad_(trains) for x in inputs]
    exact = [x.detach().double().requires_grad_(trains) for x in inputs]
    # A rate this low takes the same path, and almost surely drops nothing.
    steps: dict[str, Any] = {
        "run": partial(run, leaves, p),
        "answer": partial(run, leaves, 1e-12 * bool(p)),
    }
    scores = batch * heads * query_shape[1] * length / (2 if masking == "causal" else 1)
    return Benchmark(
        Contender("opforge", context=accelerate, **steps),
        [Contender("stock", **steps)],
        partial(run, exact, 0.0),
        dtype,
        flops=0 if p else 2 * scores * width * (7 if trains else 2),
        weighs_memory=bool(p),
        weighs_growth=True,
    )


def _step(shape: _Shape, beams: int) -> Benchmark:
    """Builds a step over many layers of float16 caches. With `beams` it is cross-attention.

    Stock is given queries in float16 and heads that are folded into rows, which is its fastest way.
    """
    batch, heads, length, width = shape[:4]
    key_heads = shape.key_heads or heads
    capacity = length if beams else 3 * length // 2
    rows, new = random((2, batch, key_heads, capacity, width), (2, batch, key_heads, 1, width))
    seen_bytes = 2 * rows[..., :length, :].numel()
    layers = [rows.half() for _ in range(_COLD_BYTES // seen_bytes)]
    (query,) = random((batch * max(beams, 1), heads, 1, width))
    folded = query.view(batch, -1, key_heads, heads // key_heads, width).transpose(1, 2)
    appended = (None, None, None) if beams else (*new, torch.tensor(length - 1))
    hidden = None if beams else torch.zeros(batch, 1, 1, capacity, dtype=torch.bool)
    failed = torch.tensor(0)
    caches = [layer.unbind() for layer in layers]

    def ours() -> Tensor:
        for cache in caches:
            output = decoding_attention(
                failed, query, *cache, *appended, None, hidden, width**-0.5, 0
            )
        return output

    def stock(dtype: torch.dtype, layers: list[Tensor]) -> Tensor:
        queries = folded.flatten(2, 3).to(dtype)
        for layer in layers:
            if not beams:
                layer[..., length - 1, None, :] = new
            output = F.scaled_dot_product_attention(queries, *layer[..., :length, :].to(dtype))
        return output.view(folded.shape).transpose(1, 2).reshape(query.shape)

    return Benchmark(
        Contender("opforge", ours),
        [Contender("stock", partial(stock, torch.float16, layers))],
        partial(stock, torch.float64, layers[:1]),
        torch.float16,
        read_bytes=len(layers) * seen_bytes,
    )


_SHAPES = (
    _Shape(8, 12, 128, 64, "padded"),
    _Shape(8, 12, 128, 64, "causal"),
    _Shape(16, 8, 197, 32),
    _Shape(2, 12, 512, 64),
    _Shape(1, 4, 1024, 128),
    _Shape(1, 8, 1024, 128, "causal", key_heads=2),
    _Shape(1, 4, 2048, 64),
)
_DECODING = _Shape(1, 12, 1024, 64, queries=1), _Shape(4, 32, 2048, 128, key_heads=8, queries=1)
_STEPS = (
    (_Shape(1, 9, 2000, 64, key_heads=3), 0),
    (_Shape(8, 9, 500, 64, key_heads=3), 0),
    (_Shape(1, 32, 2000, 64), 0),
    (_Shape(1, 32, 1000, 80), 0),
    (_Shape(1, 32, 2000, 128, key_heads=8), 0),
    (_Shape(1, 8, 4000, 256, key_heads=2), 0),
    (_Shape(1, 12, 1500, 64), 1),
    (_Shape(1, 12, 1500, 64), 5),
)


def cases() -> Iterator[Case]:
    for dtype, suffix in (torch.float32, ""), (torch.bfloat16, "-bfloat16"):
        for group, shapes, p, trains in (
            ("attention-dropout", _SHAPES, _DROPOUT_RATE, True),
            ("attention-training", _SHAPES, 0.0, True),
            ("attention-inference", _SHAPES, 0.0, False),
            ("attention-decoding", _DECODING, 0.0, False),
        ):
            for shape in shapes:
                yield Case(group + suffix, str(shape), partial(_benchmark, shape, dtype, p, trains))
    for shape, beams in _STEPS:
        label = f"{shape} cross R{beams}" if beams else str(shape)
        yield Case("attention-step", label, partial(_step, shape, beams))
