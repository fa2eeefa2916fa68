"""The persistent GRU kernels in the interpreter, with a process for each program."""

import pytest
import torch
from helpers import DTYPES

from opforge.backends import gpu
from opforge.backends.gpu.devices import Capacity
from opforge.backends.gpu.tuning import tilings
from opforge.testing.entries import ENTRIES
from opforge.testing.trials import Trial

H100 = Capacity(132, 227 << 10)


@pytest.fixture
def attempt(interpreter, monkeypatch):
    """Returns the misses, and the layers that were launched cooperatively."""

    def attempt(schedule, case, dtype=torch.float32, capacity=H100):
        layers = []

        def by_kind(run_program, programs, arguments, options):
            if not options.get("launch_cooperative_grid"):
                return interpreter.in_turn(run_program, programs)
            assert programs <= capacity.processors
            layers.extend(each for each in arguments if isinstance(each, gpu.gru_plans.LoopPlan))
            schedule(run_program, programs, arguments, options)

        monkeypatch.setattr(gpu.devices, "capacity_of", lambda device: capacity)
        with interpreter.scheduled_by(by_kind):
            return ENTRIES["gru"].attempt(Trial(dtype), case, "triton").misses(), layers

    return attempt


@pytest.mark.parametrize(
    ("case", "capacity", "is_resident"),
    [
        ((4, 3, 5, 70, 1, "bias both packed"), H100, True),
        ((3, 17, 5, 130, 1, "bias"), Capacity(10, 0), False),
    ],
)
def test_teams_meet_at_every_step(attempt, interpreter, case, capacity, is_resident):
    misses, layers = attempt(interpreter.in_processes, case, capacity=capacity)
    assert not misses
    assert {(each.is_backward, each.is_resident) for each in layers} == {
        (False, is_resident),
        (True, is_resident),
    }


def test_without_the_wait_both_passes_are_wrong(attempt, interpreter, monkeypatch):
    """One program after another is a schedule that a GPU is free to choose."""
    case, wait = (3, 3, 5, 70, 1, "bias"), gpu.recurrence._wait

    def hurrying(is_backward):
        def schedule(run_program, programs, arguments, options):
            (layer,) = (each for each in arguments if isinstance(each, gpu.gru_plans.LoopPlan))
            hurries = layer.is_backward == is_backward
            monkeypatch.setattr(gpu.recurrence, "_wait", (lambda *_: None) if hurries else wait)
            run = interpreter.in_turn if hurries else interpreter.in_processes
            run(run_program, programs, arguments, options)

        return schedule

    assert "result 0" in attempt(hurrying(False), case)[0]
    backward = attempt(hurrying(True), case)[0]
    assert "gradient 1" in backward
    assert "result 0" not in backward


def test_a_refused_cooperative_launch_falls_back_on_single_steps(attempt):
    def refusing(message):
        def schedule(*_):
            raise RuntimeError(f"Triton Error [CUDA]: {message}")

        return schedule

    case = 2, 3, 5, 70, 1, "bias"
    misses, layers = attempt(refusing("too many blocks in cooperative launch"), case)
    assert layers
    assert not misses
    with pytest.raises(RuntimeError, match="out of memory"):
        attempt(refusing("out of memory"), case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tiling"),
    [(dtype, each) for dtype in DTYPES for each in tilings(132, dtype.itemsize, H100.shared_bytes)],
    ids=str,
)
def test_every_tiling_in_processes(attempt, interpreter, monkeypatch, dtype, tiling):
    monkeypatch.setattr(gpu.tuning, "tilings", lambda *_: [tiling])
    monkeypatch.setattr(gpu.gru_plans, "plan", gpu.gru_plans.plan.__wrapped__)
    case = 4, tiling.rows + 1, 5, 132, 1, "bias packed"
    misses, layers = attempt(interpreter.in_processes, case, dtype)
    assert not misses
    assert {(each.rows, each.units) for each in layers} == {tiling[:2]}
