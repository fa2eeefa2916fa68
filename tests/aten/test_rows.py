"""Stock `rms_norm` and `cross_entropy` under `accelerate()`."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran, torchscript
from torch.utils.checkpoint import checkpoint

import opforge

NORM, LOSS = "npu_rms_norm", "npu_cross_entropy_loss"


def loss_of(x, gamma, target):
    return F.cross_entropy(F.rms_norm(x, gamma.shape, gamma), target)


def inputs(rows=6, dtype=torch.float32):
    x, gamma = torch.randn(rows, 40, dtype=dtype), torch.randn(40, dtype=dtype)
    return x.requires_grad_(), gamma.requires_grad_(), torch.randint(40, [rows])


def assert_like_stock(run, *kernels):
    """Returns have stock's values, dtypes and strides, and exactly these operators ran forward."""
    expected = run()
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        found = run()
    assert ran(calls) & {NORM, LOSS} == set(kernels)
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert_close(found, expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_large_calls_reach_the_kernels(mode):
    x, gamma, target = given = inputs(1 << 14)
    with opforge.accelerate(), opforge.explain() as calls, mode():
        found = [loss_of(*given)]
        found += torch.autograd.grad(found, given[:2]) if found[0].requires_grad else []
    exact = loss_of(x.double(), gamma.double(), target)
    assert_close(found, [exact, *torch.autograd.grad(exact, given[:2])][: len(found)])
    backwards = {f"{NORM}_backward", f"{LOSS}_backward"} if mode is torch.enable_grad else set()
    assert ran(calls) == {NORM, LOSS} | backwards


def test_small_calls_stay_with_pytorch():
    with opforge.accelerate(), opforge.explain() as calls:
        loss_of(*inputs())
    assert not ran(calls)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_the_forms_of_rms_norm():
    x = torch.randn(2, 3, 4, 5)
    assert_like_stock(lambda: F.rms_norm(x, [4, 5]), NORM)
    assert_like_stock(lambda: F.rms_norm(x.transpose(1, 2), [5], x[0, 0, 0], 0.5), NORM)
    assert_like_stock(lambda: F.rms_norm(x.half() / 1000, [5], x[0, 0, 0]), NORM)
    assert_like_stock(lambda: F.rms_norm(x, [5], x[0, 0, 0].half()))
    assert_like_stock(lambda: F.rms_norm(x.to(memory_format=torch.channels_last), [5]))


def test_the_forms_of_cross_entropy():
    x, target, weight = torch.randn(2, 3, 7), torch.randint(7, (2, 3)), torch.rand(7)
    options = {"ignore_index": int(target[0, 0]), "label_smoothing": 0.1}
    assert_like_stock(lambda: F.cross_entropy(x.mT, target, weight, **options), LOSS)
    assert_like_stock(lambda: F.cross_entropy(x.mT, target, reduction="none"), LOSS)
    assert_like_stock(lambda: F.cross_entropy(x[0], target[0], reduction="sum"), LOSS)
    assert_like_stock(torch.autocast("cpu")(lambda: F.cross_entropy(x[0].half(), target[0])), LOSS)
    assert_like_stock(lambda: F.cross_entropy(x.mT.contiguous(), target))
    assert_like_stock(lambda: F.cross_entropy(x[0], x[1].softmax(1)))
    assert_like_stock(lambda: F.cross_entropy(x[0, 0], target[0, 0]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, gamma, target: F.rms_norm(x, [39]),
        lambda x, gamma, target: F.rms_norm(x, []),
        lambda x, gamma, target: F.rms_norm(x, [6, 40], gamma),
        lambda x, gamma, target: F.cross_entropy(x, target + 40),
        lambda x, gamma, target: F.cross_entropy(x, target[1:]),
        lambda x, gamma, target: F.cross_entropy(x, target.int()),
        lambda x, gamma, target: F.cross_entropy(x, target, gamma),
        lambda x, gamma, target: F.cross_entropy(x.half(), target, gamma.detach()),
        lambda x, gamma, target: F.cross_entropy(x, target, label_smoothing=2.0),
    ],
)
def test_errors_are_stocks(call):
    given = inputs()
    with pytest.raises((RuntimeError, IndexError, ValueError)) as stock:
        call(*given)
    with opforge.accelerate(), opforge.backend("cpu"), pytest.raises(stock.type) as ours:
        call(*given)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_stock_lets_the_caller_change_can_be_changed(dtype):
    x, gamma, target = inputs(dtype=dtype)

    def run():
        hidden = x.clone() if dtype is torch.bfloat16 else x.detach().clone()
        loss = F.cross_entropy(logits := F.rms_norm(hidden, [40], gamma), target)
        hidden.zero_()
        logits.data.neg_()
        logits.zero_()
        return torch.autograd.grad(loss.div_(2), gamma)[0]

    assert_like_stock(run, NORM, LOSS)


def penalty(x, *others):
    (grad,) = torch.autograd.grad(loss_of(x, *others), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)[0]


def recomputed(x, *others):
    return torch.autograd.grad(checkpoint(loss_of, x, *others, use_reentrant=False), x)[0]


@pytest.mark.parametrize("use", [penalty, recomputed])
def test_autograds_features_run_the_kernels(use):
    given = inputs()
    assert_like_stock(lambda: use(*given), NORM, LOSS)


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_graphs_see_stock():
    class Model(torch.nn.Module):
        forward = staticmethod(loss_of)

    given, graphs = inputs(), []
    assert_like_stock(lambda: torch.func.grad(loss_of)(*given))
    for context in nullcontext, opforge.accelerate:
        with context(), opforge.backend("cpu"):
            exported = torch.export.export(Model(), given).run_decompositions()
            graphs.append([str(node.target) for node in exported.graph.nodes])
            assert "opforge" not in str(torchscript().trace(loss_of, given).graph)
    assert graphs[0] == graphs[1]


def test_the_gradient_replaces_log_probabilities_that_nothing_can_read_again():
    x, _, target = inputs()
    (expected,), kept = torch.autograd.grad(F.cross_entropy(x, target), x), []
    with opforge.accelerate(), opforge.backend("cpu"):
        loss = F.cross_entropy(x, target)
        address = loss.grad_fn.saved_tensors[1].data_ptr()
        grads = [torch.autograd.grad(loss, x, retain_graph=keep)[0] for keep in (True, False)]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: kept.append(it) or it, lambda it: it
        ):
            grads += torch.autograd.grad(F.cross_entropy(x, target), x)
        loss, log_prob, *_ = opforge.ops.npu_cross_entropy_loss(x, target)
        grads += torch.autograd.grad(loss, x)
    assert [each.data_ptr() == address for each in grads] == [False, True, False, False]
    assert_close((*grads, kept[1], log_prob), [expected] * 4 + [x.log_softmax(1)] * 2)


def test_a_backward_pass_that_failed_after_overwriting_cannot_be_repeated():
    x, _, target = inputs()
    with opforge.accelerate(), opforge.backend("cpu"):
        loss = F.cross_entropy(x, target)
        with loss.grad_fn.register_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            loss.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def both(function):
    """The result under `accelerate()`, and stock's."""
    with opforge.accelerate(), opforge.backend("cpu"):
        torch.manual_seed(0)
        found = function()
    torch.manual_seed(0)
    return found, function()


def test_a_gradients_graph_outlives_the_last_backward():
    def penalty():
        x, factor = torch.randn(4, 9, requires_grad=True), torch.ones((), requires_grad=True)
        loss = F.cross_entropy(x, torch.arange(4))
        (grad,) = torch.autograd.grad(loss, x, factor, create_graph=True)
        loss.backward()
        return torch.autograd.grad(grad.square().sum(), factor)

    assert_close(*both(penalty))


def test_a_weight_and_targets_that_stock_does_not_keep_may_change():
    def gradient():
        x, gain = torch.randn(2, 3, 9), torch.randn(9, requires_grad=True)
        weight, target = gain * 1, torch.randint(9, (2, 6))[:, ::2]
        loss = F.cross_entropy(F.rms_norm(x, [9], weight).mT, target)
        weight.zero_(), target.zero_()
        return torch.autograd.grad(loss, gain)

    assert_close(*both(gradient))


def test_a_smoothed_mean_over_targets_that_weigh_nothing_is_nan():
    arguments = torch.randn(2, 3), torch.tensor([0, 0]), torch.arange(3.0)
    assert all(map(torch.isnan, both(lambda: F.cross_entropy(*arguments, label_smoothing=0.1))))
