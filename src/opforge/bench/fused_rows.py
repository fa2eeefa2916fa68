"""RMS norm, the norms of a sum, masked softmax and cross-entropy, at the sizes of language models.

A group named "-training" times the forward and the backward pass together.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..aten import accelerate
from .benchmarks import Benchmark, Case, Contender
from .building import Shape, compiled, label, random

Function = Callable[..., Sequence[Tensor]]  # returns its differentiable results


class _Pair(NamedTuple):
    ours: Function | None  # None for the stock layer under `accelerate()`
    stock: Function
    inputs: Sequence[Tensor]
    passes: tuple[int, int]  # over tensors of the first input's size: forward, and both ways


def _rms_norm(shape: Shape, dtype: torch.dtype) -> _Pair:
    return _Pair(
        lambda x, gamma: ops.npu_rms_norm(x, gamma)[:1],
        lambda x, gamma: [F.rms_norm(x, shape[-1:], gamma, 1e-6)],
        random(shape, shape[-1:], dtype=dtype),
        (2, 5),
    )


def _add_rms_norm(shape: Shape, dtype: torch.dtype) -> _Pair:
    return _Pair(
        lambda *inputs: ops.npu_add_rms_norm(*inputs)[::2],
        lambda x1, x2, gamma: [F.rms_norm(x := x1 + x2, shape[-1:], gamma, 1e-6), x],
        random(shape, shape, shape[-1:], dtype=dtype),
        (4, 8),
    )


def _add_layer_norm(shape: Shape, dtype: torch.dtype) -> _Pair:
    return _Pair(
        lambda *inputs: ops.npu_add_layer_norm(*inputs, 1e-5, True)[::3],
        lambda x1, x2, *affine: [F.layer_norm(x := x1 + x2, shape[-1:], *affine), x],
        random(shape, shape, shape[-1:], shape[-1:], dtype=dtype),
        (4, 8),
    )


def _masked_softmax(shape: Shape, dtype: torch.dtype) -> _Pair:
    return _Pair(
        lambda x, mask: [ops.npu_scaled_masked_softmax(x, mask, 0.125)],
        lambda x, mask: [torch.where(mask, -10000, 0.125 * x).softmax(-1)],
        [*random(shape, dtype=dtype), torch.rand(shape[0], 1, *shape[2:]) < 0.2],
        (2, 5),
    )


def _cross_entropy(shape: Shape, dtype: torch.dtype) -> _Pair:
    inputs = *random(shape, dtype=dtype), torch.randint(shape[1], shape[:1])
    return _Pair(None, lambda x, target: [F.cross_entropy(x, target)], inputs, (1, 3))


def _benchmark(
    build: Callable[..., _Pair], shape: Shape, dtype: torch.dtype, trains: bool
) -> Benchmark:
    ours, stock, inputs, passes = build(shape, dtype)
    grads = [torch.randn_like(result) for result in stock(*inputs)]

    def step(run: Callable[[], Any], inputs: Sequence[Tensor] = inputs) -> Callable[[], Any]:
        leaves = [x for x in inputs if x.requires_grad]
        return (lambda: torch.autograd.grad(run(), leaves, grads)) if trains else run

    def exact() -> Any:
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        return step(partial(stock, *wide), wide)()

    for x in inputs:
        x.requires_grad_(trains and x.is_floating_point())
    eager = step(partial(stock, *inputs))
    mine = Contender("opforge", eager, accelerate)
    if ours:
        mine = Contender("opforge", step(partial(ours, *inputs)))
    peers = [Contender(peer.name, step(peer.run)) for peer in compiled(stock, *inputs)]
    moved = passes[trains] * inputs[0].nbytes
    return Benchmark(mine, [Contender("eager", eager), *peers], exact, dtype, moved_bytes=moved)


_GROUPS: list[tuple[str, Callable[..., _Pair], Sequence[Shape]]] = [
    ("rms-norm", _rms_norm, [(128, 576), (2048, 4096)]),
    ("add-rms-norm", _add_rms_norm, [(512, 2048)]),
    ("add-layer-norm", _add_layer_norm, [(1024, 768), (8192, 1024)]),
    ("masked-softmax", _masked_softmax, [(8, 12, 128, 128), (2, 12, 512, 512)]),
    ("cross-entropy", _cross_entropy, [(64, 50257), (512, 50257)]),
]


def cases() -> Iterator[Case]:
    dtypes = ("", torch.float32), ("-bfloat16", torch.bfloat16)
    for (name, build, shapes), (suffix, dtype), trains in product(_GROUPS, dtypes, (False, True)):
        for shape in shapes:
            benchmark = partial(_benchmark, build, shape, dtype, trains)
            yield Case(name + suffix + "-training" * trains, label(shape), benchmark)
