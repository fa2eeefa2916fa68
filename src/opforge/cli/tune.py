"""`opforge tune`: measures this machine, and stores the profile that routing then follows."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from .. import jit
from ..nn._progress import progress
from ..runtime import machine as machines
from ..runtime import stored_profiles
from ..runtime.cpu_families import BLANK
from ..runtime.cpu_profile import STANDING_TABLES, Profile, Tuning, standing_of
from ..runtime.memory.system import keep_freed_pages
from ..runtime.stored_profiles import TUNED_FIELDS, Measurements, Standings
from ..tune import kernels, probes, standings
from ..tune.timing import WrongAnswer, is_loaded
from . import machine
from .errors import UsageError

_BUSY = (
    "Other programs, or a CPU quota, are taking turns on these cores, so nothing was stored. "
    "Try again when the machine is idle, or with fewer --threads."
)


class _TooNoisy(Exception):
    """Most of the timings say nothing."""


def _path() -> Path:
    try:
        path = stored_profiles.path_for(machines.identity())
    except RuntimeError as error:
        raise UsageError(f"{error} Set OPFORGE_CACHE_DIR to a folder of your own.") from None
    if path is None:
        raise UsageError(f"OPFORGE_PROFILE={stored_profiles.BUILT_IN} turns stored profiles off")
    return path


def _reset(path: Path) -> int:
    if not path.exists():
        print(f"There is no stored profile at {path}.")
        return 0
    _refuse_foreign_file(path)
    path.unlink()
    print(f"Deleted {path}. The built-in profile decides again.")
    return 0


def _refuse_foreign_file(path: Path) -> None:
    """Raises if OPFORGE_PROFILE names something of the user's, which must not be replaced."""
    if path.exists() and not stored_profiles.may_replace(path):
        raise UsageError(f"{path} is not a profile of opforge's; delete it or choose another file")


def _tuned_kernels(start: Tuning, bar: Any) -> Tuning:
    tuning = start
    for step in kernels.STEPS:
        torch.manual_seed(0)
        jit.adopt_tuning(tuning := step(tuning))
        bar.update()
    return tuning


def _tuning_lines(before: Tuning, after: Tuning) -> Iterator[str]:
    def facts(tuning: Tuning) -> dict[str, object]:
        kinds = [
            kind for kind, needs in tuning.fast_kinds.items() if all(map(jit.target().has, needs))
        ]
        return {
            "kinds that beat float32": ", ".join(sorted(kinds)) or "none",
            "instructions that are avoided": ", ".join(tuning.avoided) or "none",
            "depth of a block": tuning.kc,
            "share of L2 for a block": f"{tuning.l2_eighths}/8",
            "large results bypass the caches": "yes" if tuning.streams else "no",
            "multiply-adds that repay waking two threads": tuning.wake_work,
        }

    yield "\nKernels"
    for (name, old), new in zip(facts(before).items(), facts(after).values(), strict=True):
        yield f"  {name + ':':46}{new}" + f" (was {old})" * (old != new)


def _judged(start: Profile, outcomes: Sequence[standings.Outcome]) -> tuple[Standings, list[str]]:
    """Returns the tables with each clear verdict in place, and the lines that report on them."""
    tables = {table: dict(getattr(start, table)) for table in STANDING_TABLES}
    groups = standings.by_class(outcomes)
    lines = []
    noisy = 0
    for (table, shape_class), own in groups.items():
        old = standing_of(getattr(start, table), shape_class)
        was_ours = standings.takes(start, table, shape_class)
        new = standings.verdict(shape_class, own, was_ours)
        tables[table][shape_class] = new or old
        noisy += new is None
        if new and (new == "faster") != was_ours:
            ratios = [outcome.estimate.middle for outcome in own]
            figures = f"{geometric_mean(ratios):6.2f}x{min(ratios):7.2f}x"
            owner = "opforge" if new == "faster" else "PyTorch"
            lines.append(f"  {table[:-1] + ', ' + shape_class:76}{figures}  now {owner}")
    if 2 * noisy > len(groups):
        raise _TooNoisy
    summary = f"{len(groups)} classes of shapes were timed, and {len(lines)} changed sides."
    if noisy:
        summary += f" Noise left {noisy} open, which keep their built-in verdicts."
    heading = [f"  {'speed-up over PyTorch':76}{'mean':>7}{'worst':>8}"] if lines else []
    return tables, [*heading, *lines, summary]


def _timing_lines(outcomes: Sequence[standings.Outcome]) -> Iterator[str]:
    for outcome in sorted(outcomes, key=lambda own: (own.probe.table, own.shape_class)):
        if outcome.ratios:
            low, middle, high = outcome.estimate
            figures = f"{middle:6.2f}x ({low:.2f} to {high:.2f})"
            yield f"  {outcome.shape_class:66} {outcome.probe.name:40}{figures}"


def _measured(arguments: Namespace) -> tuple[Tuning, dict[int, Standings], list[str]]:
    """Returns the tuning, the standings for each number of threads, and the lines of the report."""
    counts = sorted(set(arguments.threads or [torch.get_num_threads()]))
    start = BLANK if arguments.blank else machines.built_in.profile
    timed = probes.all_probes()
    keep_freed_pages()  # or PyTorch's times would depend on what happened to be freed before
    torch.set_num_threads(counts[-1])
    jit.adopt_tuning(built_in := jit.host_tuning(start))
    if all(is_loaded() for _ in range(5)):
        raise _TooNoisy
    found = {}
    with progress(
        "Tuning", len(kernels.STEPS) + len(counts) * len(timed), "shapes", at_once=True
    ) as bar:
        tuning = _tuned_kernels(built_in, bar)
        lines = list(_tuning_lines(built_in, tuning))
        for threads in counts:
            torch.set_num_threads(threads)
            outcomes = standings.measure(timed, start, bar)
            found[threads], changes = _judged(start, outcomes)
            lines.append(f"\nRouting with {threads} thread{'s' * (threads > 1)}")
            lines += [*(_timing_lines(outcomes) if arguments.verbose else ()), *changes]
    return tuning, found, lines


def _store(tuning: Tuning, found: dict[int, Standings], path: Path) -> None:
    """Writes the file, and keeps what it has on other numbers of threads."""
    identity = machines.identity()
    with suppress(stored_profiles.SetAside):
        found = {**stored_profiles.read_for(identity, path).standings, **found}
    fields = {name: getattr(tuning, name) for name in TUNED_FIELDS}
    release = stored_profiles.this_release()
    stored_profiles.write(Measurements(identity, release, jit.target().name, fields, found), path)


def main(arguments: Namespace) -> int:
    path = _path()
    try:
        if arguments.reset:
            return _reset(path)
        machines.current = machines.built_in  # which the changes are counted from
        facts = machine.describe()
        if (status := machine.run_again_with_torch_held(arguments.argv)) is not None:
            return status
        _refuse_foreign_file(path)
        stored_profiles.check_writable(path)
        if arguments.blank:
            facts["profile"] = "blank"
        if arguments.threads:
            facts["threads"] = " and ".join(map(str, sorted(set(arguments.threads))))
        machine.show(facts)
        tuning, found, lines = _measured(arguments)
        _store(tuning, found, path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    except _TooNoisy:
        print(_BUSY)
        return 1
    except WrongAnswer as error:
        print(
            f"Nothing was stored, since {error}. Please report this, with `opforge check`'s output."
        )
        return 1
    print("\n".join(lines))
    print(f"\nStored in {path}. Programs that start from now on follow it.")
    return 0
