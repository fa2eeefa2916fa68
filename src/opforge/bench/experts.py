"""A mixture of experts: grouped products, moving the tokens, and a whole layer."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..aten import accelerate
from ..ops.rows import _experts
from . import pretrained
from .benchmarks import Benchmark, Case, Contender
from .building import beside_eager, label
from .models import training_benchmark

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
_MOVES = (4096, 8, 2048), (8192, 2, 1024), (2048, 6, 1400)  # tokens, experts of each, width


def _product(shape: tuple[int, ...], is_turned: bool, trains: bool) -> Benchmark:
    """If it `is_turned`, each matrix lies as `nn.Linear`'s does, as in transformers."""
    experts, fewest, most, depth, columns = shape
    sizes = torch.randint(fewest, most + 1, (experts,))
    offs, x = sizes.cumsum(0).int(), torch.randn(int(sizes.sum()), depth)
    weight = (
        torch.randn(experts, columns, depth).mT
        if is_turned
        else torch.randn(experts, depth, columns)
    )
    out, grad = torch.randn(2, len(x), columns)
    parts = [
        it
        for it in zip(x.split(sizes.tolist()), weight, out.split(sizes.tolist()), strict=True)
        if len(it[0])
    ]

    def loop() -> Tensor:
        for rows, matrix, result in parts:
            torch.mm(rows, matrix, out=result)
        return out

    run: Any = partial(F.grouped_mm, x, weight, offs=offs)
    if trains:
        leaves = [each.detach().requires_grad_() for each in (x, weight)]
        run = partial(torch.autograd.grad, F.grouped_mm(*leaves, offs=offs), leaves, grad, True)
    peers = [Contender("stock", run), *[Contender("a loop of mm", loop)] * (not trains)]
    return Benchmark(
        Contender("opforge", run, accelerate),
        peers,
        run,
        flops=2 * (1 + trains) * x.numel() * columns,
    )


def _move(shape: tuple[int, ...], dtype: torch.dtype, permutes: bool, trains: bool) -> Benchmark:
    """These are the kernels of `npu_moe_token_permute` and its inverse, on CPU tensors."""
    tokens, copies, width = shape
    experts = torch.rand(tokens, 64).topk(copies).indices
    places = experts.flatten().argsort(stable=True).argsort().int().view(tokens, copies)
    few, many, weights = (
        torch.randn(each).to(dtype)
        for each in ((tokens, width), (tokens * copies, width), places.shape)
    )
    functions: Any = (
        (
            lambda x: _experts.permute(x, experts, len(many))[0],
            lambda x: x.index_select(0, experts.flatten().argsort(stable=True) // copies),
        )
        if permutes
        else (
            lambda x, w: _experts.unpermute(x, places, w),
            lambda x, w: (x[places] * w[..., None]).sum(1),
        )
    )
    inputs, moved = (
        [few] if permutes else [many, weights],
        few.nbytes + many.nbytes * (1 + (trains and not permutes)),
    )
    benchmark = beside_eager(*functions, *inputs, moved_bytes=moved)
    if not trains:
        return benchmark
    leaves, grad = [each.requires_grad_() for each in inputs], many if permutes else few
    ours, eager = (
        partial(torch.autograd.grad, each(*leaves), leaves, grad, True) for each in functions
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
    for trains, shape, is_turned in itertools.product((False, True), _PRODUCTS, (False, True)):
        name = (
            f"{shape[0]} of {shape[1]}-{shape[2]} rows, {label(shape[3:])}{' turned' * is_turned}"
        )
        yield Case(
            "grouped" + "-backward" * trains, name, partial(_product, shape, is_turned, trains)
        )
    for permutes, trains in itertools.product((True, False), (False, True)):
        group = ("permute" if permutes else "unpermute") + "-backward" * trains
        for sizes, dtype in itertools.product(_MOVES, (torch.float32, torch.bfloat16)):
            yield Case(
                group,
                f"{label(sizes)} {str(dtype)[6:]}",
                partial(_move, sizes, dtype, permutes, trains),
            )
    if not pretrained.missing():
        yield Case("experts-model", "Qwen3-MoE of 64 experts 4x128", partial(_model, 4, 128))
