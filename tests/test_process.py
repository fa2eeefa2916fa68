"""What needs a process of its own: imports, the cache, forks and odd thread pools."""

import compileall
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from forking import run_forked
from helpers import run_python, search_path, slow

import opforge

posix = pytest.mark.skipif(os.name != "posix", reason="needs forks, file modes or resource limits")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or the GNU C library")

STEP = """
    import torch, opforge
    from opforge.jit import compiler

    compiled, object_code = [], compiler.object_code
    compiler.object_code = lambda *args: compiled.append(1) or object_code(*args)
"""

SOFTMAX = (
    STEP
    + """
    x = torch.randn(5, 7)
    assert torch.allclose(opforge.functional.softmax(x, 1), x.softmax(1))
    print("compiled", int(bool(compiled)))
"""
)


def test_importing_changes_nothing():
    run_python(
        code="""
        import importlib.util, sys, torch
        before = torch._C._dispatch_dump("aten::mm"), torch.get_rng_state()
        import opforge
        assert before[0] == torch._C._dispatch_dump("aten::mm")
        assert torch.equal(before[1], torch.get_rng_state())
        opforge.accelerate()
        assert before[0] != torch._C._dispatch_dump("aten::mm")
        assert not {"llvmlite", "triton", "torch._dynamo"} & set(sys.modules)
        assert importlib.util.find_spec("torch_npu") is None
        opforge.restore()
        assert before[0] == torch._C._dispatch_dump("aten::mm")
    """
    )


def test_new_sizes_and_later_processes_compile_nothing(tmp_path):
    code = (
        STEP
        + """
    opforge.accelerate()
    torch.set_num_threads(2)
    model, counts = torch.nn.GRU(40, 256), []
    # The first is large enough for its backward pass to search for rows of zeros.
    for steps, batch in (7, 200), (20, 8), (33, 1), (1, 1), (2, 3), (9, 300), (1, 64):
        model(torch.randn(steps, batch, 40))[0].sum().backward()
        counts.append(len(compiled))
    assert len(set(counts)) == 1, counts
    print("compiled", len(compiled))
    """
    )
    assert "compiled 0" not in run_forked(code=code, OPFORGE_CACHE_DIR=tmp_path)
    assert "compiled 0" in run_forked(code=code, OPFORGE_CACHE_DIR=tmp_path)


def test_a_damaged_cache_only_costs_a_compilation(tmp_path):
    cache = tmp_path / "cache"
    assert "compiled 1" in run_forked(code=SOFTMAX, OPFORGE_CACHE_DIR=cache)
    entry = max(cache.iterdir(), key=os.path.getsize)
    assert os.name != "posix" or cache.stat().st_mode & 0o077 == 0
    whole = entry.read_bytes()
    for damaged in whole[: len(whole) // 2], whole[:200] + bytes(64) + whole[264:-1] + b"x":
        entry.write_bytes(damaged)
        assert "compiled 1" in run_forked(code=SOFTMAX, OPFORGE_CACHE_DIR=cache)
        assert entry.read_bytes() == whole


@pytest.fixture
def copy(tmp_path):
    """The variables for a process that runs a copy of the package, with a cache of its own."""
    shutil.copytree(opforge.__path__[0], tmp_path / "opforge")
    return {"OPFORGE_CACHE_DIR": tmp_path / "cache", "PYTHONPATH": tmp_path}


def test_the_cache_key_covers_the_source_and_the_machine(tmp_path, copy):
    """The first process is upgraded between its import and its first kernel."""
    upgrade = """
    import opforge
    with open(opforge.spec.philox.__file__, "a") as source:
        source.write("# changed\\n")
    """
    larger_l2 = """
    import torch
    capabilities = {**torch.cpu.get_capabilities(), "l2_cache_size": 1234 << 10}
    torch.cpu.get_capabilities = lambda: capabilities
    """
    assert "compiled 1" in run_forked(code=upgrade + SOFTMAX, **copy)
    assert "compiled 1" in run_forked(code=SOFTMAX, **copy)
    assert "compiled 1" in run_forked(code=larger_l2 + SOFTMAX, **copy)
    with (tmp_path / "opforge/spec/logistic.py").open("a") as source:
        source.write("# changed\n")
    assert "compiled 1" in run_forked(code=SOFTMAX, **copy)


@pytest.mark.slow
@pytest.mark.parametrize("is_zipped", [False, True])
def test_an_install_without_source_has_a_cache(tmp_path, copy, is_zipped):
    compileall.compile_dir(tmp_path / "opforge", legacy=True, quiet=1)
    for source in list(tmp_path.rglob("*.py")):
        source.unlink()
    if is_zipped:
        copy["PYTHONPATH"] = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "opforge")
    assert "compiled 1" in run_python(code=SOFTMAX, **copy)
    assert "compiled 0" in run_python(code=SOFTMAX, **copy)


@pytest.mark.parametrize("name", ["sse9", "missing"])
def test_an_impossible_instruction_set_is_a_clear_error(name):
    from opforge import jit

    if name == "missing":
        name = next(each for each in jit.TARGETS if each not in jit.host_targets())
    assert f"OPFORGE_ISA={name} is " in run_python(
        "-m", "opforge", "check", status=2, OPFORGE_ISA=name
    )


TEAM = """
    import os, threading, torch, opforge
    opforge.runtime.threads.usable_cores = lambda: 64  # or a small machine's teams would stay small
    torch.set_num_threads(4)
    model, x = torch.nn.GRU(30, 400), torch.randn(20, 1, 30)  # threads meet at every step
    with torch.no_grad():
        expected = model(x)[0]
    opforge.accelerate()

    def agrees():
        with torch.no_grad(), opforge.backend("cpu"), opforge.explain() as calls:
            return torch.allclose(model(x)[0], expected, atol=1e-5) and calls[0].backend == "cpu"
"""


@posix
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    run_forked(
        code=TEAM
        + """
    import signal, sys

    def agrees_in_a_child():
        if (child := os.fork()) == 0:
            signal.alarm(200)
            os._exit(0 if agrees() and opforge.runtime.threads.max_threads() == 1 else 1)
        return os.waitpid(child, 0)[1] == 0

    torch.ones(1 << 20).exp()  # starts torch's pool, before any kernel
    assert "opforge.jit" not in sys.modules and agrees_in_a_child()
    assert agrees() and agrees_in_a_child()
    assert opforge.runtime.threads.max_threads() == 4
    """
    )


@linux
def test_kernels_keep_to_torchs_pool_under_a_preloaded_runtime(tmp_path):
    """A copy of torch's OpenMP runtime under another name stands in for Intel's."""
    maps = Path("/proc/self/maps").read_text().split()
    if not (runtime := next((Path(each) for each in maps if "/libgomp" in each), None)):
        pytest.skip("this torch does not use GNU's runtime")
    (tmp_path / "other.so").write_bytes(runtime.read_bytes().replace(b"libgomp", b"libelse"))
    run_python(
        LD_PRELOAD=tmp_path / "other.so",
        code=TEAM
        + """
    from runtime import test_threads
    torch.ones(1 << 20).exp()
    before = set(os.listdir("/proc/self/task"))
    for asked in 4, 2, 3, 9:  # GNU's runtime would end the threads that a smaller team left out
        assert test_threads.relayed(asked) == [50, min(asked, 4)] and agrees()
        assert set(os.listdir("/proc/self/task")) == before
    """,
        PYTHONPATH=search_path(),
    )


@pytest.mark.parametrize(
    "setting",
    [{"OMP_THREAD_LIMIT": 3}, pytest.param({"OMP_DYNAMIC": "true"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_smaller_team_than_was_asked_for(setting):
    run_python(code=TEAM + "\n    assert agrees()", **setting)


def test_eight_python_threads_from_the_first_compilation_on(tmp_path):
    run_forked(
        OPFORGE_CACHE_DIR=tmp_path,
        code=TEAM
        + """
    results = []
    work = lambda: results.extend([agrees() for _ in range(5)])
    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 40
    """,
    )


@posix
def test_a_data_loaders_workers_after_the_parent_used_its_threads():
    run_forked(
        code=TEAM
        + """
    assert agrees()

    class Checks(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            torch.set_num_threads(1 + index)
            with torch.no_grad():
                y = model(x)[0]
            torch.set_num_threads(1)
            return y

    loader = torch.utils.data.DataLoader(
        Checks(), None, num_workers=2, timeout=120, multiprocessing_context="fork"
    )
    assert [torch.allclose(y, expected, atol=1e-5) for y in loader] == [True] * 4
    """
    )


def test_thread_counts_that_change_and_exceed_the_cores():
    run_forked(
        code=TEAM
        + """
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for threads in 1, 16, 2, 7, 1, 16:
        torch.set_num_threads(threads)
        assert agrees() and agrees()
    """
    )


def test_processes_that_race_for_a_cache_and_one_that_dies_writing(tmp_path):
    dying = "\n    import os\n    os.replace = lambda *_: os._exit(9)" + SOFTMAX
    run_forked(code=dying, status=9, OPFORGE_CACHE_DIR=tmp_path)
    assert [each.name[0] for each in tmp_path.iterdir()] == ["."]
    with ThreadPoolExecutor(3) as racers:
        list(racers.map(lambda _: run_forked(code=SOFTMAX, OPFORGE_CACHE_DIR=tmp_path), range(3)))
    assert "compiled 0" in run_forked(code=SOFTMAX, OPFORGE_CACHE_DIR=tmp_path)


@posix
def test_a_full_disk_leaves_no_broken_entry(tmp_path):
    full = (
        "\n    import resource\n    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))" + SOFTMAX
    )
    output = run_python(code=full, OPFORGE_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert "compiled 1" in output and output.count("cannot cache") == 1
    assert not list(tmp_path.iterdir())


def test_a_read_only_cache_is_read_and_another_cpus_entries_are_not(tmp_path):
    run_forked(code=SOFTMAX, OPFORGE_CACHE_DIR=tmp_path)
    tmp_path.chmod(0o500)
    elsewhere = """
    import dataclasses, tempfile
    from opforge import jit

    def refuse(**_):  # the superuser would ignore the folder's mode
        raise PermissionError

    tempfile.mkstemp = refuse
    with jit.use_target(dataclasses.replace(jit.target(), features=jit.target().features + ",")):
        assert torch.allclose(opforge.functional.softmax(x, 1), x.softmax(1))
    print("then", int(bool(compiled)))
    """
    output = run_forked(code=SOFTMAX + elsewhere, OPFORGE_CACHE_DIR=tmp_path)
    assert "compiled 0" in output and "then 1" in output
    tmp_path.chmod(0o700)


@linux
@pytest.mark.slow
def test_thousands_of_steps_of_changing_shapes_hold_flat_memory():
    run_python(
        code="""
        import ctypes, functools, random, re, torch, opforge
        from pathlib import Path
        from opforge.dispatch import planning
        from opforge.native import publishing
        publishing._CAPACITY = 200  # so that both caches fill many times
        planning._entry_for = functools.lru_cache(200)(planning._entry_for.__wrapped__)
        torch.set_num_threads(1)
        random.seed(0)
        gru, linear = opforge.nn.GRU(4, 8), opforge.nn.Linear(8, 160)

        def resident_after(steps):
            for step in range(steps):
                length, rows = random.randint(1, 20), random.randint(1, 40 if step % 50 else 900)
                y = linear(gru(torch.ones(length, rows, 4))[0])
                opforge.functional.add_softmax_dropout(y, p=0.1).sum().backward()
            assert sum(opforge.memory_stats()[:2]) < 100 << 20
            opforge.empty_cache()
            ctypes.CDLL(None).malloc_trim(0)
            return int(re.findall(r"VmRSS:\\s*(\\d+)", Path("/proc/self/status").read_text())[0])

        sizes = [resident_after(200) for _ in range(20)]
        assert min(sizes[-4:]) < max(sizes[6:10]) + 1_000, sizes  # kilobytes
        """
    )


def test_the_same_seed_and_threads_give_the_same_bits_in_any_process():
    code = """
        import hashlib, torch, opforge
        from aten.test_accelerate import Model, step
        opforge.accelerate()
        torch.set_num_threads(3)
        for _ in range(3):
            torch.manual_seed(0)
            grads = step(Model(0.1), torch.randn(8, 72, 64))[1]
            print(hashlib.sha256(b"".join(each.numpy().tobytes() for each in grads)).hexdigest())
    """
    digests = "".join(run_python(code=code, PYTHONPATH=search_path()) for _ in range(2)).split()
    assert len(digests) == 6 and len(set(digests)) == 1


@pytest.mark.parametrize("speed", ["not slow", slow("slow")])
def test_pytorchs_own_samples(speed):
    pytest.importorskip("expecttest")
    assert " passed" in run_python(
        "-m", "pytest", "-x", "-m", speed, Path(__file__).parent / "upstream_samples.py"
    )
