import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    warnings.filterwarnings("error", "PyTorch will run a graph")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
