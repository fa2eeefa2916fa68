"""The forward pass of SmolLM2 with quantised weights on a prompt, beside llama.cpp."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from .. import freeze
from ..aten import accelerate
from . import llama, pretrained
from .benchmarks import Benchmark, Case, Contender
from .building import inferring, through_backend
from .pretrained import SMOLLM

_PROMPT_TOKENS = 128
_SCORED_TOKENS = 384


def _on_llama(kind: str, text: list[int]) -> Iterator[Contender]:
    if not llama.is_installed():
        return
    for flash_attention in False, True:
        peer = llama.Llama(llama.quantised_file(SMOLLM["135M"], kind), flash_attention)
        run = partial(peer.logits, text[:_PROMPT_TOKENS])
        yield Contender(f"llama.cpp {kind}", run, answer=partial(peer.logits, text, rows=len(text)))


def _smollm(weights: str, is_compiled: bool) -> Benchmark:
    stock = pretrained.load(SMOLLM["135M"], "CausalLM").eval()
    text = pretrained.text(SMOLLM["135M"], 1, _SCORED_TOKENS)
    frozen = freeze(copy.deepcopy(stock), weights)
    if is_compiled:
        frozen.forward = through_backend(frozen.forward)

    def contender(name: str, model: Any) -> Contender:
        run = inferring(lambda: model(text[:, :_PROMPT_TOKENS], logits_to_keep=1).logits)
        return Contender(name, run, answer=inferring(lambda: model(text).logits[0]))

    ours = contender("opforge", frozen)
    if not is_compiled:
        ours = replace(ours, context=accelerate)
    peers = [contender("stock", stock), *_on_llama(llama.KINDS[weights], text[0].tolist())]
    expected = inferring(lambda: stock(text).logits[0])
    return Benchmark(ours, peers, expected, losses=[pretrained.DIVERGENCE])


def cases() -> Iterator[Case]:
    if pretrained.missing():
        return
    label = f"prompt of {_PROMPT_TOKENS}"
    for weights in "int8", "int4":
        yield Case(f"eager-SmolLM2-{weights}", label, partial(_smollm, weights, False))
    yield Case("compiled-SmolLM2-int8", label, partial(_smollm, "int8", True))
