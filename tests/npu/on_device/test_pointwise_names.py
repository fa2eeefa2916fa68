"""The elementwise operators and the compositions, under their `torch_npu` names."""

import pytest
import torch
import torch_npu
from helpers import assert_close
from test_pointwise import ADAM, VALID
from torch.utils._pytree import tree_leaves

from opforge import ops


@pytest.mark.parametrize("name", VALID)
def test_both_ways_on_the_device(name):
    def run(function, device):
        torch.manual_seed(0)
        arguments = {
            key: (torch.randn(each.shape) if each.is_floating_point() else each + 85).to(device)
            if torch.is_tensor(each)
            else each
            for key, each in VALID[name].items()
        }
        floats = [x for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]
        leaves = [each.requires_grad_() for each in floats]
        torch.manual_seed(1)
        y, *others = tree_leaves(function(**arguments))
        return y, *others, *(torch.autograd.grad(y.sum(), leaves) if y.requires_grad else ())

    found = run(getattr(torch_npu, name), "npu")
    assert all(each.is_npu for each in found)
    assert_close(found, run(getattr(ops, name), "cpu"), torch.float32)


def test_pythons_own_forms():
    x = torch.randn(4)
    assert_close(torch_npu.npu_gelu(x.npu(), "tanh"), ops.npu_gelu(x, approximate="tanh"))
    assert_close(torch_npu.fast_gelu(input=x.npu()), ops.npu_fast_gelu(x))
    state = torch.rand(3, 4)
    on_device = state.npu()
    torch_npu.npu_apply_adam_w(**ADAM | {"grad": x.npu()}, out=on_device.unbind())
    ops.npu_apply_adam_w(**ADAM | {"grad": x}, out=state.unbind())
    assert_close(on_device, state)
