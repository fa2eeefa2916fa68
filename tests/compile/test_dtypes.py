"""Autocast, 16-bit scalars, casts, and fake tensors that differ from the real ones."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from compiled import assert_same, compiled, watched
from torch import nn

R = torch.randn


def both_passes(run, model, x):
    with torch.autocast("cpu", enabled=x.dtype is torch.float32):
        y = run(x)
    wave = torch.arange(y.numel()).sin().view(y.shape).to(y.dtype)
    grads = torch.autograd.grad(y, [*model.parameters()], wave)
    return y, torch.cat([each.flatten() for each in grads]).bfloat16()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16"])
def test_norms_of_16_bits_run_beside_our_kernels(dtype):
    norms = [
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.LayerNorm(6),
        nn.BatchNorm2d(4).eval(),
    ]
    stock = nn.Sequential(nn.Conv2d(3, 4, 1), *norms, nn.Tanh()).to(dtype)
    run = compiled(model := copy.deepcopy(stock))
    x = R(5, 3, 6, 6, dtype=dtype)
    with watched() as ran:
        found = both_passes(run, model, x)
        with torch.no_grad(), torch.autocast("cpu"):
            assert_same(run(x), stock(x), 2)
    expected = both_passes(stock, stock, x)
    assert_same(found, expected, 2)
    assert {"native_layer_norm", "native_layer_norm_backward"} <= {*ran.steps}
    assert not ran.refusals


def test_what_is_computed_from_a_norms_statistics_has_stocks_dtype():
    def f(x, gain):
        _, mean, deviation = torch.native_layer_norm(x, [8], gain, None, 1e-5)
        return mean[1:] * deviation[:-1] + 1

    inputs = R(5, 8).bfloat16(), R(8)
    with watched() as ran:
        assert_same(compiled(f)(*inputs), f(*inputs))
    assert not ran.refusals and not ran.operators


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_of_16_bit_embeddings(mode):
    def f(table):
        return F.embedding_bag(torch.arange(7), table, torch.tensor([0, 3]), mode=mode) * 2

    table = R(9, 8).bfloat16().requires_grad_()
    with watched() as ran:
        found, expected = [
            (y := g(table), torch.autograd.grad(y.sum(), table)) for g in (compiled(f), f)
        ]
    assert_same(found, expected)
    assert ran.steps and not ran.refusals


@torch.library.custom_op("opforge_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor) -> torch.Tensor:
    return x.double() / 3


misdescribed.register_fake(torch.empty_like)
misdescribed.register_autograd(lambda _, grad: (misdescribed(grad) + 1).to(grad, copy=True))


def test_pytorch_runs_a_graph_whose_fakes_are_wrong():
    def step(function):
        torch.manual_seed(0)
        y = function(x)
        return y, torch.autograd.grad(y.sum(), x), torch.rand(3)

    def f(x):
        return (misdescribed(x * torch.rand(4)) + 1).to(x, copy=True)

    x = R(3, 4, requires_grad=True)
    run = compiled(f)
    with watched() as ran:
        for _ in range(2):
            assert_same(step(run), step(f))
    assert len(ran.refusals) == 4


def test_a_hook_may_hand_back_another_dtype():
    def gradient(function):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda it: it):
            y = function(x)
        return torch.autograd.grad(y.sum(), x)

    def f(x):
        return x * x

    x = R(3, 4, requires_grad=True)
    assert_same(gradient(compiled(f)), gradient(f))


@torch.no_grad()
@pytest.mark.parametrize("falls_back", [False, True])
def test_autocast_casts_nothing_twice(falls_back):
    def f(x):
        with torch.autocast("cpu", enabled=False):
            exact = torch.baddbmm(x, x, x)
        return exact, torch.cdist(x, x + 1), x[x > 0] if falls_back else x @ x

    x = R(2, 30, 30)
    with torch.autocast("cpu"), watched() as ran:
        assert_same(compiled(f, fullgraph=True)(x), f(x))
    assert bool(ran.refusals) == falls_back


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_scalars_are_rounded_as_in_stock(dtype):
    def f(x, large, mask, number):
        products = x * large, large * x, x / large, x / mask.sum(), x * mask.sum(0, True)
        sums = x + large, x - 0.3337, 0.3337 - x, x.add(x.flip(0), alpha=0.3337)
        return products, sums, x * number, number * x, x / number, F.leaky_relu(x, 0.3337)

    run = compiled(f)
    inputs = (R(128) / 4).to(dtype), torch.tensor(65599.0), torch.ones(70_001, dtype=torch.bool)
    for number in 0.3337, 65599.0, 70001.0:
        with watched() as ran:
            torch.testing.assert_close(run(*inputs, number), f(*inputs, number), rtol=0, atol=0)
        assert not ran.refusals and {*ran.operators} <= {"flip", "convert_element_type"}


def test_a_fill_that_overflows_raises_as_stock_does():
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(lambda x: x.masked_fill(x > 0, -1e9))(R(5).half())


@torch.no_grad()
def test_attention_is_fused_only_across_casts_that_lose_nothing():
    def f(q, k, v):
        lossy = torch.float8_e4m3fn, torch.int32, torch.bool, torch.bfloat16
        weights = [(q @ k.mT).softmax(-1).to(dtype).float() for dtype in lossy]
        weights.append((q @ k.mT).int().float().softmax(-1))
        weights.append((q @ k.mT * 0).softmax(-1).view(torch.int32).float())
        q, k, half = q.bfloat16(), k.bfloat16(), v.bfloat16()
        kept = (q @ k.mT).softmax(-1, dtype=torch.float32).bfloat16() @ half
        return [each @ v for each in weights], kept

    inputs = [torch.randint(-4, 5, (2, 3, 5, 8)) / 4 for _ in range(3)]
    with watched() as ran:
        assert_same(compiled(f)(*inputs), f(*inputs))
    assert ran.steps.count("attention") == 1


ACTIVATIONS = [
    *(F.elu, F.celu, F.selu, F.hardtanh, F.relu6, F.relu, F.leaky_relu, F.hardswish),
    *(F.hardsigmoid, F.silu, torch.sigmoid, torch.tanh, torch.exp, torch.abs),
    lambda x: F.elu(x.clone(), inplace=True),
]


def test_special_values_pass_through_activations_and_their_gradients():
    def f(copies):
        return [activation(x) for activation, x in zip(ACTIVATIONS, copies, strict=True)]

    def outcome(function):
        copies = [values.clone().requires_grad_() for _ in ACTIVATIONS]
        results = function(copies)
        grads = torch.autograd.grad([each.sum() for each in results], copies)
        return results, [each.signbit() & (each == 0) for each in results[3:7]], grads

    # Stock's scalar tail treats some of them otherwise, so there are whole vectors.
    values = torch.tensor([math.nan, -0.0, 0, -90, -103, -1, 6, 3]).repeat(16)
    with watched() as ran:
        torch.testing.assert_close(
            outcome(compiled(f)), outcome(f), rtol=1e-5, atol=2e-45, equal_nan=True
        )
    assert ran.steps and not ran.refusals
