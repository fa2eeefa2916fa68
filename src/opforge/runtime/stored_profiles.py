"""The files in which `opforge tune` keeps what it has measured, one for each machine.

A file is a JSON object with the `version` of its format, the `machine` and the `release` that it
holds for, the `instruction_set` and its `tuning`, the `standings` for each number of threads, and a
`checksum` of all those. No other machine or release uses it, since either may change any timing.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch

from .cpu_profile import STANDING_TABLES, Profile, Standing
from .folders import cache_directory
from .release import __version__

VERSION = 1
BUILT_IN = "built-in"  # as the value of OPFORGE_PROFILE, this turns stored profiles off

# The numbers in a tuning that are measured, each with the values that planners can take.
_RANGES = {"kc": range(64, 1025), "l2_eighths": range(1, 9), "wake_work": range(1, 1 << 40)}
TUNED_FIELDS = "fast_kinds", "avoided", "streams", *_RANGES

Standings = Mapping[str, Mapping[str, Standing]]  # by table, and then by class of shapes


class SetAside(Exception):
    """A file cannot be used. The message ends a sentence about it, such as "is damaged"."""


class Measurements(NamedTuple):
    """The contents of a file."""

    machine: Mapping[str, str]
    release: Mapping[str, str]
    instruction_set: str
    tuning: Mapping[str, Any]  # the `TUNED_FIELDS`
    standings: Mapping[int, Standings]  # by the number of threads

    def tuned(self, profile: Profile) -> Profile:
        """Returns the profile with this tuning, which holds for any number of threads."""
        tunings = {
            key: own._replace(**self.tuning) if key.split()[0] == self.instruction_set else own
            for key, own in profile.tunings.items()
        }
        return profile._replace(tunings=tunings)


def this_release() -> dict[str, str]:
    return {"opforge": __version__, "torch": str(torch.__version__)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def path_for(machine: Mapping[str, str]) -> Path | None:
    """Returns where this machine's file belongs, or None if the user has turned such files off."""
    if chosen := os.environ.get("OPFORGE_PROFILE"):
        return None if chosen == BUILT_IN else Path(chosen).expanduser()
    return cache_directory() / "profiles" / f"{_digest(machine)}.json"


def _drafts(path: Path) -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder beside the file, and makes the folders that lead there."""
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # as the kernel cache needs
    path.parent.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=path.parent, prefix=".")


def check_writable(path: Path) -> None:
    """Raises now the `OSError` that `write` would raise later."""
    _drafts(path).cleanup()


def may_replace(path: Path) -> bool:
    """Says whether a file is empty or ours, by its place or else by its first key."""
    if not os.environ.get("OPFORGE_PROFILE"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(100)
    return not start or start.lstrip(b"{ \r\n").startswith(b'"checksum"')


def write(measurements: Measurements, path: Path) -> None:
    standings = {str(threads): own for threads, own in measurements.standings.items()}
    contents = {"version": VERSION, **measurements._asdict(), "standings": standings}
    text = json.dumps({**contents, "checksum": _digest(contents)}, indent=1, sort_keys=True)
    with _drafts(path) as drafts:
        draft = Path(drafts, path.name)
        draft.write_text(text + "\n")
        draft.replace(path)  # at once, so that a process that starts now reads a whole file


def _is_sound(found: Measurements) -> bool:
    tables = [table for own in found.standings.values() for table in own.values()]
    return (
        found.tuning.keys() == set(TUNED_FIELDS)
        and all(type(found.tuning[name]) is int for name in _RANGES)
        and all(found.tuning[name] in allowed for name, allowed in _RANGES.items())
        and all(own.keys() == set(STANDING_TABLES) for own in found.standings.values())
        and all(set(table.values()) <= set(get_args(Standing)) for table in tables)
    )


def read(path: Path) -> Measurements:
    """Returns a file's contents, whatever machine and release they are for."""
    try:
        contents = json.loads(path.read_bytes())
        if contents["version"] != VERSION:
            raise SetAside("is from another release of opforge")
        if contents.pop("checksum") == _digest(contents):
            del contents["version"]
            machine, release, name, tuning, standings = Measurements(**contents)
            tuning = {
                **tuning,
                "fast_kinds": {kind: tuple(needs) for kind, needs in tuning["fast_kinds"].items()},
                "avoided": tuple(tuning["avoided"]),
            }
            by_threads = {int(threads): own for threads, own in standings.items()}
            found = Measurements(dict(machine), dict(release), str(name), tuning, by_threads)
            if _is_sound(found):
                return found
    except FileNotFoundError:
        raise SetAside("does not exist yet") from None
    except OSError as error:
        raise SetAside(f"cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise SetAside("is damaged, or was edited")


def read_for(machine: Mapping[str, str], path: Path) -> Measurements:
    """Returns a file's contents, if they hold for this machine and this release."""
    found = read(path)
    for own, stored, problem in (
        (machine, found.machine, "was made for another machine"),
        (this_release(), found.release, "is from another release"),
    ):
        for name, value in own.items():
            if stored.get(name) != value:
                raise SetAside(f"{problem} ({name}: {stored.get(name)} there, {value} here)")
    return found


def candidate_for(machine: Mapping[str, str]) -> Path | None:
    """Returns this machine's file, or else any that the user may have expected it to use."""
    try:
        path = path_for(machine)
        if path is None or path.exists() or os.environ.get("OPFORGE_PROFILE"):
            return path
        return min(path.parent.glob("*.json"), default=None)
    except (OSError, RuntimeError):  # the kernel cache reports a folder that cannot be used
        return None
