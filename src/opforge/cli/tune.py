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
from ..runtime import threads as pool
from ..runtime.cpu_families import BLANK
from ..runtime.cpu_profile import STANDING_TABLES, Profile, Tuning, standing_of
from ..runtime.memory.system import keep_freed_pages
from ..runtime.stored_profiles import TUNED_FIELDS, Measurements, Standings
from ..tune import kernels, probes, standings
from ..tune.timing import TooNoisy, WrongAnswer, is_loaded
from . import machine
from .errors import UsageError

_BUSY = (
    "Other programs, or a CPU quota, are taking turns on these cores, so nothing was stored. "
    "Try again when the machine is idle, or with fewer --threads."
)


_KERNEL_STEPS = 10  # on the progress bar: a setting of the kernels takes as long as so many probes
_INTERRUPTED = 130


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
        bar.update(_KERNEL_STEPS)
    return tuning


def _tuning_lines(before: Tuning, after: Tuning) -> Iterator[str]:
    def facts(tuning: Tuning) -> dict[str, object]:
        kinds = [kind for kind in tuning.fast_kinds if tuning.is_fast(kind, jit.target().has)]
        return {
            "formats that are faster than float32": ", ".join(sorted(kinds)) or "none",
            "instructions that are avoided": ", ".join(tuning.avoided) or "none",
            "depth of a block": tuning.kc,
            "share of the L2 cache for a block": f"{tuning.l2_eighths}/8",
            "large results bypass the caches": "yes" if tuning.streams else "no",
            "multiply-adds that repay waking two threads": tuning.wake_work,
        }

    yield "\nKernels"
    for (name, old), new in zip(facts(before).items(), facts(after).values(), strict=True):
        yield f"  {name + ':':46}{new}" + f" (was {old})" * (old != new)


def _judged(start: Profile, groups: standings.Groups) -> tuple[Standings, int]:
    """Returns the tables with each clear verdict in place, and the number of unclear ones."""
    tables = {table: dict(getattr(start, table)) for table in STANDING_TABLES}
    unclear = 0
    for (table, shape_class), own in groups.items():
        verdict = standings.verdict(shape_class, own, standings.takes(start, table, shape_class))
        tables[table][shape_class] = verdict or standing_of(getattr(start, table), shape_class)
        unclear += verdict is None
    if 2 * unclear > len(groups):
        raise TooNoisy
    return tables, unclear


def _routing_lines(tables: Any, groups: standings.Groups) -> Iterator[str]:
    """Yields what we take, and then each class that the built-in profile routes the other way."""
    before = machines.built_in.profile
    after = before._replace(**tables)
    divided = {(table, name.partition(":")[0]) for table, name in groups if ":" in name}
    ratios = {
        key: [outcome.estimate.middle for outcome in own]
        for key, own in groups.items()
        if key not in divided
    }
    for table in STANDING_TABLES:
        timed = [key for key in ratios if key[0] == table]
        gains = [geometric_mean(ratios[key]) for key in timed if standings.takes(after, *key)]
        speed = f", at {geometric_mean(gains):.2f} times PyTorch's speed" if gains else ""
        yield f"  Of {len(timed)} classes of {table}, opforge takes {len(gains)}{speed}."
    changed = [
        key for key in ratios if standings.takes(after, *key) != standings.takes(before, *key)
    ]
    if not changed:
        yield "  The built-in profile routes all of them in the same way."
        return
    yield f"\n  {'Changes from the built-in profile, with our speed-up':76}{'mean':>7}{'worst':>8}"
    for table, shape_class in changed:
        own = ratios[table, shape_class]
        name = "in compiled graphs" if shape_class == "fused" else shape_class
        owner = "opforge" if standings.takes(after, table, shape_class) else "PyTorch"
        yield f"  {f'{table}, {name}':76}{geometric_mean(own):6.2f}x{min(own):7.2f}x  now {owner}"


def _timing_lines(outcomes: Sequence[standings.Outcome]) -> Iterator[str]:
    for outcome in sorted(outcomes, key=lambda own: (own.probe.table, own.shape_class)):
        if outcome.ratios:
            low, middle, high = outcome.estimate
            figures = f"{middle:6.2f}x ({low:.2f} to {high:.2f})"
            yield f"  {outcome.shape_class:66} {outcome.probe.name:40}{figures}"


def _thread_counts(arguments: Namespace) -> list[int]:
    counts = sorted(set(arguments.threads or [torch.get_num_threads()]))
    if counts[-1] > (cores := pool.usable_cores()):
        raise UsageError(
            f"{counts[-1]} threads would take turns on the {cores} cores of this process; "
            f"pass --threads {cores}, and give your programs no more"
        )
    return counts


def _measured(arguments: Namespace) -> tuple[Tuning, dict[int, Standings], list[str]]:
    """Returns the tuning, the standings for each number of threads, and the lines of the report."""
    counts = _thread_counts(arguments)
    start = BLANK if arguments.blank else machines.built_in.profile
    timed = probes.all_probes()
    keep_freed_pages()  # or PyTorch's times would depend on what happened to be freed before
    torch.set_num_threads(counts[-1])
    jit.adopt_tuning(jit.host_tuning(start))
    if sum(is_loaded() for _ in range(9)) > 4:
        raise TooNoisy
    found = {}
    steps = _KERNEL_STEPS * len(kernels.STEPS) + len(counts) * (len(timed) + standings.RETRY_STEPS)
    with progress("Tuning", steps, "steps", at_once=True) as bar:
        tuning = _tuned_kernels(jit.target().tuning, bar)
        lines = list(_tuning_lines(jit.host_tuning(machines.built_in.profile), tuning))
        for threads in counts:
            torch.set_num_threads(threads)
            outcomes = standings.measure(timed, start, bar)
            groups = standings.by_class(outcomes)
            found[threads], unclear = _judged(start, groups)
            lines.append(f"\nRouting with {threads} thread{'s' * (threads > 1)}")
            lines += _timing_lines(outcomes) if arguments.verbose else ()
            lines += _routing_lines(found[threads], groups)
            if unclear:
                lines.append(f"  Noise left {unclear} open, which keep their earlier verdicts.")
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
            if arguments.threads or arguments.blank:
                raise UsageError("--reset deletes the whole profile, and takes no other option")
            return _reset(path)
        machines.current = machines.built_in  # which the changes are counted from
        facts = machine.describe()
        if (status := machine.run_again_with_torch_held(arguments.argv)) is not None:
            return status
        _refuse_foreign_file(path)
        stored_profiles.check_writable(path)
        if arguments.blank:
            facts["profile"] = "blank"
        facts["threads"] = " and ".join(map(str, _thread_counts(arguments)))
        machine.show(facts)
        tuning, found, lines = _measured(arguments)
        _store(tuning, found, path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error})") from None
    except KeyboardInterrupt:
        print("Stopped. Nothing was stored, and any earlier profile is as it was.")
        return _INTERRUPTED
    except TooNoisy:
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
