"""`opforge bench`: every operator beside its peers, on this machine."""

import dataclasses
import itertools
import json
import re
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..bench import (
    attention,
    balance,
    blocks,
    building,
    chat,
    ctranslate,
    experts,
    exported,
    finetuning,
    footprint,
    generation,
    gpu,
    gru,
    inference,
    limits,
    linear,
    llama,
    loading,
    lstm,
    models,
    npu,
    pointwise,
    pretrained,
    quantised,
    report,
    rows,
    runtimes,
    small_models,
    speech,
    starting,
    sweeps,
    translation,
    vision,
)
from ..bench.benchmarks import Case, best_seconds, is_declined, losses, wrong_answers
from . import machine
from .errors import UsageError

_CPU_SUITES = (
    *(rows, pointwise, attention, linear, quantised, gru, lstm, sweeps),
    *(small_models, models, pretrained, inference, chat, vision, experts, npu),
    *(exported, blocks, finetuning, generation, starting, translation, speech, loading),
    *(footprint, balance),
)
# These groups print tables of their own, whose rows have this name in the JSON.
_TABLES = {
    footprint.GROUP: ("footprints", footprint.compare),
    balance.GROUP: ("balances", balance.compare),
}


def _select(pattern: str, device: str) -> list[Case]:
    try:
        matches = re.compile(pattern).search
    except re.error as error:
        raise UsageError(f"bad pattern {pattern!r}: {error}") from None
    suites = (gpu,) if device == "cuda" else _CPU_SUITES
    cases = [case for suite in suites for case in suite.cases() if matches(case.name)]
    if not cases:
        raise UsageError(f"no case matches {pattern!r}; --list shows their names")
    return cases


def _measure(case: Case, threads: int, rounds: int) -> report.Measurement:
    if case.group.startswith(loading.GROUP):
        return loading.measure(case, threads)
    if case.group == finetuning.GROUP:
        return finetuning.measure(case, threads)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    benchmark = case.build()
    lost = losses(benchmark)
    if lost:
        wrong = [name for loss, own in lost.items() for name in own if not own[name] <= loss.limit]
    else:
        wrong = wrong_answers(benchmark)
    # The limits take turns too, since clock speed and neighbours change them by the minute.
    yardsticks = [*limits.contenders(benchmark), *footprint.unpooled(benchmark)]
    seconds = best_seconds(
        [benchmark.ours, *benchmark.peers, *yardsticks], rounds, benchmark.device
    )
    ours = seconds.pop(benchmark.ours.name)
    over_ours = {mark.name: seconds.pop(mark.name) / ours for mark in yardsticks}
    return report.Measurement(
        group=case.group,
        label=case.label,
        threads=threads,
        seconds=ours,
        peer_seconds=seconds,
        share_of_peak=over_ours.get("peak"),
        wrong=wrong,
        share_of_bandwidth=over_ours.get("bandwidth"),
        pool_gain=over_ours.get(footprint.UNPOOLED),
        memory_ratio=footprint.peak_ratio(benchmark),
        losses={loss.name: values for loss, values in lost.items()},
        is_declined=is_declined(benchmark),
    )


def _absent_peers() -> str:
    absent = [f"{name} (in the bench extra)" for name in runtimes.missing() + pretrained.missing()]
    if not llama.is_installed():
        absent.append("llama.cpp (pip install gguf llama-cpp-python, which compiles it)")
    if not ctranslate.is_installed():
        absent.append("ctranslate2 (in the bench extra)")
    if not speech.recordings():
        absent.append(speech.ABSENT)
    if not building.can_compile():
        absent.append("torch.compile (it needs a C++ compiler)")
    return ", ".join(absent)


def main(arguments: Namespace) -> int:
    cases = _select(arguments.pattern, arguments.device)
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return 0
    if arguments.chart and find_spec("matplotlib") is None:
        raise UsageError("--chart needs matplotlib, which the bench extra installs")
    for path in filter(None, (arguments.json, arguments.chart)):
        if not Path(path).parent.is_dir():
            raise UsageError(f"no such folder: {Path(path).parent}")
    facts = machine.describe(arguments.device)
    thread_counts = {torch.get_num_threads()}
    if arguments.device == "cpu":
        if (status := machine.run_again_with_torch_held(arguments.argv)) is not None:
            return status
        facts["torch runs"] = torch.backends.cpu.get_cpu_capability()
        if absent := _absent_peers():
            facts["absent"] = absent
        thread_counts.add(1)
    machine.show(facts)
    print("\nThe columns to the right give our speed-up over each peer.")

    results = []
    tables: dict[str, list[dict[str, Any]]] = {name: [] for name, _ in _TABLES.values()}
    for _, members in itertools.groupby(cases, lambda case: case.group):
        group = list(members)
        if group[0].group in _TABLES:
            name, compare = _TABLES[group[0].group]
            tables[name] = list(compare(group, arguments.threads))
            continue
        for threads in arguments.threads or sorted(thread_counts):
            for case in group:
                result = _measure(case, threads, arguments.rounds)
                results.append(result)
                if case is group[0]:
                    print(report.heading(result))
                print(report.row(result), flush=True)
            for line in report.summary(results[-len(group) :]):
                print(line)

    if arguments.json:
        fields = [dataclasses.asdict(result) for result in results]
        record = {"machine": facts, "results": fields, **tables}
        Path(arguments.json).write_text(json.dumps(record, indent=1))
    if arguments.chart and results:
        report.draw(results, f"opforge on {facts.get('cpu') or facts['gpu']}", arguments.chart)
    is_wrong = [result.wrong for result in results] + [row["wrong"] for row in tables["balances"]]
    return 1 if any(is_wrong) else 0
