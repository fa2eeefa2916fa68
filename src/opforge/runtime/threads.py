"""How many threads may work together, given forks and a container's limits.

`import opforge` imports this, since a fork may come long before the first kernel.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath

import torch

# With any of these an OpenMP runtime pins the calling thread, whose affinity then says nothing
# about the rest of the team.
_PINNING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"

# Held while a back end is imported or a kernel is built. A fork waits for it, since the child
# would find the locks of Python's importer and of LLVM taken by a thread that it does not have.
build_lock = threading.RLock()

# A forked child inherits the records of torch's pool but not its threads, and GNU's OpenMP runtime
# would wait for those for ever.
has_workers = True


def _enter_child() -> None:
    global has_workers
    has_workers = False
    build_lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=build_lock.acquire, after_in_parent=build_lock.release, after_in_child=_enter_child
    )


def max_threads() -> int:
    return torch.get_num_threads() if has_workers else 1


def max_barrier_threads() -> int:
    """Returns how many threads can run at the same time, as those that share a barrier must."""
    return min(max_threads(), usable_cores()) if runs_teams_at_once() else 1


class _Planning(threading.local):
    is_pool_awake = False


planning = _Planning()


@contextmanager
def planning_for_pool(is_awake: bool) -> Iterator[None]:
    """Tells this thread's planners whether their launches will run in a region that is open."""
    before = planning.is_pool_awake
    planning.is_pool_awake = is_awake
    try:
        yield
    finally:
        planning.is_pool_awake = before


@cache
def runs_teams_at_once() -> bool:
    """Says whether all of a launch's threads start together, as they do with OpenMP.

    Torch's other pool is a queue, where a task may wait for another's end.
    """
    return "parallel backend: OpenMP" in torch.__config__.parallel_info()


@cache
def usable_cores() -> int:
    """Returns how many cores this process may run on, or fewer if its CPU quota is less."""
    is_pinned = any(os.environ.get(name) for name in _PINNING_VARIABLES)
    has_affinity = hasattr(os, "sched_getaffinity") and not is_pinned
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(math.floor(min(cores, cpu_quota())), 1)


def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """Returns the tightest quota, in cores, of a process's control groups and their ancestors."""
    quota = math.inf
    with suppress(OSError, ValueError):
        for group in _control_groups(process):
            for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # v2, then v1
                with suppress(OSError, ValueError):  # no limit is "max" in v2, and -1 in v1
                    text = " ".join((group / name).read_text() for name in files)
                    allowed, period = map(int, text.split())
                    if allowed > 0 and period > 0:
                        quota = min(quota, allowed / period)
    return quota


def _control_groups(process: Path) -> Iterator[Path]:
    """Yields the folders of the groups that may limit CPU time. See cgroups(7) and proc(5)."""
    paths = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if own := paths.get(filesystem.partition(" ")[0]):
            root, folder = mount.split()[3:5]  # a container may have only its own group mounted
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, group) for group in (below, *below.parents))
