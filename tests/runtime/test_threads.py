"""Teams and barriers on whatever torch's pool grants, and the limits of a container."""

import ctypes
import dataclasses
import math
import os
import threading
import time
from functools import cache

import pytest
import torch
from helpers import assert_close, launch

import opforge
from opforge import jit
from opforge.jit import (
    Barrier,
    Int,
    Pointer,
    Split,
    Team,
    executor,
    functions,
    kernel,
    loop,
    runtime,
    teams,
    when,
)
from opforge.jit.foreign import atomic
from opforge.runtime import threads
from opforge.runtime.threads import usable_cores


def relay(team: Team, arrivals: Pointer, counts: Pointer, rounds: Int):
    """Threads take turns to add to one count, which only a working barrier keeps whole."""
    barrier = Barrier(team, arrivals)
    for turn in loop(0, rounds):
        with when(turn % team.size == team.index):
            counts[0] += 1
            counts[1] = team.size
        barrier.wait()


def roll_call(team: Team, sizes: Pointer):
    sizes[team.index] += team.size


def relayed(asked):
    """The count after 50 rounds, and the team's size."""
    counts = torch.zeros(2, dtype=torch.int64)
    launch(kernel(relay), asked, torch.zeros(1, dtype=torch.int64), counts, 50)
    return counts.tolist()


@pytest.mark.parametrize(
    ("pool", "asked"), [(1, 4), (2, 0), (2, 1), (2, 2), (7, 3), (7, 7), (3, 4), (3, 8)]
)
def test_a_launch_honours_torchs_thread_count(pool, asked):
    torch.set_num_threads(pool)
    assert relayed(asked) == [50, min(pool, max(asked, 1))]


@pytest.fixture
def supply(monkeypatch):
    """Links new kernels against a Python function in the place of a native one."""
    addresses, callbacks = dict(runtime.addresses(jit.target())), []
    monkeypatch.setattr(runtime, "addresses", lambda target: addresses)
    monkeypatch.setattr(functions, "_addresses", {})
    monkeypatch.setattr(executor, "_entry", cache(executor._entry.__wrapped__))

    def supply(name, function, *parameters):
        callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(function))
        addresses[name] = ctypes.cast(callbacks[-1], ctypes.c_void_p).value

    return supply


@pytest.fixture
def queue(supply):
    """A pool that cuts a range as torch's do, and runs the parts one after another."""
    word, state = ctypes.c_int64, {"granted": 4, "status": 0, "entries": 0}

    def parallel_for(begin, end, grain, member, block):
        state["entries"] += 1
        part = max(grain, jit.ceil_div(end - begin, state["granted"]))
        for start in range(begin, end, part):
            member(start, min(start + part, end), block)
        return state["status"]

    member = ctypes.CFUNCTYPE(None, word, word, word)
    supply(runtime.PARALLEL_FOR, parallel_for, word, word, word, member, word)
    return state


def test_every_member_knows_its_place_whatever_is_granted(queue):
    calling = kernel(roll_call)
    for granted in *range(1, 14), 63, 127, 128, 383:
        for asked in 2, 3, 7, 12, 64, 128, 384, 1000:
            queue["granted"], size = granted, min(granted, asked)
            launch(calling, asked, sizes := torch.zeros(asked, dtype=torch.int64))
            assert sizes.tolist() == [size] * size + [0] * (asked - size)


def test_a_pool_that_fails_is_an_error(queue):
    queue["status"] = 1
    with pytest.raises(RuntimeError, match="thread pool failed"):
        launch(kernel(roll_call), 2, torch.zeros(2, dtype=torch.int64))


def test_nobody_waits_for_a_task_that_a_queue_has_not_started(monkeypatch):
    monkeypatch.setattr(threads, "runs_teams_at_once", lambda: False)
    assert jit.max_barrier_threads() == 1 and not jit.may_open_regions()


def test_a_plan_enters_the_pool_once_and_its_leader_stands_in_for_late_threads(queue):
    """In this pool the other threads start only after the leader has closed the region."""
    torch.set_num_threads(4)
    calling = kernel(roll_call)

    def planner(sizes):
        for split in 4, 1, Split(3, 6), 2:
            calling(split, sizes)

    launch(planner, sizes := torch.zeros(7, dtype=torch.int64))
    assert sizes.tolist() == [4 + 1 + 6 + 2, 4 + 6 + 2, 4 + 6, 4 + 6, 6, 6, 0]
    assert queue["entries"] == 1


@kernel
def _passing_kernel(team: Team, source: Pointer, out: Pointer, owners: Pointer, size: Int):
    """Reads what other threads wrote in the last launch, and checks that its scratch is its own."""
    owners[team.thread] = team.index
    for at in loop(*team.share(size)):
        out[at] = source[size - 1 - at] + (owners[team.thread] == team.index).to(jit.INT64)


@pytest.mark.parametrize("pool", [2, 5])
def test_launches_in_a_region_see_each_others_results(pool):
    torch.set_num_threads(pool)
    splits = [2, Split(pool, 17), 1, pool, pool + 2, Split(2, 3, in_order=True)] * 50
    first, second = torch.arange(999), torch.zeros(999, dtype=torch.int64)

    def planner(first, second, owners, arrivals, counts):
        for split in splits:
            _passing_kernel(split, first, second, owners, len(first))
            first, second = second, first
        kernel(relay)(pool, arrivals, counts, 50)

    owners, arrivals, counts = (torch.zeros(size, dtype=torch.int64) for size in (pool, 1, 2))
    launch(planner, first, second, owners, arrivals, counts)
    assert torch.equal(first, torch.arange(999) + len(splits))
    assert counts.tolist() == [50, pool]


@pytest.mark.parametrize("in_order", [False, True])
def test_a_slow_thread_leaves_its_tasks_to_the_others(in_order):
    def stalls(team: Team, done: Pointer, threads: Pointer):
        """The first task ends only after all the others."""
        threads[team.index] = team.thread
        with when(team.index == 0):
            jit.wait_until(done, team.size - 1)
        atomic("add", done, 1)

    done, claimers = (torch.zeros(size, dtype=torch.int64) for size in (1, 9))
    launch(kernel(stalls), Split(2, 9, in_order), done, claimers)
    assert done.item() == 9 and set(claimers[1:4].tolist()) == {1 - claimers[0].item()}


def test_a_launch_inside_torchs_own_parallel_region_runs_alone():
    word, found = ctypes.c_int64, []
    member = ctypes.CFUNCTYPE(None, word, word, word)
    address = runtime.addresses(jit.target())[runtime.PARALLEL_FOR]
    parallel_for = ctypes.CFUNCTYPE(ctypes.c_int32, word, word, word, member, word)(address)
    assert parallel_for(0, 2, 1, member(lambda *_: found.append(relayed(2))), 0) == 0
    assert found == [[50, 1]] * 2


def test_a_new_python_thread_has_the_count_that_torch_was_given():
    torch.set_num_threads(3)
    found = []
    thread = threading.Thread(target=lambda: found.append(relayed(8)))
    thread.start()
    thread.join()
    assert found == [[50, 3]]


def test_a_long_wait_yields_and_then_sleeps(supply):
    def waits(team: Team, counter: Pointer):
        jit.wait_until(counter, jit.constant(1, jit.INT64))

    names, calls, counter = runtime.waits(jit.target()), [], torch.zeros(1, dtype=torch.int64)
    deadline = time.monotonic() + 60

    def record(name):
        calls.append(name)
        if name == "sleep" or time.monotonic() > deadline:
            counter.fill_(1)
        return 0

    supply(names.yields, lambda: record("yield"))
    supply(names.sleeps, lambda: record("sleep"))
    launch(kernel(waits), 1, counter)
    assert calls == ["yield"] * (teams._YIELDS + 1) + ["sleep"]


@pytest.mark.parametrize(
    ("name", "triple", "hint"),
    [
        ("avx2", "x86_64-unknown-linux-gnu", "pause"),
        ("neon", "aarch64-unknown-linux-gnu", "isb"),
        ("generic", "arm64-apple-darwin23.0.0", "isb"),
    ],
)
def test_a_spinning_thread_tells_its_core(name, triple, hint):
    with jit.use_target(dataclasses.replace(jit.TARGETS[name], triple=triple)):
        assert hint in kernel(relay).assembly((torch.int64, torch.int64)).split()


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("groups", "root", "filesystem", "quotas", "cores"),
    [
        ("0::/", "/", V2, {".": "150000"}, 1.5),
        ("0::/", "/", V2, {".": "max"}, math.inf),
        ("0::/pod/app", "/", V2, {"pod": "200000", "pod/app": "800000", "other": "1000"}, 2),
        ("5:cpuset:/x\n4:cpu,cpuacct:/docker/1\n0::/", "/docker/1", V1, {".": "50000"}, 0.5),
        ("4:cpu,cpuacct:/a:b", "/", V1, {".": "-1", "a:b": "400000"}, 4),
        ("4:cpu,cpuacct:/elsewhere", "/docker/1", V1, {".": "300000"}, 3),
        ("0::/", "/", V2, {".": "nonsense"}, math.inf),
        ("nonsense", "/", V2, {}, math.inf),
    ],
)
@pytest.mark.skipif(os.name != "posix", reason="the names are not valid paths")
def test_the_quota_of_a_container(tmp_path, groups, root, filesystem, quotas, cores):
    mount = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:3 {root} {mount} rw shared:9 - {filesystem}\n"
    )
    for group, quota in quotas.items():
        (folder := mount / group).mkdir(parents=True, exist_ok=True)
        if filesystem is V2:
            (folder / "cpu.max").write_text(f"{quota} 100000\n")
        else:
            (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
            (folder / "cpu.cfs_period_us").write_text("100000\n")
    assert threads.cpu_quota(tmp_path) == cores
    assert threads.cpu_quota(tmp_path / "no procfs") == math.inf


@pytest.mark.parametrize(
    ("affinity", "quota", "is_pinned", "team"),
    [
        (64, math.inf, False, 16),
        (4, math.inf, False, 4),
        (64, 2.5, False, 2),
        (64, 0.1, False, 1),
        (1, 8, True, 8),
    ],
)
def test_threads_that_meet_fit_the_cores(monkeypatch, affinity, quota, is_pinned, team):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {"OMP_PROC_BIND": "true"} if is_pinned else {})
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    monkeypatch.setattr(threads, "usable_cores", usable_cores.__wrapped__)
    torch.set_num_threads(16)
    assert (jit.max_threads(), jit.max_barrier_threads()) == (16, team)


@pytest.mark.parametrize("cores", [1, 3])
def test_a_recurrent_layer_keeps_within_its_quota(monkeypatch, cores):
    """Both passes meet at every step, so one thread that the quota stops would stop them all."""
    teams_that_wait, call = [], kernel.__call__

    def recording(self, asked, *arguments, **constants):
        dtypes = self._signature.flatten(arguments)[0]
        module = self._module(tuple(dtypes), tuple(constants.items()))
        if runtime.waits(jit.target()).yields in module.globals:
            teams_that_wait.append(asked)
        return call(self, asked, *arguments, **constants)

    monkeypatch.setattr(kernel, "__call__", recording)
    monkeypatch.setattr(threads, "usable_cores", lambda: cores)
    torch.set_num_threads(11)
    model, x = torch.nn.GRU(29, 510 + cores), torch.randn(6, 2, 29, requires_grad=True)
    expected = torch.autograd.grad(model(x)[0].sum(), x)
    with opforge.accelerate(), opforge.backend("cpu"):
        assert_close(torch.autograd.grad(model(x)[0].sum(), x), expected)
    assert len(teams_that_wait) >= 2 and set(teams_that_wait) == {cores}
