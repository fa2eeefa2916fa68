import pytest
import torch

from opforge.npu.device._settings import settings


@pytest.fixture(autouse=True)
def _ordinary_device():
    switches = settings.switches.copy()
    yield
    settings.switches.update(switches)
    torch.npu.set_device(0)
    torch.npu.set_per_process_memory_fraction(1.0)


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setattr(settings, "strict", True)
