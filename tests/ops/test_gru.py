"""Every way of using a GRU, through `accelerate()`, `opforge.nn` and `freeze`."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import assert_close, packed, ran
from torch import nn

import opforge
from opforge.dispatch import costs
from opforge.runtime import memory


@pytest.fixture(params=["accelerate", "nn", "freeze"])
def ours(request, monkeypatch):
    """Turns a stock module into a callable on our kernels that shares its parameters."""
    monkeypatch.setattr(costs, "is_small_training_step", lambda *_: False)

    def convert(stock):
        def call(*args):
            context = opforge.accelerate if request.param == "accelerate" else nullcontext
            with context(), opforge.explain() as calls:
                result = model(*args)
            assert ran(calls) == {"gru"} and not ran(calls, "torch")
            return result

        model = copy.copy(stock)
        if request.param == "nn":
            model.__class__ = getattr(opforge.nn, type(stock).__name__)
        elif request.param == "freeze":
            opforge.freeze(model)
        return call

    return convert


R = torch.randn
USES = {
    "plain": ({}, lambda: (R(6, 5, 7),)),
    "stacked, both ways": (
        {"num_layers": 3, "bidirectional": True},
        lambda: (R(6, 5, 7), R(6, 5, 9)),
    ),
    "batch first": ({"batch_first": True, "num_layers": 2}, lambda: (R(5, 6, 7), R(2, 5, 9))),
    "chunk of the features": ({"batch_first": True}, lambda: (R(5, 6, 14).chunk(2, -1)[1],)),
    "channels first": ({"batch_first": True}, lambda: (R(5, 7, 6).mT, R(1, 9, 5).mT)),
    "no bias": ({"bias": False}, lambda: (R(6, 5, 7),)),
    "unbatched": ({"bidirectional": True}, lambda: (R(6, 7), R(2, 9))),
    "unbatched, batch first": ({"batch_first": True}, lambda: (R(6, 7),)),
    "one step": ({"num_layers": 2}, lambda: (R(1, 1, 7), R(2, 1, 9))),
    "sorted": ({"batch_first": True}, lambda: (packed(R(6, 4, 7), [6, 6, 2, 1], True),)),
    "unsorted": (
        {"num_layers": 2, "bidirectional": True},
        lambda: (packed(R(6, 5, 7), [2, 6, 1, 4, 3]), R(4, 5, 9)),
    ),
    "empty batch": ({}, lambda: (R(4, 0, 7),)),
    "cell": ({"cell": True}, lambda: (R(5, 7), R(5, 9))),
    "cell, no state or bias": ({"cell": True, "bias": False}, lambda: (R(40, 7),)),
    "cell, unbatched": ({"cell": True}, lambda: (R(7), R(9))),
}


def tensors_of(result):
    if isinstance(result, torch.Tensor):
        return [result]
    output, final = result
    return [output if isinstance(output, torch.Tensor) else output.data, final]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("training", [False, True])
def test_uses(ours, use, training):
    options, inputs = USES[use]
    options = dict(options)
    stock = (nn.GRUCell if options.pop("cell", False) else nn.GRU)(7, 9, **options)
    model = ours(stock)
    for _ in range(3):  # the later calls are replays, on new tensors
        args = inputs()
        with torch.set_grad_enabled(training):
            found, expected = tensors_of(model(*args)), tensors_of(stock(*args))
        assert_close(found, expected)
        if found[0].numel():
            assert [each.is_contiguous() for each in found] == [
                each.is_contiguous() for each in expected
            ]
        if training:
            losses = (sum(each.sin().sum() for each in results) for results in (found, expected))
            assert_close(*(torch.autograd.grad(loss, list(stock.parameters())) for loss in losses))


@pytest.mark.parametrize("training", [False, True])
def test_a_replay_notices_every_change(training):
    model, x, hx = nn.GRU(7, 9), R(1, 3, 7), R(1, 3, 9)

    def check(x, hx):
        with torch.set_grad_enabled(training):
            expected = model(x, hx)
            with opforge.accelerate():
                for _ in range(2):
                    found = model(x, hx)
                    assert_close(found, expected)
                    assert found[0].requires_grad == expected[0].requires_grad

    check(x, hx)
    model.weight_hh_l0.data.mul_(2)
    model.bias_ih_l0.detach().numpy()[:] = 1
    check(x, hx)
    model.weight_hh_l0.data = R(9, 27).T / 3
    check(x, hx)
    check(R(1, 7, 3).mT, hx)
    check(x._neg_view(), hx)
    model.requires_grad_(False)
    check(x, hx)
    check(x.clone().requires_grad_(), hx)
    model.bfloat16()
    check(x.bfloat16(), hx.bfloat16())


def test_a_replay_does_not_read_freed_memory():
    model, x, hx = opforge.nn.GRU(7, 9).requires_grad_(False), R(1, 3, 7), R(2, 3, 9)[1:]
    model(x, hx)
    hx.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        opforge.ops.gru(x, hx, list(model.parameters()), True, 1, 0.0, True, False, False)


def test_outputs_may_be_changed_in_place(ours):
    stock, x = nn.GRU(7, 9), R(6, 5, 7, requires_grad=True)
    assert_close(
        *(torch.autograd.grad(each(x)[0].relu_().sum(), x) for each in (ours(stock), stock))
    )


def test_training_keeps_five_tensors_a_direction_and_inference_none(monkeypatch):
    model, x, saved = opforge.nn.GRU(7, 16, bidirectional=True), R(50, 4, 7), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, _ = model(x)
    assert sum(each.numel() for each in saved if len(each) == 50) == x.numel() + 5 * y.numel()

    asked, workspace = [], memory.workspace
    monkeypatch.setattr(
        memory, "workspace", lambda floats: asked.append(floats) or workspace(floats)
    )
    torch.set_num_threads(1)
    with torch.no_grad():
        model(R(500, 4, 7))
        model(R(5000, 4, 7))
    assert len(asked) == 2 and asked[0] == asked[1]


@pytest.mark.parametrize("wanted", range(6))
def test_backward_computes_only_what_is_needed(wanted):
    model, x, hx = opforge.nn.GRU(7, 9).requires_grad_(False), R(6, 5, 7), R(1, 5, 9)
    leaf = [x, hx, *model.parameters()][wanted].requires_grad_()
    y, grad = model(x, hx)[0], R(6, 5, 9)
    with torch.no_grad():
        (found,) = (each for each in y.grad_fn.apply(grad, None) if each is not None)
    assert_close(found, torch.autograd.grad(nn.GRU.forward(model, x, hx)[0], leaf, grad))


def test_results_may_be_detached_in_place(ours):
    for result in (
        ours(nn.GRUCell(7, 9))(R(5, 7)),
        *ours(nn.GRU(7, 9, batch_first=True))(R(5, 6, 7)),
    ):
        assert not result.detach_().requires_grad


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_residual_may_be_added_in_place_where_stock_allows_it(ours, batch_first):
    stock = nn.GRU(7, 7, batch_first=batch_first).requires_grad_(batch_first)
    x, grads = R(6, 5, 7, requires_grad=True), []
    for model in ours(stock), stock:
        z = x.clone()
        z += model(z)[0]
        grads.append(torch.autograd.grad(z.sin().sum(), x))
    assert_close(*grads)


def test_a_replay_notices_the_autocast_dtype():
    model, x, hx = nn.GRU(5, 7).bfloat16(), R(2, 3, 5).bfloat16(), R(1, 3, 7).bfloat16()
    with opforge.accelerate(), torch.no_grad():
        for lowered, result in (torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32):
            with torch.autocast("cpu", lowered):
                assert model(x, hx)[0].dtype is result
