"""The plain `generate()` of flan-t5-small in int8, beside CTranslate2.

Every timed call has sources of a new length. The two sides may choose different words, so a time is
given for each token written. Their word error rates are against float32's translations.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import checkpoints, ctranslate, pretrained, words
from .benchmarks import Benchmark, Case, Contender, Loss

_NAME = "google/flan-t5-small"
_TASK = "Seq2SeqLM"
_MOST_TOKENS = 64
_ERROR_LIMIT = 0.6  # one other word sends the rest of a sentence another way

# The first is the longest, and each call makes it longer by one more "very".
_SENTENCES = (
    "The train to Berlin was very late this morning, so we drank a coffee at the station and read"
    " the newspaper together.",
    "My sister works in a large hospital and often comes home after midnight.",
    "The government wants to build more schools in the north of the country.",
    "We would like to book a room with two beds for three nights.",
    "The price of oil has risen again since the beginning of the year.",
    "Please close the window before you leave the house.",
    "Many people in this city go to work by bicycle, even in the winter.",
    "The children played in the garden while their parents cooked dinner.",
)

_Translate = Callable[[list[str]], list[list[int]]]


def _sources(call: int) -> list[str]:
    first = _SENTENCES[0].replace("very ", "very " * (1 + call))
    return [f"translate English to German: {sentence}" for sentence in (first, *_SENTENCES[1:])]


def _in_transformers(model: Any, tokenizer: Any, beams: int, texts: list[str]) -> list[list[int]]:
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    # CTranslate2 also stops once it has as many whole sentences as beams.
    search = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
    rows = model.generate(**inputs, max_new_tokens=_MOST_TOKENS, **search).tolist()
    ignored = tokenizer.pad_token_id, tokenizer.eos_token_id
    return [[token for token in row if token not in ignored] for row in rows]


def _translated(model: Any, sources: list[list[str]], beams: int) -> list[list[str]]:
    results = model.translate_batch(
        sources,
        max_batch_size=math.ceil(len(sources) / model.num_translators),
        beam_size=beams,
        max_decoding_length=_MOST_TOKENS,
    )
    return [result.hypotheses[0] for result in results]


def _in_ctranslate(server: Any, tokenizer: Any, beams: int, texts: list[str]) -> list[list[int]]:
    sources = [tokenizer.convert_ids_to_tokens(row) for row in tokenizer(texts).input_ids]
    return list(map(tokenizer.convert_tokens_to_ids, server(_translated, sources, beams)))


def _times(translate: _Translate, batch: int) -> Iterator[float]:
    for call in itertools.count(1):
        start = time.perf_counter()
        rows = translate(_sources(call)[:batch])
        yield (time.perf_counter() - start) / sum(map(len, rows))


def _benchmark(beams: int, batch: int) -> Benchmark:
    tokenizer = pretrained.tokenizer(_NAME)
    sources = _sources(0)

    def answer(translate: _Translate) -> Tensor:
        batches = [sources[start : start + batch] for start in range(0, len(sources), batch)]
        rows = [row for texts in batches for row in translate(texts)]
        return words.padded(rows, tokenizer.pad_token_id)

    def contender(name: str, run: Callable[..., list[list[int]]], model: Any) -> Contender:
        translate = partial(run, model, tokenizer, beams)
        timer = _times(translate, batch).__next__
        return Contender(name, timer, answer=partial(answer, translate), times_itself=True)

    def in_float(model: Any) -> Tensor:
        return answer(partial(_in_transformers, model, tokenizer, beams))

    def error_rate(found: Tensor, expected: Tensor) -> float:
        decode = partial(tokenizer.batch_decode, skip_special_tokens=True)
        return words.error_rate(decode(found), decode(expected))

    peers = [
        contender(ctranslate.NAME, _in_ctranslate, ctranslate.Server(_NAME, "Translator", workers))
        for workers in {1, torch.get_num_threads()}
    ]
    return Benchmark(
        contender("opforge", _in_transformers, checkpoints.load(_NAME, _TASK, "int8")),
        peers,
        partial(checkpoints.float_answer, _NAME, _TASK, (sources, beams), in_float),
        losses=[Loss("word error rate against float32", error_rate, _ERROR_LIMIT)],
    )


def cases() -> Iterator[Case]:
    if pretrained.missing() or not ctranslate.is_installed():
        return
    for beams, batch in itertools.product((1, 5), (1, len(_SENTENCES))):
        label = f"flan-t5-small int8, beams {beams}, batch {batch}"
        yield Case("generate-translation", label, partial(_benchmark, beams, batch))
