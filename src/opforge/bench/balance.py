"""How evenly the plans of whole models would load a server's threads.

A step is planned for many threads, and the instructions of each part of each launch are counted. A
launch lasts as long as its busiest thread, with tasks claimed in order. So this shows the work, and
leaves out what only a server can show: shared bandwidth, and the cost of waiting.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import load
from . import checkpoints, exporting, pretrained, vision
from .benchmarks import Benchmark, Case, Contender, wrong_answers
from .building import inferring
from .counting import counting, log
from .models import DEEP_ERROR

GROUP = "balance"
_THREAD_COUNTS = 16, 64
_BERT = "google-bert/bert-base-uncased"


def _measure(case: Case, threads: int) -> dict[str, Any]:
    with counting(threads):
        benchmark = case.build()
        wrong = wrong_answers(benchmark)  # which also prepares the weights
        log.clear()
        benchmark.ours.run()
    total = sum(sum(counted.instructions) for counted in log)
    idle: Counter[str] = Counter()
    for counted in log:
        idle[counted.launch.code.name] += threads * counted.busiest - sum(counted.instructions)
    return {
        "label": case.label,
        "threads": threads,
        "instructions": total,
        "over_mean": 1 + idle.total() / total,
        "idle_shares": {name: count / total for name, count in idle.most_common(3)},
        "wrong": wrong,
    }


def compare(group: Sequence[Case], counts: Sequence[int] | None) -> Iterator[dict[str, Any]]:
    """Prints a table of this module's cases, and yields its rows."""
    line = "{:48}{:>8}{:>14}{:>11}  {}"
    titles = "threads", "instructions", "over mean", "where threads idle"
    print("\n" + line.format(f"{GROUP}: the busiest thread's work", *titles))
    for case in group:
        for threads in counts or _THREAD_COUNTS:
            row = _measure(case, threads)
            idle = ", ".join(f"{name} {share:.0%}" for name, share in row["idle_shares"].items())
            cells = f"{row['instructions']:.3g}", f"{row['over_mean']:.2f}"
            remark = "WRONG ANSWER" if row["wrong"] else idle
            print(line.format(f"  {case.label}", threads, *cells, remark), flush=True)
            yield row


def _loaded(part: exporting.Part, *inputs: Tensor) -> Benchmark:
    program = load(torch.export.export(part.eval(), inputs))
    ours = Contender("opforge", partial(program, *inputs))
    return Benchmark(ours, [], inferring(part, *inputs), tolerance=DEEP_ERROR)


def _bert(batch: int, length: int) -> Benchmark:
    model = pretrained.load(_BERT, "")
    part = exporting.Part(model, lambda model, tokens: model(tokens).last_hidden_state)
    return _loaded(part, pretrained.text(_BERT, batch, length))


def _resnet(batch: int) -> Benchmark:
    model = pretrained.load("microsoft/resnet-50", "ImageClassification")
    return _loaded(exporting.Part(model, vision.logits), torch.randn(batch, 3, 224, 224))


class _LastStep:
    """A streamer that leaves in the log only the launches of the last of so many tokens."""

    def __init__(self, tokens: int) -> None:
        self._left = tokens  # the prompt comes first

    def put(self, tokens: object) -> None:
        if self._left:
            log.clear()
        self._left -= 1

    def end(self) -> None:
        pass


def _llama(size: str, context: int) -> Benchmark:
    """Builds a step of decoding, which must go on with the words that the prompt repeats."""
    name = pretrained.SMOLLM[size]
    model = checkpoints.load(name, "CausalLM", "int8")
    cycle = pretrained.text(name, 1, 16)
    text = cycle.repeat(1, context // 16)
    cache = None

    def decode(count: int) -> Tensor:
        nonlocal text, cache
        found = model.generate(
            text,
            attention_mask=torch.ones_like(text),
            cache=cache,
            streamer=_LastStep(count),
            max_new_tokens=count,
            do_sample=False,
            return_dict_in_generate=True,
        )
        text, cache = found.sequences, found.cache
        return text[:, -count:].float()

    ours = Contender("opforge", partial(decode, 4), answer=partial(decode, 12))
    return Benchmark(ours, [], cycle[:, :12].float)


def cases() -> Iterator[Case]:
    if pretrained.missing():
        return
    for size in pretrained.SMOLLM:
        yield Case(GROUP, f"SmolLM2-{size} int8, a token after 512", partial(_llama, size, 512))
    for batch in 1, 8:
        yield Case(GROUP, f"BERT-base {batch}x128", partial(_bert, batch, 128))
    for batch in 1, 8:
        yield Case(GROUP, f"ResNet-50 B{batch}", partial(_resnet, batch))
