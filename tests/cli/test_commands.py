"""The `opforge` command and the examples."""

import json
import os
import re
import threading
from contextlib import redirect_stdout

import pytest
import torch
from helpers import ROOT, run_python

import opforge
from opforge import jit
from opforge.backends import cpu
from opforge.bench import benchmarks, building
from opforge.cli import main
from opforge.dispatch import planning
from opforge.testing.entries import ENTRIES, table

EXAMPLES = ROOT / "examples"
PROGRAM = """
import sys, torch, neighbour
torch.ones(512, 512).softmax(1)
print(__name__, sys.argv[1:])
sys.exit(3)
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_run(tmp_path, as_module):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    program = ["-m", "program"] if as_module else [tmp_path / "program.py"]
    path = tmp_path if as_module else ""
    output = run_python(
        "-m",
        "opforge",
        "run",
        "--explain",
        *program,
        "--explain",
        "-m",
        "x",
        status=3,
        PYTHONPATH=path,
    )
    assert "__main__ ['--explain', '-m', 'x']" in output
    assert re.search(r"_softmax +cpu +1", output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "name a script"),
        (["run", "nowhere.py"], "no such script: nowhere.py"),
        (["bench", "nothing"], "no case matches"),
        (["bench", "("], "bad pattern"),
        (["bench", "--json", "no/where.json"], "no such folder"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_a_missing_module_gets_one_line():
    """In a new process, since the command has changed its environment by the time that it looks."""
    output = run_python("-m", "opforge", "run", "-m", "nowhere", status=2)
    assert output == "opforge run: no such module: nowhere\n"


@pytest.mark.skipif(os.name != "posix", reason="Windows has another error for a closed pipe")
@pytest.mark.parametrize("command", [["check"], ["bench", "--list", "^tiny"], ["--help"]])
def test_a_closed_pipe_ends_a_command_in_silence(command, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, redirect_stdout(pipe):  # closing flushes, as exiting does
        assert main(command) == 141
    assert not capsys.readouterr().err


def test_another_broken_pipe_is_reported(monkeypatch):
    def fail(_):
        raise BrokenPipeError("a socket")

    monkeypatch.setattr("opforge.cli.run.main", fail)
    with pytest.raises(BrokenPipeError, match="a socket"):
        main(["run", "program.py"])


def test_check_passes_and_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(table, "ENTRIES", {"softmax": ENTRIES["softmax"]})
    monkeypatch.setattr("opforge.cli.check.STOCK_ENTRIES", {})
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert "instruction set" in output
    assert re.search(r"profile: +built in, AMD with AVX2 \(products measured on Zen 3;", output)
    monkeypatch.setattr(cpu, "softmax_forward", cpu.log_softmax_forward)
    planning.forget()
    assert main(["check"]) == 1
    assert "MISS" in capsys.readouterr().out


@pytest.fixture
def no_timing(monkeypatch):
    monkeypatch.setattr(benchmarks, "_best_of_a_turn", lambda contender, device: 1.0)
    monkeypatch.setattr(building, "can_compile", lambda: False)  # ten seconds a case


def test_bench_checks_answers_and_writes_its_reports(no_timing, tmp_path, capsys):
    files = tmp_path / "results.json", tmp_path / "chart.svg"
    small = r"77x77|1024x768$|4096x1000|128x768x768|^tiny|perceptron"
    small += r"|B32 I256|T1 B1 I8|B1 I64 H64|T100 B16"
    assert (
        main(["bench", small, "--threads", "2", "--json", str(files[0]), "--chart", str(files[1])])
        == 0
    )
    results = json.loads(files[0].read_text())["results"]
    assert len({result["group"] for result in results}) >= 20
    assert "<svg" in files[1].read_text()
    assert "geometric mean" in capsys.readouterr().out


def test_bench_holds_torch_to_the_instruction_set_that_we_are_held_to():
    if not jit.target().is_x86 or len(jit.host_targets()) == 1:
        pytest.skip("needs an x86 CPU with a choice")
    arguments = "bench", "tiny-call mm", "--threads", 1, "--rounds", 1
    output = run_python("-m", "opforge", *arguments, OPFORGE_ISA="generic")
    assert re.search(r"torch runs: +(DEFAULT|NO AVX)", output)


def test_peers_are_timed_without_our_kernels_in_their_way(monkeypatch):
    def is_overridden():
        return "CPU (inactive)" in torch._C._dispatch_dump("aten::mm")

    seen = {"opforge": set(), "stock": set()}
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    ours = benchmarks.Contender(
        "opforge", lambda: seen["opforge"].add(is_overridden()), opforge.accelerate
    )
    peer = benchmarks.Contender("stock", lambda: seen["stock"].add(is_overridden()))
    benchmarks.best_seconds([ours, peer], 1, "cpu")
    assert seen == {"opforge": {True}, "stock": {False}}


def test_bench_fails_on_a_wrong_answer(no_timing, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "softmax_forward", cpu.log_softmax_forward)
    assert main(["bench", "^softmax 16x8"]) == 1
    assert "WRONG ANSWER from opforge" in capsys.readouterr().out


def test_the_example_learns_as_stock_does():
    assert "opforge" not in (EXAMPLES / "char_lm.py").read_text()
    output = run_python(EXAMPLES / "compare.py", "--steps", 25, "--dropout", 0)
    first, last = map(float, re.search(r"^opforge +(\S+) +(\S+)", output, re.MULTILINE).groups())
    assert last < 0.7 * first
    assert float(re.search(r"loss curves: (\S+)", output)[1]) < 1e-4
    assert re.search(r"gru_backward +cpu +50", output)


def test_the_streaming_example():
    output = run_python(EXAMPLES / "stream_gru.py", "--frames", 50)
    assert float(re.search(r"last state: (\S+)", output)[1]) < 1e-5
