"""A mixture of experts: grouped products, moving the tokens, and a whole layer."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..aten import accelerate
from ..nn._quantised import Quantised, times_chosen
from ..ops.quantised._quantised import linear
from ..ops.rows import _experts
from ..spec.quantised import WEIGHT_FORMATS
from ..testing.tolerance import LIMITS
from . import pretrained
from .benchmarks import Benchmark, Case, Contender
from .building import beside_eager, label, random
from .models import training_benchmark
from .quantised import _UNCACHED_BYTES

# The number of experts, the fewest and the most rows of each, the depth and the columns.
_PRODUCTS = (
    (64, 8, 64, 2048, 768),
    (64, 8, 64, 768, 2048),
    (64, 8, 64, 512, 256),
    (64, 8, 8, 1024, 1024),
    (64, 0, 1, 2048, 1536),
    (8, 100, 900, 1024, 1000),
    (16, 0, 20, 64, 128),
)
# Tokens, experts, experts of each token, depth and columns.
_QUANTISED = [
    (tokens, *sizes)
    for tokens in (1, 37, 512)
    for sizes in ((32, 8, 1024, 1024), (64, 8, 768, 2048), (8, 2, 2048, 5600))
]
_QUANTISED_ERRORS = {"int8": 0.015, "int4": 0.1}
_MOVES = (4096, 8, 2048), (8192, 2, 1024), (2048, 6, 1400)  # tokens, experts of each, width


def _product(shape: tuple[int, ...], is_transposed: bool, trains: bool) -> Benchmark:
    """Builds a grouped product. Transposed matrices lie as in `nn.Linear` and transformers."""
    experts, fewest, most, depth, columns = shape
    sizes = torch.randint(fewest, most + 1, (experts,))
    offs = sizes.cumsum(0).int()
    x = torch.randn(int(sizes.sum()), depth)
    if is_transposed:
        weight = torch.randn(experts, columns, depth).mT
    else:
        weight = torch.randn(experts, depth, columns)
    out, grad = torch.randn(2, len(x), columns)
    groups = zip(x.split(sizes.tolist()), weight, out.split(sizes.tolist()), strict=True)
    parts = [(rows, matrix, result) for rows, matrix, result in groups if len(rows)]

    def loop() -> Tensor:
        for rows, matrix, result in parts:
            torch.mm(rows, matrix, out=result)
        return out

    run: Any = partial(F.grouped_mm, x, weight, offs=offs)
    if trains:
        leaves = [operand.detach().requires_grad_() for operand in (x, weight)]
        run = partial(torch.autograd.grad, F.grouped_mm(*leaves, offs=offs), leaves, grad, True)
    peers = [Contender("stock", run), *[Contender("a loop of mm", loop)] * (not trains)]
    return Benchmark(
        Contender("opforge", run, accelerate),
        peers,
        run,
        flops=2 * (1 + trains) * x.numel() * columns,
    )


def _quantised(weights: str, shape: tuple[int, ...]) -> Benchmark:
    """Builds a product with quantised experts, whose peers get their rows already sorted.

    One token visits all experts in turn, in so many copies that the weights come from memory. The
    dense peer is one quantised matrix with as many products and bytes as the chosen experts have.
    """
    tokens, count, copies, depth, columns = shape
    floats = torch.randn(count, columns, depth)
    stack = Quantised.stack_of(floats, WEIGHT_FORMATS[weights], False)
    x = torch.randn(tokens, 1, depth)
    routes = [torch.rand(tokens, count).topk(copies).indices]
    repeats = 1
    if tokens == 1:
        routes = list(torch.randperm(count).view(-1, 1, copies))
        repeats = _UNCACHED_BYTES // stack.packed.nbytes
    order = routes[-1].flatten().argsort()
    rows = x[order // copies, 0]
    ends = [route.flatten().bincount(minlength=count).cumsum(0).int() for route in routes]

    def timed(calls: list[Any]) -> Any:
        return lambda: [call() for call in calls].pop()

    stacks = [copy.deepcopy(stack) for _ in range(repeats)]
    ours = timed([partial(times_chosen, own, x, route) for own in stacks for route in routes])
    fewer = [floats.clone().mT for _ in range(max(repeats // 4, 1))]
    stock = timed([partial(F.grouped_mm, rows, own, offs=offs) for own in fewer for offs in ends])
    used = len(routes[-1].unique())
    matrix = Quantised.of(floats[:used].flatten(0, 1), stack.form.format, False)
    few = torch.randn(round(len(rows) / used), depth)
    numbers = *matrix.form.numbers(), 0
    matrices = [matrix.packed.clone() for _ in range(repeats * len(routes))]
    dense = timed([partial(linear, few, packed, None, *numbers) for packed in matrices])
    share = repeats / len(fewer)
    return Benchmark(
        Contender("opforge", ours, answer=lambda: ours().flatten(0, 1)[order]),
        [
            Contender("stock", stock, share=share),
            Contender("our float32", stock, accelerate, share=share),
            Contender("our dense product", dense, answers_alike=False),
        ],
        stock,
        flops=2 * rows.numel() * columns * (tokens > 1),
        read_bytes=repeats * stack.packed.nbytes * (tokens == 1),
        tolerance=_QUANTISED_ERRORS[weights] / LIMITS[torch.float32],
    )


def _move(shape: tuple[int, ...], dtype: torch.dtype, permutes: bool, trains: bool) -> Benchmark:
    """Builds a case of the kernel of `npu_moe_token_permute` or its inverse, on CPU tensors."""
    tokens, copies, width = shape
    experts = torch.rand(tokens, 64).topk(copies).indices
    positions = experts.flatten().argsort(stable=True).argsort().int().view(tokens, copies)
    few, many, weights = random(
        (tokens, width), (tokens * copies, width), (tokens, copies), dtype=dtype
    )
    functions: Any
    if permutes:
        functions = (
            lambda x: _experts.permute(x, experts, len(many))[0],
            lambda x: x.index_select(0, experts.flatten().argsort(stable=True) // copies),
        )
    else:
        functions = (
            lambda x, w: _experts.unpermute(x, positions, w),
            lambda x, w: (x[positions] * w[..., None]).sum(1),
        )
    inputs = [few] if permutes else [many, weights]
    moved = few.nbytes + many.nbytes * (1 + (trains and not permutes))
    benchmark = beside_eager(*functions, *inputs, moved_bytes=moved)
    if not trains:
        return benchmark
    leaves = [x.requires_grad_() for x in inputs]
    grad = many if permutes else few
    ours, eager = (
        partial(torch.autograd.grad, move(*leaves), leaves, grad, True) for move in functions
    )
    return replace(
        benchmark,
        ours=Contender("opforge", ours),
        peers=[Contender("eager", eager)],
        expected=eager,
    )


def _model(batch: int, length: int) -> Benchmark:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes: Any = {
        "vocab_size": 4096,
        "hidden_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
    }
    model = Qwen3MoeForCausalLM(
        Qwen3MoeConfig(**sizes, num_experts=64, num_experts_per_tok=4, moe_intermediate_size=256)
    )
    tokens = torch.randint(4096, (batch, length))
    return training_benchmark(model, lambda: model(tokens, labels=tokens).loss)


def cases() -> Iterator[Case]:
    for trains, shape, is_transposed in itertools.product((False, True), _PRODUCTS, (False, True)):
        group = "grouped" + "-backward" * trains
        name = f"{shape[0]} of {shape[1]}-{shape[2]} rows, {label(shape[3:])}"
        name += " turned" * is_transposed
        yield Case(group, name, partial(_product, shape, is_transposed, trains))
    for weights, shape in itertools.product(WEIGHT_FORMATS, _QUANTISED):
        name = f"{shape[0]} to {shape[2]} of {shape[1]}, {label(shape[3:])}"
        group = "experts-streamed" if shape[0] == 1 else "experts"
        yield Case(f"{group}-{weights}", name, partial(_quantised, weights, shape))
    for permutes, trains in itertools.product((True, False), (False, True)):
        group = ("permute" if permutes else "unpermute") + "-backward" * trains
        for sizes, dtype in itertools.product(_MOVES, (torch.float32, torch.bfloat16)):
            name = f"{label(sizes)} {str(dtype).removeprefix('torch.')}"
            yield Case(group, name, partial(_move, sizes, dtype, permutes, trains))
    if not pretrained.missing():
        yield Case("experts-model", "Qwen3-MoE of 64 experts 4x128", partial(_model, 4, 128))
