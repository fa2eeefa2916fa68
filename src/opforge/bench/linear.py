"""Linear layers, packing included, beside MKL (through eager PyTorch) and oneDNN."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..testing.rounding import precision
from ..testing.tolerance import LIMITS, TF32_ERROR
from .benchmarks import Benchmark, Case, Contender
from .building import beside_eager, label, random


def has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype is torch.float32  # for float16, stock is the mark


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _forward(dtype: torch.dtype, rows: int, depth: int, columns: int) -> Benchmark:
    inputs = random((rows, depth), (columns, depth), (columns,), dtype=dtype)
    peers = [Contender("oneDNN", partial(_onednn, *inputs))] if has_onednn(dtype) else []
    flops = 2 * rows * depth * columns
    return beside_eager(
        ops.npu_linear,
        F.linear,
        *inputs,
        peers=peers,
        flops=flops,
        read_bytes=inputs[1].nbytes,
        splits_gain=True,
    )


def _backward(dtype: torch.dtype, rows: int, depth: int, columns: int) -> Benchmark:
    def eager(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
        return grad @ weight, grad.t() @ x

    grad, x, weight = random((rows, columns), (rows, depth), (columns, depth), dtype=dtype)
    peers = []
    if has_onednn(dtype):
        peers.append(Contender("oneDNN", lambda: (_onednn(grad, weight.T), _onednn(grad.T, x.T))))
    return beside_eager(
        *(ops.npu_linear_backward, eager, grad, x, weight),
        peers=peers,
        flops=4 * rows * depth * columns,
        moved_bytes=2 * weight.nbytes,
        splits_gain=True,
    )


def _at_high_precision(build: Callable[..., Benchmark], *shape: int) -> Benchmark:
    """Builds a case at "high" precision. The peers keep float32, all that they have without AMX."""
    plain = build(torch.float32, *shape)
    peers = [*plain.peers, replace(plain.ours, name="our float32")]
    ours = replace(plain.ours, context=partial(precision, "high"))
    tolerance = TF32_ERROR / LIMITS[torch.float32]
    return replace(plain, ours=ours, peers=peers, tolerance=tolerance, splits_gain=False)


# (rows, K, N)
_SHAPES = (
    (1, 768, 3072),
    (1, 4096, 4096),
    (4, 1024, 1024),
    (16, 768, 3072),
    (64, 1024, 1024),
    (128, 768, 768),
    (333, 517, 1001),
    (1024, 768, 768),
    (1024, 3072, 768),
    (4096, 128, 384),
    (4096, 1024, 1024),
)
_HIGH_PRECISION_SHAPES = (256, 768, 768), (512, 768, 3072), (2048, 384, 1536), *_SHAPES[6:]
# Without instructions for a 16-bit dtype, stock takes many seconds on anything larger.
_HALF_SHAPES = (1, 768, 3072), (16, 768, 3072), (128, 768, 768), (1024, 256, 256)


def cases() -> Iterator[Case]:
    for suffix, dtype, shapes in (
        ("", torch.float32, _SHAPES),
        ("-bfloat16", torch.bfloat16, _HALF_SHAPES),
        ("-float16", torch.float16, _HALF_SHAPES),
    ):
        for direction, build in ("", _forward), ("-backward", _backward):
            for shape in shapes:
                yield Case(
                    f"linear{suffix}{direction}", label(shape), partial(build, dtype, *shape)
                )
    for direction, build in ("", _forward), ("-backward", _backward):
        for shape in _HIGH_PRECISION_SHAPES:
            yield Case(
                f"linear-high{direction}", label(shape), partial(_at_high_precision, build, *shape)
            )
