"""`opforge bench`: every operator beside its peers, on this machine."""

import dataclasses
import itertools
import json
import re
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import torch

from .. import machine
from ..errors import UsageError
from . import gru, operators, report, runtimes
from .peak import peak_contender
from .races import Case, best_seconds, wrong_answers


def _select(pattern: str) -> list[Case]:
    try:
        matches = re.compile(pattern).search
    except re.error as error:
        raise UsageError(f"bad pattern {pattern!r}: {error}") from None
    cases = [case for case in (*operators.cases(), *gru.cases()) if matches(case.name)]
    if not cases:
        raise UsageError(f"no case matches {pattern!r}; --list shows their names")
    return cases


def _measure(case: Case, threads: int, rounds: int) -> report.Result:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    race = case.build()
    wrong = wrong_answers(race)
    # The peak takes turns too, since clock speed and neighbours change it from minute to minute.
    peak = [peak_contender(race.flops)] if race.flops else []
    seconds = best_seconds([race.ours, *race.peers, *peak], rounds)
    ours = seconds.pop(race.ours.name)
    share = seconds.pop(peak[0].name) / ours if peak else None
    return report.Result(case.group, case.label, threads, ours, seconds, share, wrong)


def main(arguments: Namespace) -> int:
    cases = _select(arguments.pattern)
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return 0
    if arguments.chart and find_spec("matplotlib") is None:
        raise UsageError("--chart needs matplotlib, which the bench extra installs")
    for path in filter(None, (arguments.json, arguments.chart)):
        if not Path(path).parent.is_dir():
            raise UsageError(f"no such folder: {Path(path).parent}")
    facts = machine.describe()
    if absent := runtimes.missing():
        facts["absent peers"] = f"{', '.join(absent)} (the bench extra installs them)"
    machine.show(facts)
    print("\nThe columns to the right give our speed-up over each peer.")

    results = []
    thread_counts = arguments.threads or sorted({1, torch.get_num_threads()})
    for _, members in itertools.groupby(cases, lambda case: case.group):
        group = list(members)
        for threads in thread_counts:
            for case in group:
                results.append(result := _measure(case, threads, arguments.rounds))
                if case is group[0]:
                    print(report.heading(result))
                print(report.row(result), flush=True)
            for line in report.summary(results[-len(group) :]):
                print(line)

    if arguments.json:
        rows = [dataclasses.asdict(result) for result in results]
        Path(arguments.json).write_text(json.dumps({"machine": facts, "results": rows}, indent=1))
    if arguments.chart:
        report.draw(results, f"opforge on {facts['cpu']}", arguments.chart)
    return 1 if any(result.wrong for result in results) else 0
