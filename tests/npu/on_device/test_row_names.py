"""The row operators under their `torch_npu` names."""

import torch
import torch_npu
from helpers import assert_close, ran

import opforge


def step(ops, x, gamma, mask, target):
    y, _, _, summed = ops.npu_add_layer_norm(x, x.sin(), gamma, gamma)
    y = ops.npu_add_rms_norm(summed, ops.npu_scaled_masked_softmax(y, mask, 2), gamma)[0]
    y = ops.npu_gemma_rms_norm(ops.npu_layer_norm_eval(y, [5]), gamma)[0]
    y = ops.npu_scaled_masked_softmax(y, mask, fixed_triu_mask=True)
    loss = ops.npu_cross_entropy_loss(ops.npu_rms_norm(y, gamma)[0], target)[0]
    return loss, *torch.autograd.grad(loss, (x, gamma))


def test_they_run_both_ways_on_the_kernels():
    x, gamma = torch.randn(4, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    inputs = x, gamma, torch.arange(5) == 1, torch.arange(4)
    with opforge.explain() as calls:
        found = step(torch_npu, *(each.npu() for each in inputs))
    assert all(each.is_npu for each in found) and not ran(calls, "reference")
    assert {"npu_rms_norm_backward", "npu_cross_entropy_loss_backward"} <= ran(calls)
    assert_close(found, step(opforge.ops, *inputs))
