"""Building kernels: what fails, and what the cache on disk may and may not hand back."""

import errno
import os
import tempfile
import tomllib
import warnings

import llvmlite.binding as llvm
import pytest
import torch
from helpers import ROOT

from opforge import jit
from opforge.jit import Pointer, Team, cache, compiler, functions, kernel, routine, targets
from opforge.runtime import sources
from opforge.runtime.errors import KernelError

STEP = 1.0


@routine
def add_one(x: Pointer):
    x[0] += STEP


def add_two(team: Team, x: Pointer):
    add_one(x)
    add_one(x)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_has_warned", False)
    return tmp_path / "cache"


@pytest.fixture
def launch(folder, monkeypatch):
    """Launches as a new process would, on a zero. Returns the result and how much was compiled."""

    def launch(body=add_two):
        compiled, object_code, x = [], compiler.object_code, torch.zeros(1)
        with monkeypatch.context() as patch:
            patch.setattr(functions, "_addresses", {})
            patch.setattr(add_one, "_symbols", {})
            patch.setattr(
                compiler, "object_code", lambda *a: compiled.append(str(a[0])) or object_code(*a)
            )
            jit.bind(kernel(body), 1, x)()
        # A process's first launch also builds the loop that runs plans.
        return x.item(), sum("add_one" in module for module in compiled)

    return launch


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (functions, "tracing", AttributeError("no such instruction")),
        (llvm, "parse_assembly", RuntimeError("bad IR")),
        (llvm.TargetMachine, "emit_object", MemoryError()),
        (llvm.JITLibraryBuilder, "link", RuntimeError("no executable memory")),
    ],
    ids=["trace", "parse", "emit", "link"],
)
def test_a_failure_to_build_is_a_kernel_error_and_does_not_last(launch, owner, name, error):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, raising(error))
        with pytest.raises(KernelError, match=r"could not build add_\w+: \S") as caught:
            launch()
    assert caught.value.__cause__ is error
    assert launch() == (2, 2)


def test_a_failure_to_choose_a_target_is_a_kernel_error(launch, monkeypatch):
    monkeypatch.setattr(targets, "_current", None)
    monkeypatch.setenv("OPFORGE_ISA", "sse9")
    with pytest.raises(KernelError, match="sse9 is unknown"):
        launch()
    monkeypatch.setattr(llvm, "get_host_cpu_name", raising(OSError("no cpuid")))
    with pytest.raises(KernelError, match="identify this CPU: no cpuid"):
        jit.host_targets.__wrapped__()


def test_a_symbol_that_nobody_supplies_is_a_kernel_error(launch):
    def calls_out(team: Team, x: Pointer):
        jit.values.call("no_such_function", jit.values.VOID)

    for _ in range(2):
        with pytest.raises(KernelError, match="could not build calls_out"):
            launch(calls_out)


@pytest.mark.parametrize("damage", ["no object", "no callee"])
def test_an_entry_that_will_not_link_is_rebuilt(launch, folder, damage):
    assert launch() == (2, 2)
    (path,) = folder.glob("add_two.*")
    code, callees = cache.read(path.name)
    broken = (b"not an object file", callees) if damage == "no object" else (code, [])
    cache.write(path.name, cache.CachedObject(*broken))
    assert launch() == (2, 1)
    assert launch() == (2, 0)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
@pytest.mark.filterwarnings("ignore:opforge cannot cache")
def test_what_others_could_have_written_is_not_run(launch, folder):
    assert launch() == (2, 2)
    next(folder.glob("add_two.*")).chmod(0o666)
    assert launch() == (2, 1)
    folder.chmod(0o777)
    assert launch() == (2, 2)


@pytest.mark.parametrize("trouble", ["no user", "no home", "file", "read-only", "full", "open"])
def test_an_unusable_cache_is_one_warning(launch, folder, monkeypatch, trouble):
    if trouble in ("no user", "no home", "open") and os.name != "posix":
        pytest.skip("needs POSIX users")
    monkeypatch.chdir(folder.parent)
    if trouble == "no user":
        monkeypatch.setenv("OPFORGE_CACHE_DIR", "~nosuchuser/x")
    elif trouble == "no home":
        for name in "OPFORGE_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("pwd.getpwuid", raising(KeyError()))
    elif trouble == "file":
        folder.touch()
    elif trouble == "open":
        folder.mkdir()
        folder.chmod(0o777)
    else:  # the superuser would ignore a folder's mode
        number = errno.EROFS if trouble == "read-only" else errno.ENOSPC
        monkeypatch.setattr(tempfile, "mkstemp", raising(OSError(number, os.strerror(number))))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [launch(), launch()] == [(2, 2)] * 2
    assert ["cannot cache" in str(each.message) for each in caught] == [True]
    assert "entries" not in jit.describe_cache().replace("(0 entries)", "")
    assert {each.name for each in folder.parent.rglob("*")} <= {"cache"}


def test_the_least_recently_used_entries_go_and_nothing_else(folder, monkeypatch):
    names = [f"kernel.{number:032x}" for number in range(8)]
    entry = cache.CachedObject(bytes(967), [])  # 1,000 bytes on disk
    for day, name in enumerate(names[:5], 1):
        cache.write(name, entry)
        os.utime(folder / name, (day * 86400,) * 2)
    foreign = {"notes.txt", f"photo.{0:032x}", ".draft"}
    for name in foreign:
        (folder / name).write_bytes(bytes(9000))
        os.utime(folder / name, (0, 0))
    (folder / f"album.{0:032x}").mkdir()
    foreign.add(f"album.{0:032x}")
    monkeypatch.setattr(cache, "_MOST_BYTES", 5000)
    monkeypatch.setattr(cache, "_SPARE_BYTES", 2000)
    monkeypatch.setattr(cache, "_room", {})  # as in a new process
    assert cache.read(names[0]) == entry
    for name in names[5:]:
        cache.write(name, entry)
        assert len(list(folder.glob("kernel.*"))) <= 5
    assert set(os.listdir(folder)) == {names[0], *names[5:], *foreign}


def test_a_warm_start_neither_lists_nor_writes(launch, monkeypatch):
    assert launch() == (2, 2)
    monkeypatch.setattr(cache, "_room", {})
    with monkeypatch.context() as patch:
        for name in "scandir", "utime":
            patch.setattr(os, name, raising(AssertionError(name)))
        assert launch() == (2, 0)


def test_a_users_kernel_follows_whatever_it_reads(launch, monkeypatch):
    assert [launch(), launch()] == [(2, 2), (2, 0)]
    monkeypatch.setitem(globals(), "STEP", 5.0)  # read by a routine, and no file has changed
    assert launch() == (10, 2)


def test_a_kernel_without_a_file_may_be_defined_again(folder):
    """As in a notebook."""
    for value in 1.0, 2.0:
        cell, x = {"Team": Team, "Pointer": Pointer}, torch.zeros(1)
        exec(f"def fill(team: Team, x: Pointer): x[0] += {value}", cell)
        jit.bind(kernel(cell["fill"]), 1, x)()
        assert x.item() == value


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Returns a function that imports a small package anew, as far as its digest goes."""
    for name in "philox.py", "cpu/rows.py", "cpu/gemm/tiles.py", "jit/values.pyc", "cli/run.py":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("a = 1")
    monkeypatch.setattr(sources, "_PACKAGE", str(tmp_path))

    def imported():
        monkeypatch.setattr(sources, "_kernel_sources", sources._Sources(sources.OUT_OF_REACH))
        return lambda name="cpu/rows.py": sources.digest_for(str(tmp_path / name))

    return imported


@pytest.mark.parametrize("name", ["philox.py", "cpu/gemm/tiles.py", "jit/values.pyc", "new.py"])
@pytest.mark.parametrize("has_compiled", [False, True])
def test_the_digest_covers_the_package_as_it_was_imported(package, tmp_path, name, has_compiled):
    before, running = package()(), package()
    assert before and (not has_compiled or running() == before)
    (tmp_path / name).write_text("a = 22")
    assert running() is None
    assert package()() not in (before, None)


def test_the_digest_leaves_out_only_what_kernels_cannot_import(package):
    assert package()("cli/run.py") is None
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = [
        line.split(" | ") for line in project["tool"]["importlinter"]["contracts"][0]["layers"]
    ]
    ours = next(place for place, names in enumerate(layers) if "backends" in names)
    barred = {name for names in layers[: ours + 1] for name in names}
    assert barred - {"backends"} >= sources.OUT_OF_REACH
