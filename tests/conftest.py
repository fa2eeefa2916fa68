import gc
import math

import machines
import pytest
import torch
from hypothesis import settings

import opforge
from opforge.dispatch import planning, routing
from opforge.runtime import machine, memory, threads

# Tracing makes millions of objects, and collecting at Python's own pace takes a tenth of the time.
gc.set_threshold(100_000)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def _poisoned(allocate):
    def poisoned(*args):
        tensor = allocate(*args)
        tensor.data.fill_(math.nan if tensor.is_floating_point() else 0x55)
        return tensor

    return poisoned


@pytest.fixture(autouse=True)
def _ordinary_state(monkeypatch):
    """Outputs and scratch start as NaN, so that a kernel cannot skip or reuse a value unseen."""
    for name in "empty", "workspace":
        monkeypatch.setattr(memory, name, _poisoned(getattr(memory, name)))
    monkeypatch.setattr(machine, "current", machines.ZEN_3)  # so that every host routes alike
    monkeypatch.setattr(threads, "usable_cores", lambda: 1024)  # and forms the same teams
    planning.forget()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield
    opforge.restore()
    failure, routing.failure = routing.failure, None
    assert not failure, "a kernel failed, and PyTorch ran in its place"


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    """Forces each back end in turn, and checks that it was the one to run."""
    with opforge.backend(request.param), opforge.explain() as calls:
        yield request.param
    assert {call.backend for call in calls} == {request.param}
