"""Elementwise operators beside eager PyTorch and Inductor: forward, and forward plus backward."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from .benchmarks import Benchmark, Case, Contender
from .building import Shape, compiled, label, random

Function = Callable[..., Any]


class _Rivals(NamedTuple):
    """Two ways to one result. Gradients flow from the first output to the first input."""

    ours: Function
    stock: Function
    inputs: list[Tensor]
    exact: Function | None = None  # what ours computes, where stock draws other random numbers


def _gelu(approximate: str, shape: Shape, dtype: torch.dtype) -> _Rivals:
    return _Rivals(
        lambda x: ops.npu_gelu(x, approximate=approximate),
        lambda x: F.gelu(x, approximate=approximate),
        random(shape, dtype=dtype),
    )


def _fast_gelu(shape: Shape, dtype: torch.dtype) -> _Rivals:
    return _Rivals(
        ops.npu_fast_gelu, lambda x: x * (1.702 * x).sigmoid(), random(shape, dtype=dtype)
    )


def _swiglu(shape: Shape, dtype: torch.dtype) -> _Rivals:
    def stock(x: Tensor) -> Tensor:
        gate, other = x.chunk(2, -1)
        return F.silu(gate) * other

    return _Rivals(ops.npu_swiglu, stock, random(shape, dtype=dtype))


def _geglu(shape: Shape, dtype: torch.dtype) -> _Rivals:
    def stock(x: Tensor) -> tuple[Tensor, Tensor]:
        other, gate = x.chunk(2, -1)
        gelu = F.gelu(gate, approximate="tanh")
        return other * gelu, gelu.detach()

    return _Rivals(ops.npu_geglu, stock, random(shape, dtype=dtype))


def _rotary_half(shape: Shape, dtype: torch.dtype) -> _Rivals:
    """Builds Llama's rotation, of a (B, N, S, D) view of a (B, S, N, D) tensor."""

    def stock(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    batch, heads, length, width = shape
    x, *tables = random((batch, length, heads, width), *[(1, 1, length, width)] * 2, dtype=dtype)
    return _Rivals(ops.npu_rotary_mul, stock, [x.transpose(1, 2), *tables])


def _rotary_interleave(shape: Shape, dtype: torch.dtype) -> _Rivals:
    """Builds GPT-J's rotation, of a (B, S, N, D) tensor."""

    def stock(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin

    inputs = random(shape, *[(1, shape[1], 1, shape[3])] * 2, dtype=dtype)
    return _Rivals(lambda *given: ops.npu_rotary_mul(*given, "interleave"), stock, inputs)


def _dropout(shape: Shape, dtype: torch.dtype) -> _Rivals:
    def ours(x: Tensor) -> Tensor:
        return ops._npu_dropout(x, 0.1)[0]

    kept = _seeded(partial(ours, torch.ones(shape))) != 0
    inputs = random(shape, dtype=dtype)
    return _Rivals(ours, lambda x: F.dropout(x, 0.1), inputs, lambda x: x * kept / 0.9)


def _seeded(run: Function) -> Any:
    torch.manual_seed(0)
    return run()


def _first(results: Any) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]


def _benchmark(build: Function, shape: Shape, dtype: torch.dtype, trains: bool) -> Benchmark:
    ours, stock, inputs, exact = build(shape, dtype)
    x = inputs[0].requires_grad_(trains)
    (grad,) = random(_first(stock(*inputs)).shape, dtype=dtype)

    def step(forward: Function, x: Tensor = x, grad: Tensor = grad) -> Any:
        results = forward()
        return torch.autograd.grad(_first(results), x, grad) if trains else results

    def expected() -> Any:
        wide = [tensor.double() for tensor in inputs]
        return step(partial(exact or stock, *wide), wide[0], grad.double())

    alike = exact is None
    peers = [
        Contender("eager", partial(stock, *inputs), answers_alike=alike),
        *compiled(stock, *inputs, answers_alike=alike),
    ]
    run = partial(step, partial(ours, *inputs))
    return Benchmark(
        Contender("opforge", run, answer=partial(_seeded, run)),
        [replace(peer, run=partial(step, peer.run)) for peer in peers],
        expected,
        dtype,
    )


_OPERATORS: list[tuple[str, Function, Shape]] = [
    ("gelu", partial(_gelu, "none"), (128, 3072)),  # BERT-base
    ("gelu", partial(_gelu, "none"), (4096, 3072)),
    ("gelu-tanh", partial(_gelu, "tanh"), (1024, 3072)),  # GPT-2
    ("fast-gelu", _fast_gelu, (400, 3072)),  # CLIP's ViT-B/32
    ("swiglu", _swiglu, (256, 3072)),  # SmolLM-135M
    ("swiglu", _swiglu, (1024, 22016)),  # Llama-7B
    ("geglu", _geglu, (4096, 2560)),  # Stable Diffusion
    ("rotary-half", _rotary_half, (4, 9, 256, 64)),  # SmolLM-135M
    ("rotary-half", _rotary_half, (1, 32, 2048, 128)),  # Llama-7B
    ("rotary-interleave", _rotary_interleave, (2, 1024, 16, 64)),  # GPT-J
    ("bit-dropout", _dropout, (4096, 768)),  # BERT-base
]


def cases() -> Iterator[Case]:
    for group, trains in ("pointwise", False), ("pointwise-training", True):
        for (name, build, shape), dtype in product(_OPERATORS, (torch.float32, torch.bfloat16)):
            text = f"{name} {label(shape)} {str(dtype).removeprefix('torch.')}"
            yield Case(group, text, partial(_benchmark, build, shape, dtype, trains))
