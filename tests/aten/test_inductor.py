"""One run of Inductor, whose code calls our operators and insists on their strides."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran
from torch import nn
from torch._inductor import config

import opforge
from opforge.bench.building import can_compile


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.linear = nn.GRU(8, 128, batch_first=True), nn.Linear(128, 384)

    def forward(self, x):
        heads = self.linear(self.gru(x)[0]).unflatten(2, (12, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)


def step(model, call, x, grad):
    y = call(x)
    return y, torch.autograd.grad(y, list(model.parameters()), grad)


@pytest.mark.skipif(not can_compile(), reason="Inductor needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
# Probing for vector instructions and precompiling headers would take most of the time.
@config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_a_training_step_under_inductor():
    exact = copy.deepcopy(model := Model()).double()
    torch.compiler.reset()
    compiled = torch.compile(opforge.freeze(model), fullgraph=True)
    for _ in range(2):
        x, grad = torch.randn(4, 200, 8), torch.randn(4, 4, 200, 32)
        with opforge.accelerate(), opforge.explain() as calls:
            found = step(model, compiled, x, grad)
        assert_close(found, step(exact, exact, x.double(), grad.double()))
        assert ran(calls) >= {"gru", "gru_backward", "mm", "scaled_dot_product_attention"}
