"""SmolLM2 with quantised weights, beside llama.cpp."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import freeze
from ..aten import accelerate
from . import llama, pretrained
from .benchmarks import Benchmark, Case, Contender
from .building import inferring, through_backend

_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_TOKENS = 128
_SHORT_PROMPT = 8
_NEW_TOKENS = 64
_SCORED_TOKENS = 384

# These are the kinds of work, and the labels of their cases.
_PROMPT = f"prompt of {_PROMPT_TOKENS}"
_GENERATE = f"generate {_NEW_TOKENS}"
_GRAPH = "one token's graph"


class _RememberingBackend:
    """Our back end, which remembers the last call of any of its graphs."""

    def __call__(self, module: Any, inputs: Any) -> Any:
        from ..compile import backend

        run = backend(module, inputs)

        def remembered(*args: Any) -> Any:
            self.last_call = partial(run, *args)
            return run(*args)

        return remembered


def _continuing(model: Any, prompt: Tensor) -> Callable[[], Tensor]:
    """Returns a function that goes on with one text, so that no length repeats, as for a user."""
    state: dict[str, Any] = {"inputs": prompt, "cache": None}
    settings = {"do_sample": False, "eos_token_id": None, "max_new_tokens": _NEW_TOKENS}

    def generate() -> Tensor:
        mask = torch.ones_like(state["inputs"])
        found = model.generate(
            **state, attention_mask=mask, return_dict_in_generate=True, **settings
        )
        state.update(inputs=found.sequences, cache=found.cache)
        return found.sequences

    return inferring(generate)


def _on_llama(kind: str, work: str, prompt: list[int], text: list[int]) -> Iterator[Contender]:
    if not llama.is_installed():
        return
    for flash_attention in False, True:
        peer = llama.Llama(llama.quantised_file(_SMOLLM, kind), flash_attention)
        run: Any = {
            _PROMPT: partial(peer.logits, prompt),
            _GENERATE: partial(peer.generate, [*prompt], _NEW_TOKENS),
            _GRAPH: partial(peer.logits, prompt[:1], _SHORT_PROMPT + _NEW_TOKENS - 2),
        }[work]
        yield Contender(f"llama.cpp {kind}", run, answer=partial(peer.logits, text, rows=len(text)))


def _smollm(weights: str, is_compiled: bool, work: str) -> Benchmark:
    stock = pretrained.load(_SMOLLM, "CausalLM").eval()
    text = pretrained.text(_SMOLLM, 1, _SCORED_TOKENS)
    prompt = text[:, : _PROMPT_TOKENS if work == _PROMPT else _SHORT_PROMPT]
    frozen = freeze(copy.deepcopy(stock), weights)
    backend = _RememberingBackend()
    if is_compiled:
        frozen.forward = through_backend(frozen.forward, backend)

    def contender(name: str, model: Any) -> Contender:
        read_prompt = inferring(lambda: model(prompt, logits_to_keep=1).logits)
        run = read_prompt if work == _PROMPT else _continuing(model, prompt)
        return Contender(name, run, answer=inferring(lambda: model(text).logits[0]))

    ours = contender("opforge", frozen)
    peers = [contender("stock", stock)]
    if not is_compiled:
        ours = replace(ours, context=accelerate)
    elif work == _GRAPH:
        ours.run()
        ours = replace(ours, run=inferring(backend.last_call))
        peers = []
    peers += _on_llama(f"Q{weights[-1]}_0", work, prompt[0].tolist(), text[0].tolist())
    if work == _GENERATE:
        for entrant in ours, *peers:
            entrant.run()  # so that none is timed on the prompt
    expected = inferring(lambda: stock(text).logits[0])
    return Benchmark(ours, peers, expected, losses=[pretrained.DIVERGENCE])


def cases() -> Iterator[Case]:
    if pretrained.missing():
        return
    for weights, work in itertools.product(("int8", "int4"), (_PROMPT, _GENERATE)):
        yield Case(f"eager-SmolLM2-{weights}", work, partial(_smollm, weights, False, work))
    for work in _PROMPT, _GENERATE:
        yield Case("compiled-SmolLM2-int8", work, partial(_smollm, "int8", True, work))
    if llama.is_installed():
        yield Case("graph-SmolLM2-int8", _GRAPH, partial(_smollm, "int8", True, _GRAPH))
