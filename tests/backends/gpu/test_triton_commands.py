"""What the back end refuses, and `opforge check` and `opforge bench` on it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton

import opforge
from opforge import functional
from opforge.backends import gpu
from opforge.bench import benchmarks, building
from opforge.bench import gpu as bench
from opforge.bench.recurrent import RecurrentShape
from opforge.cli import check, main
from opforge.testing.entries import ENTRIES, table

TINY = bench.ShapeSet(
    [(2, 2, 3, 16)],
    [(5, 24)],
    [(2, 5, 8), (3, 7)],
    [(3, 8, 5)],
    [RecurrentShape(3, 2, 4, 6, directions=2)],
)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"capability": (7, 5)}, "compute capability 7.5 is below 8.0"),
        ({"hip": "6.4"}, "ROCm"),
        ({"triton": "3.5.1+git1234"}, "Triton 3.5.1+git1234 is older than 3.6"),
        ({"triton": "3.10.0"}, None),
        ({"build": FileNotFoundError("Python.h")}, "a C compiler and Python's headers (Python.h)"),
    ],
)
def test_refusals(change, reason, monkeypatch):
    usual = {"capability": (8, 0), "hip": None, "triton": "3.6.0", "build": None}
    machine = SimpleNamespace(**usual | change)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: machine.capability)
    monkeypatch.setattr(torch.version, "hip", machine.hip)
    monkeypatch.setattr(gpu.devices, "TRITON_VERSION", machine.triton)
    driver = SimpleNamespace(get_current_target=Mock(side_effect=machine.build))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    found = gpu.refusal.__wrapped__(torch.device("cuda", 0))
    assert reason in found if reason else found is None


@pytest.mark.skipif(gpu.IS_INTERPRETED, reason="the interpreter takes them")
def test_cpu_tensors_are_refused():
    with opforge.backend("triton"), pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        functional.add_softmax_dropout(torch.ones(3))


def test_check_says_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check", "--device", "cuda"]) == 2
    assert "needs a GPU" in capsys.readouterr().err


def test_check_passes_and_can_fail(device, monkeypatch, capsys):
    entry = ENTRIES["softmax"]
    monkeypatch.setattr(table, "ENTRIES", {"softmax": type(entry)(entry.run, [], [((3, 5), 1)])})
    assert check.count_misses("triton", device) == 0
    forward = gpu.softmax_forward
    monkeypatch.setattr(gpu, "softmax_forward", lambda *args: forward(*args) * 1.0001)
    assert check.count_misses("triton", device) == 1
    assert "MISS" in capsys.readouterr().out


def run_every_benchmark(device):
    for case in bench.cases(device, TINY):
        benchmark = case.build()
        assert benchmarks.wrong_answers(benchmark) == [], case.name
        for contender in benchmark.ours, *benchmark.peers:
            with contender.context():
                contender.run()  # once more, as the timer will
        yield benchmark


def test_every_benchmark_gives_the_right_answer(device, on_triton, monkeypatch):
    monkeypatch.setattr(building, "can_compile", lambda: False)
    assert all(benchmark.device == device for benchmark in run_every_benchmark(device))


@pytest.mark.slow
def test_every_benchmark_beside_inductor(device, on_triton):
    peers = {peer.name for benchmark in run_every_benchmark(device) for peer in benchmark.peers}
    assert "torch.compile" in peers


def test_a_benchmark_notices_a_wrong_gradient(device, on_triton, monkeypatch):
    monkeypatch.setattr(building, "can_compile", lambda: False)
    monkeypatch.setattr(gpu, "softmax_backward", lambda grad, *_: grad.clone())
    case = next(each for each in bench.cases(device, TINY) if each.name.startswith("softmax-back"))
    assert benchmarks.wrong_answers(case.build()) == ["opforge"]
