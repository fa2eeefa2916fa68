"""Tests that take `device` run on a GPU if there is one. `test_interpreted` runs them without."""

import math
from importlib.util import find_spec

import pytest
import torch

import opforge
from opforge.dispatch import routing

if find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif routing.gpu().IS_INTERPRETED:
    import interpreting

    interpreting.install()


def pytest_configure(config):
    config.addinivalue_line("markers", "interpreted: is run by test_interpreted.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames and item.path.parent.name == "gpu":
            item.add_marker("interpreted")


@pytest.fixture
def device(monkeypatch):
    """Where the kernels run. Their buffers start as NaN, so that none can be skipped unseen."""
    gpu = routing.gpu()
    if not gpu.IS_INTERPRETED and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    empty = gpu.devices.empty

    def poisoned(*arguments):
        tensor = empty(*arguments)
        return tensor.fill_(math.nan if tensor.is_floating_point() else 0x55)

    monkeypatch.setattr(gpu.devices, "empty", poisoned)
    return "cpu" if gpu.IS_INTERPRETED else "cuda"


@pytest.fixture
def interpreter(device):
    if device != "cpu":
        pytest.skip("needs TRITON_INTERPRET=1")
    return interpreting


@pytest.fixture
def on_triton(device):
    """Forces the back end, and checks that it was the one to run."""
    with opforge.backend("triton"), opforge.explain() as calls:
        yield
    assert {call.backend for call in calls} == {"triton"}
