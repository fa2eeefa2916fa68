"""RMS norm, the norms of a sum, masked softmax and cross-entropy: arguments, edges and autograd."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_refused, ran
from samples import VALID, Z

import opforge
from opforge import ops


def assert_change_refused(op, message, **changes):
    assert_refused(getattr(ops, op), message, **VALID[op] | changes)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("npu_rms_norm", {"gamma": Z(())}, "gamma must have the shape of the last axes of self"),
        ("npu_rms_norm", {"gamma": Z(5).half()}, "gamma must have the dtype of self"),
        ("npu_add_rms_norm", {"x2": Z(3, 5).half()}, "x2 must have the dtype of x1"),
        ("npu_scaled_masked_softmax", {"mask": Z(2, 3, 5).bool()}, "mask must broadcast"),
        ("npu_scaled_masked_softmax", {"x": Z(5), "fixed_triu_mask": True}, "at least 2"),
        ("npu_scaled_masked_softmax", {"scale": 1j}, "scale must be real"),
        ("npu_cross_entropy_loss", {"input": Z(3, 5, 1)}, "input must have 2 dimensions"),
        ("npu_cross_entropy_loss", {"input": Z(3, 0)}, "at least one class"),
        ("npu_cross_entropy_loss", {"reduction": "max"}, "reduction must be one of"),
        ("npu_cross_entropy_loss", {"label_smoothing": 1.5}, "label_smoothing must be in [0, 1]"),
        ("npu_cross_entropy_loss", {"weight": Z(5).requires_grad_()}, "weight has no derivative"),
        ("npu_cross_entropy_loss", {"target": torch.tensor([0, 5, -100])}, "but got 5"),
        (
            "npu_cross_entropy_loss",
            {"target": torch.tensor([0, -1, 4])},
            "target must be in [0, 5)",
        ),
    ],
)
def test_messages(op, changes, message):
    assert_change_refused(op, re.escape(message), **changes)


def block(x, residual, gamma, beta, mask, target):
    y, _, _, x = ops.npu_add_layer_norm(x, residual, gamma, beta)
    y, _, x = ops.npu_add_rms_norm(x, ops.npu_scaled_masked_softmax(y, mask, 2), gamma)
    y = ops.npu_rms_norm(y, beta)[0] + ops.npu_gemma_rms_norm(x, gamma)[0]
    y = ops.npu_layer_norm_eval(ops.npu_scaled_masked_softmax(y, mask, 3, True), [5], gamma)
    loss, log_prob, *_ = ops.npu_cross_entropy_loss(y, target, None, "mean", 2, 0.1)
    return loss[0] + log_prob[:, 0].sum()


def plain_block(x, residual, gamma, beta, mask, target):
    x = x + residual
    x = x + (2 * F.layer_norm(x, [5], gamma, beta)).masked_fill(mask, -1e4).softmax(-1)
    y = F.rms_norm(F.rms_norm(x, [5], gamma, 1e-6), [5], beta, 1e-6)
    y = 3 * (y + F.rms_norm(x, [5], 1 + gamma, 1e-6))
    y = y.masked_fill(mask.new_ones(x.shape).triu(1), -1e4).softmax(-1)
    y = F.layer_norm(y, [5], gamma)
    loss = F.cross_entropy(y, target, ignore_index=2, label_smoothing=0.1)
    return loss + y.log_softmax(1)[:, 0].sum()


def block_inputs(rows=4):
    floats = [torch.randn(shape).requires_grad_() for shape in [(rows, 5)] * 2 + [(5,)] * 2]
    return *floats, torch.arange(5) == 1, torch.arange(rows) % 5


def doubled(inputs):
    return [each.double() if each.is_floating_point() else each for each in inputs]


def gradients(function, *inputs, **options):
    return torch.autograd.grad(function(*inputs), inputs[:4], **options)


def second_derivatives(function, *inputs):
    penalty = sum(each.square().sum() for each in gradients(function, *inputs, create_graph=True))
    return torch.autograd.grad(penalty, inputs[:4])


def per_sample_gradients(function, x, residual, gamma, beta, mask, target):
    run = torch.func.vmap(torch.func.grad(function, 2), (0, None, None, None, 0, 0))
    masks, targets = torch.stack([mask, ~mask]), torch.stack([target, target.flip(0)])
    return run(torch.stack([x, -x]), residual, gamma, beta, masks, targets)


def tangent(function, x, *others):
    return torch.func.jvp(lambda x: function(x, *others), (x,), (x.cos(),))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", [gradients, second_derivatives, per_sample_gradients, tangent])
def test_derivatives(use):
    inputs = block_inputs()
    assert_close(use(block, *inputs), use(plain_block, *doubled(inputs)))


def test_one_compiled_graph_runs_the_kernels_for_any_number_of_rows():
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows, stance in (7, "default"), (9, "fail_on_recompile"):
        inputs = block_inputs(rows)
        with opforge.explain() as calls, torch.compiler.set_stance(stance):
            found = gradients(compiled, *inputs)
        assert {"npu_add_layer_norm_backward", "npu_cross_entropy_loss_backward"} <= ran(calls)
        assert_close(found, gradients(plain_block, *doubled(inputs)))


def test_a_sum_is_normalised_as_it_was_rounded(backend):
    x1, x2, gamma = (torch.randn(4, 40) + 300).half(), torch.randn(4, 40).half(), torch.randn(40)
    y, mean, rstd, x = ops.npu_add_layer_norm(x1, x2, gamma, gamma)
    assert torch.equal(x, x1 + x2)
    assert torch.equal(y, ops.npu_layer_norm_eval(x, [40], gamma, gamma))
    variance, exact_mean = torch.var_mean(x.double(), 1, correction=0, keepdim=True)
    assert_close((mean, rstd), (exact_mean, (variance + 1e-5).rsqrt()))
    assert mean.dtype == rstd.dtype == torch.float32


def test_mixed_addends_promote(backend):
    inputs = torch.randn(4, 9).half(), torch.randn(4, 9), torch.randn(9), torch.randn(9)
    y = ops.npu_add_layer_norm(*(each.requires_grad_() for each in inputs))[0]
    exact = F.layer_norm(inputs[0].double() + inputs[1], [9], *doubled(inputs[2:]))
    assert y.dtype is torch.float32
    assert_close(*((each, torch.autograd.grad(each.sin().sum(), inputs)) for each in (y, exact)))


def test_the_sum_alone_and_no_statistic_carries_a_gradient(backend):
    x1, x2 = torch.randn(2, 3, 5, requires_grad=True)
    _, rstd, x = ops.npu_add_rms_norm(x1, x2, torch.ones(5))
    assert not rstd.requires_grad
    assert all(each.eq(1).all() for each in torch.autograd.grad(x.sum(), (x1, x2)))


def test_gemma_adds_its_one_in_float32(backend):
    x, gamma = torch.randn(8, 64).bfloat16(), torch.full([64], 2**-8).bfloat16()
    assert torch.equal(
        ops.npu_gemma_rms_norm(x, gamma)[0], ops.npu_rms_norm(x, 1 + gamma.float())[0]
    )


def test_a_mask_replaces_scores_and_does_not_hide_them(backend):
    x = torch.tensor([[math.nan, 1, 2], [math.inf, 5, 5], [7, -2e4, -2e4]]).requires_grad_()
    full = torch.tensor([[1, 0, 0], [1, 1, 1], [1, 0, 0]]).bool()
    for mask in full, full[:, 1:2]:
        results = ops.npu_scaled_masked_softmax(x, mask), x.masked_fill(mask, -1e4).softmax(-1)
        assert_close(*((y, torch.autograd.grad(y[:, 1].sum(), x)) for y in results))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ([0, 2, 3], {}),
        ([1, 2, 3], {"reduction": "none"}),
        ([0, 2, 3], {"label_smoothing": 0.1, "reduction": "none"}),
        ([0, 2, 3], {"weight": torch.tensor([1.0, 2, 0, 3])}),
        ([0, 2, 7], {"ignore_index": 7}),
        ([-100] * 3, {}),
    ],
)
def test_cross_entropy_at_its_edges(backend, target, options):
    x = torch.tensor([[1, -math.inf, 0, 2], [3e4, 3e4 + 1, 3e4, 0], [0, 0, 1, -50]])
    inputs = x.requires_grad_(), torch.tensor(target)
    loss, log_prob, *zlosses = ops.npu_cross_entropy_loss(*inputs, **options)
    expected = F.cross_entropy(*inputs, **options).view(-1)
    assert_close(*((each, torch.autograd.grad(each.sum(), x)) for each in (loss, expected)))
    assert_close(log_prob, x.log_softmax(1))
    assert [each.shape for each in zlosses] == [(0,), (0,)]


def test_a_target_changed_behind_autograds_back_is_never_an_address():
    x, target = torch.randn(2, 4, requires_grad=True), torch.tensor([1, 2])
    loss = ops.npu_cross_entropy_loss(x, target)[0]
    target.data[0] = 1 << 40
    loss.backward()
    assert x.grad[0].eq(0).all() and x.grad[1].ne(0).all()


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(monkeypatch):
    monkeypatch.undo()  # filling each result with NaN would take longer than the kernel
    x, mask = torch.randn(1024).half().repeat((1 << 21) + 4, 1), torch.rand(1024) < 0.5
    x[-8:] = torch.randn(8, 1024)
    for run in (
        lambda x: ops.npu_rms_norm(x, mask.half())[0],
        lambda x: ops.npu_scaled_masked_softmax(x, mask),
        lambda x: ops.npu_cross_entropy_loss(x, Z(len(x)).long(), None, "none")[0],
    ):
        ends = []
        for rows in x.detach().requires_grad_(), x[-8:].clone().requires_grad_():
            y = run(rows)
            ends.append((y[-8:].clone().detach(), torch.autograd.grad(y, rows, y)[0][-8:].clone()))
            del y
        assert_close(*ends)
        opforge.empty_cache()
