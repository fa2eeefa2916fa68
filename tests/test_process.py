"""What needs a process of its own: imports, the cache, forks and odd thread pools."""

import shutil

import pytest
from helpers import run_python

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
    print("compiled", len(compiled))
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
    for steps, batch in (20, 8), (33, 1), (1, 1), (2, 3), (7, 200), (1, 64):
        model(torch.randn(steps, batch, 40))[0].sum().backward()
        counts.append(len(compiled))
    assert len(set(counts)) == 1, counts
    print("compiled", len(compiled))
    """
    )
    assert "compiled 0" not in run_python(code=code, OPFORGE_CACHE_DIR=tmp_path)
    assert "compiled 0" in run_python(code=code, OPFORGE_CACHE_DIR=tmp_path)


def test_a_damaged_or_open_cache_only_costs_a_compilation(tmp_path):
    cache = tmp_path / "cache"
    assert "compiled 1" in run_python(code=SOFTMAX, OPFORGE_CACHE_DIR=cache)
    (entry,) = cache.iterdir()
    assert cache.stat().st_mode & 0o077 == 0
    whole = entry.read_bytes()
    for damaged in whole[: len(whole) // 2], whole[:200] + bytes(64) + whole[264:-1] + b"x":
        entry.write_bytes(damaged)
        assert "compiled 1" in run_python(code=SOFTMAX, OPFORGE_CACHE_DIR=cache)
        assert entry.read_bytes() == whole
    cache.chmod(0o777)
    assert "compiled 1" in run_python(code=SOFTMAX, OPFORGE_CACHE_DIR=cache)
    assert "compiled 1" in run_python(code=SOFTMAX, OPFORGE_CACHE_DIR=entry / "not a folder")


def test_the_cache_key_covers_the_source_and_the_target(tmp_path):
    import opforge

    shutil.copytree(opforge.__path__[0], tmp_path / "opforge")
    places = {"OPFORGE_CACHE_DIR": tmp_path / "cache", "PYTHONPATH": tmp_path}
    assert "compiled 1" in run_python(code=SOFTMAX, **places)
    with (tmp_path / "opforge/cpu/lines.py").open("a") as helper:
        helper.write("# changed\n")
    assert "compiled 1" in run_python(code=SOFTMAX, **places)
    assert "compiled 1" in run_python(code=SOFTMAX, **places, OPFORGE_ISA="generic")


@pytest.mark.parametrize("name", ["sse9", "missing"])
def test_an_impossible_instruction_set_is_a_clear_error(name):
    from opforge import jit

    if name == "missing":
        name = next(each for each in jit.TARGETS if each not in jit.host_targets())
    assert f"OPFORGE_ISA={name} is " in run_python(
        "-m", "opforge", "check", status=2, OPFORGE_ISA=name
    )


CREW = """
    import os, threading, torch, opforge
    torch.set_num_threads(4)
    model, x = torch.nn.GRU(30, 400), torch.randn(20, 1, 30)  # threads meet at every step
    with torch.no_grad():
        expected = model(x)[0]
    opforge.accelerate()

    def agrees():
        with torch.no_grad(), opforge.explain() as calls:
            return torch.allclose(model(x)[0], expected, atol=1e-5) and calls[0].backend == "cpu"
"""


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    run_python(
        code=CREW
        + """
    assert agrees()
    if (child := os.fork()) == 0:
        os._exit(0 if agrees() else 1)
    assert os.waitpid(child, 0)[1] == 0
    """
    )


def test_a_smaller_team_than_was_asked_for():
    run_python(code=CREW + "\n    assert agrees()", OMP_THREAD_LIMIT=3)


def test_eight_python_threads_from_the_first_compilation_on(tmp_path):
    run_python(
        OPFORGE_CACHE_DIR=tmp_path,
        code=CREW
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
