import warnings

import pytest
import torch

from opforge.runtime import memory


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    warnings.filterwarnings("error", "PyTorch will run a graph")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


@pytest.fixture(autouse=True)
def _poisoned_results(monkeypatch):
    """Small results come from `memory.empty` too, which the whole suite fills with NaN."""
    monkeypatch.setattr(memory, "allocation", lambda *layout: (memory.empty, layout))
