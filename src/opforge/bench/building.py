"""The parts that the benchmarks of single operators are made from."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .benchmarks import Benchmark, Contender

Shape = tuple[int, ...]


def label(shape: Shape) -> str:
    return "x".join(map(str, shape))


def random(*shapes: Shape, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.randn(shape).to(dtype) for shape in shapes]


def inferring(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    return torch.no_grad()(partial(function, *args))


def through_backend(function: Any, backend: Any = "opforge") -> Any:
    torch.compiler.reset()  # or an earlier case would count against Dynamo's limit of recompiles
    return torch.compile(function, backend=backend)


def can_compile() -> bool:
    """Says whether there is a C++ compiler, which Inductor needs on a CPU."""
    return any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++")))


def compiled(function: Callable[..., Any], *inputs: Any, **options: Any) -> list[Contender]:
    """Returns Inductor's contender for these very shapes, or none if it cannot compile here."""
    if not can_compile():
        return []
    torch.compiler.reset()  # or an earlier case would count against Dynamo's limit of recompiles
    run = torch.compile(function, dynamic=False, fullgraph=True)
    return [Contender("torch.compile", partial(run, *inputs), **options)]


def beside_eager(
    ours: Callable[..., Any],
    eager: Callable[..., Any],
    *inputs: Tensor,
    peers: Sequence[Contender] = (),
    **options: Any,
) -> Benchmark:
    """Builds a benchmark of two functions, whose expected answer is the eager one's in float64."""

    def exact() -> Any:
        return eager(*(x.double() if x.is_floating_point() else x for x in inputs))

    mine = Contender("opforge", partial(ours, *inputs))
    stock = Contender("eager", partial(eager, *inputs))
    return Benchmark(mine, [stock, *peers], exact, inputs[0].dtype, **options)
