"""The plain `generate()` of a quantised SmolLM2, beside llama.cpp with the same sampling.

Every timed call has a prompt of a new length. Decoding is timed from the first token to the last,
and is given for one step. Each side is checked by its logits while it is made to follow a text.
"""

import inspect
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..dispatch import planning
from . import checkpoints, llama, pretrained
from .benchmarks import Benchmark, Case, Contender, seconds_of
from .pretrained import SMOLLM

Texts = list[list[int]]

# transformers applies this top-k unless it is told not to.
_SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
_TIMED_STEPS = {"135M": 64, "1.7B": 32}
_CHECKED_TOKENS = 16
_SHORT_PROMPT = 30
_TIMED_PROMPT = 512
_LONG_PROMPT = 2000
_SEQUENCES = 8
_BRIEF_CALLS = 8  # in one turn
_CACHED_BYTES = 2  # of each element of a key or a value


class _Clock:
    """A streamer that notes when each step's tokens arrive."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def put(self, tokens: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def seconds_of_a_step(self, steps: int) -> float:
        """Returns the mean over the last `steps`."""
        return (self._times[-1] - self._times[-1 - steps]) / steps


class _Ours:
    """A model of transformers, which is given its last cache if a prompt continues that text."""

    name = "opforge"

    def __init__(self, model: Any) -> None:
        self.model = model
        self._cache = None
        self._cached_texts: Texts = []

    def _generate(self, prompts: Texts, count: int, **options: Any) -> Any:
        rows = [torch.tensor(prompt) for prompt in prompts]
        pad = partial(pad_sequence, batch_first=True, padding_side="left")
        found = self.model.generate(
            pad(rows),
            attention_mask=pad([torch.ones_like(row) for row in rows]),
            cache=self._cache if prompts == self._cached_texts else None,
            max_new_tokens=count,
            eos_token_id=None,
            do_sample=True,
            return_dict_in_generate=True,
            **_SAMPLING,
            **options,
        )
        self._cache = found.cache
        self._cached_texts = found.sequences.tolist()
        return found

    def follow(self, prompts: Texts, continuations: Texts) -> Tensor:
        width = max(map(len, prompts))
        found = self._generate(
            prompts,
            len(continuations[0]),
            prefix_allowed_tokens_fn=lambda row, tokens: [continuations[row][len(tokens) - width]],
            output_logits=True,
        )
        return torch.stack(found.logits, 1)

    def sample(self, prompts: Texts, count: int, clock: _Clock) -> Texts:
        return self._generate(prompts, count, streamer=clock).sequences[:, -count:].tolist()

    def answer_briefly(self, prompt: list[int], count: int = 1) -> None:
        tokens = torch.tensor([prompt])
        mask = torch.ones_like(tokens)
        self.model.generate(tokens, attention_mask=mask, max_new_tokens=count, eos_token_id=None)


class _Theirs:
    """A model in llama.cpp, with the methods of `_Ours`."""

    name = "llama.cpp"

    def __init__(self, model: llama.Llama) -> None:
        self.model = model

    def follow(self, prompts: Texts, continuations: Texts) -> Tensor:
        self.model.read([prompt[:-1] for prompt in prompts])
        steps = [[prompt[-1] for prompt in prompts], *map(list, zip(*continuations, strict=True))]
        return torch.stack([self.model.step(tokens).clone() for tokens in steps[:-1]], 1)

    def sample(self, prompts: Texts, count: int, clock: _Clock) -> Texts:
        steps = []
        for tokens in self.model.sample(prompts, count, _SAMPLING):
            clock.put(tokens)
            steps.append(tokens)
        return [list(row) for row in zip(*steps, strict=True)]

    def answer_briefly(self, prompt: list[int]) -> None:
        self.model.logits(prompt).numpy().argmax()


_Side = _Ours | _Theirs


def _text(name: str) -> list[int]:
    return pretrained.text(name, 1, _LONG_PROMPT + _CHECKED_TOKENS)[0].tolist()


def _peers(name: str, weights: str, sequences: int = 1, known: int = 0) -> list[_Theirs]:
    """Returns llama.cpp without and with flash attention, after `known` tokens of the text."""
    path = llama.quantised_file(name, llama.KINDS[weights])
    peers = []
    for flash_attention in False, True:
        model = llama.Llama(path, flash_attention, sequences=sequences)
        if known:  # it would take minutes in each run
            text = _text(name)[:known]
            file_name = f"{path.stem}-{checkpoints.digest((text, flash_attention))}.cache"
            model.load_cache(pretrained.kept(name, file_name, partial(model.save_cache, text)))
        peers.append(_Theirs(model))
    return peers


def _checked(
    name: str, lengths: range, timers: dict[Any, Callable[[], float]], **options: Any
) -> Benchmark:
    """Builds a benchmark of each side's timer. The check follows prompts of these lengths."""
    text = _text(name)
    prompts = [text[:length] for length in lengths]
    continuations = [text[length : length + _CHECKED_TOKENS] for length in lengths]

    def answer(side: _Side) -> Tensor:
        return side.follow(prompts, continuations).flatten(0, 1)

    def expected() -> Tensor:
        tokens = torch.tensor([text])
        logits = checkpoints.float_answer(name, "CausalLM", text, lambda m: m(tokens).logits[0])
        return torch.cat([logits[length - 1 :][:_CHECKED_TOKENS] for length in lengths])

    ours, *peers = (
        Contender(side.name, timer, answer=partial(answer, side), times_itself=True)
        for side, timer in timers.items()
    )
    return Benchmark(ours, peers, expected, losses=[pretrained.DIVERGENCE], **options)


def _from_the_start(side: _Side, text: list[int], lengths: range, steps: int) -> Iterator[float]:
    """Yields the time of a step after prompts that are each one token longer than the last."""
    for extra in itertools.count(1):
        side.sample([text[: length + extra] for length in lengths], 1 + steps, clock := _Clock())
        yield clock.seconds_of_a_step(steps)


def _going_on(side: _Side, text: list[int], steps: int) -> Iterator[float]:
    """Yields the time of a step in calls that each continue the last, as a chat's do."""
    while True:
        [tokens] = side.sample([text], 1 + steps, clock := _Clock())
        text = text + tokens
        yield clock.seconds_of_a_step(steps)


def _bytes_of_a_step(model: Any, cached_tokens: int) -> int:
    config = model.config
    features = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return model.get_memory_footprint() + cached_tokens * features * _CACHED_BYTES


def _decoding(size: str, weights: str, length: int, sequences: int = 1) -> Benchmark:
    name = SMOLLM[size]
    text = _text(name)
    lengths = range(length, length + sequences)
    ours = _Ours(checkpoints.load(name, "CausalLM", weights))
    if length == _LONG_PROMPT:
        peers = _peers(name, weights, known=length)
        times = partial(_going_on, text=text, steps=_TIMED_STEPS[size])
    else:
        peers = _peers(name, weights, sequences)
        times = partial(_from_the_start, text=text, lengths=lengths, steps=_TIMED_STEPS[size])
    sides: list[_Side] = [ours, *peers]
    timers = {side: times(side).__next__ for side in sides}
    return _checked(name, lengths, timers, read_bytes=_bytes_of_a_step(ours.model, sum(lengths)))


def _prompt(size: str) -> Benchmark:
    """Builds the wait for a first token. The prompts get shorter, to fit in llama.cpp's batch."""
    name = SMOLLM[size]
    text = _text(name)

    def times(side: _Side) -> Iterator[float]:
        for length in range(_TIMED_PROMPT, 0, -1):
            yield seconds_of(side.answer_briefly, text[:length])

    sides: list[_Side] = [_Ours(checkpoints.load(name, "CausalLM", "int8")), *_peers(name, "int8")]
    timers = {side: times(side).__next__ for side in sides}
    return _checked(name, range(_SHORT_PROMPT, _SHORT_PROMPT + 1), timers)


def _brief(count: int) -> Benchmark:
    """Builds a call that makes `count` tokens, beside the same model on transformers' own loop."""
    from transformers import GenerationMixin

    name = SMOLLM["135M"]
    text = _text(name)
    ours = _Ours(checkpoints.load(name, "CausalLM", "int8"))
    stock = _Ours(ours.model)
    stock.name = "stock loop"

    def mean_seconds() -> float:
        planning.forget()  # or one side would find the other's plans
        lengths = range(_SHORT_PROMPT, _SHORT_PROMPT + 1 + _BRIEF_CALLS)
        _, *seconds = (seconds_of(ours.answer_briefly, text[:length], count) for length in lengths)
        return sum(seconds) / len(seconds)

    timers = dict.fromkeys((ours, stock), mean_seconds)
    benchmark = _checked(name, range(_SHORT_PROMPT, _SHORT_PROMPT + 1), timers)
    stock_loop = inspect.unwrap(GenerationMixin._sample)
    context = partial(mock.patch.object, GenerationMixin, "_sample", stock_loop)
    return replace(benchmark, peers=[replace(benchmark.peers[0], context=context)])


def cases() -> Iterator[Case]:
    if pretrained.missing():
        return
    if llama.is_installed():
        for setting in itertools.product(SMOLLM, llama.KINDS, (_SHORT_PROMPT, _LONG_PROMPT)):
            label = "SmolLM2-{} {} after {}".format(*setting)
            yield Case("generate-sampling", label, partial(_decoding, *setting))
        for size in SMOLLM:
            build = partial(_decoding, size, "int8", _SHORT_PROMPT, _SEQUENCES)
            yield Case("generate-batch", f"SmolLM2-{size} int8, {_SEQUENCES} sequences", build)
        for size in SMOLLM:
            label = f"SmolLM2-{size} int8, {_TIMED_PROMPT} tokens"
            yield Case("generate-prompt", label, partial(_prompt, size))
    for count, label in (1, "one token"), (2, "two tokens"):
        yield Case("generate-brief", f"SmolLM2-135M int8, {label}", partial(_brief, count))
