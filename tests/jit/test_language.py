"""The kernel language: vector maths, number formats and tails."""

import math

import pytest
import torch
from helpers import launch

from opforge import jit
from opforge.jit import Int, Pointer, Team, kernel, vectors


@pytest.fixture(params=jit.host_targets().values(), ids=lambda target: target.name)
def target(request):
    with jit.use_target(request.param):
        yield request.param


@kernel
def map_kernel(team: Team, x: Pointer, y: Pointer, size: Int, *, function: str):
    for at in vectors(*team.share(size), unroll=2):
        y[at] = getattr(jit, function)(x[at]) if function else x[at]


def mapped(x, function="", dtype=torch.float32):
    y = torch.empty(x.shape, dtype=dtype)
    launch(map_kernel, 2, x, y, x.numel(), function=function)
    return y


def floats_of_every_size():
    """One in 1,009 of all bit patterns, and a fine grid where the functions bend."""
    patterns = torch.arange(-(2**31), 2**31, 1009).int().view(torch.float32)
    return torch.cat([patterns, torch.linspace(-90, 90, 1_000_001)])


@pytest.mark.parametrize(
    ("function", "lowest", "highest", "bound"),
    [
        ("exp", -87.3, 88.72, 3e-7),
        ("exp_nonpositive", -87.3, 0, 5e-7),
        ("sigmoid", -87, math.inf, 3.5e-7),
        ("tanh", -math.inf, math.inf, 3.5e-7),
        ("log", 2**-126, 3.4e38, 3e-7),
        ("sin", -math.inf, math.inf, 3e-7),
        ("cos", -math.inf, math.inf, 3e-7),
    ],
)
def test_stated_errors(target, function, lowest, highest, bound):
    x = floats_of_every_size()
    x = x[(x >= lowest) & (x <= highest)]
    exact = getattr(x.double(), function.partition("_")[0])()
    assert ((mapped(x, function) - exact).abs() <= bound * exact.abs()).all()


@pytest.mark.parametrize(
    ("function", "formula", "bound", "growth"),
    [
        ("normal_pdf", lambda x: (-x * x / 2).exp() / math.sqrt(2 * math.pi), 3e-7, 4e-8),
        ("normal_cdf", lambda x: (-x / math.sqrt(2)).erfc() / 2, 8e-7, 7e-8),
    ],
    ids=["pdf", "cdf"],
)
def test_the_normal_distribution(target, function, formula, bound, growth):
    x = torch.cat([floats_of_every_size(), torch.tensor([math.inf, -math.inf])])
    found, exact = mapped(x, function), formula(x.double())
    within = (found - exact).abs() <= (bound + growth * x.square()) * exact
    assert within[x.abs() <= 12.9].all()
    assert ((found - exact).abs() < 1e-37)[x.abs() > 12.9].all()
    assert torch.equal(found[x.abs() > 13.25], exact[x.abs() > 13.25].round().float())
    assert torch.equal(found.isnan(), x.isnan())


def test_the_ends_of_the_range(target):
    x = floats_of_every_size()
    x = torch.cat([x, torch.tensor([math.inf, -math.inf])])
    exp, sigmoid, tanh = (mapped(x, name) for name in ("exp", "sigmoid", "tanh"))
    assert ((exp - x.double().exp()).abs() < 2**-147)[x < -87.4].all()
    assert (exp[x < -104] == 0).all()
    assert (exp[x > 88.73] == math.inf).all()
    assert (sigmoid[x < -89] == 0).all()
    assert (sigmoid[x > 20] == 1).all()
    assert torch.equal(tanh[x.abs() > 10], x[x.abs() > 10].sign())
    for result in exp, sigmoid, tanh:
        assert torch.equal(result.isnan(), x.isnan())
    assert mapped(torch.zeros(1), "exp").item() == 1
    ends = mapped(torch.tensor([0, -87.7, -math.inf, math.nan]), "exp_nonpositive")
    assert ends[:3].tolist() == [1, 0, 0] and ends[3].isnan()
    assert mapped(torch.tensor([math.nan, math.inf]), "log").isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_match_torch(target, dtype):
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    torch.testing.assert_close(mapped(halves), halves.float(), **exactly)
    ties = halves.float()[:-1] / 2 + halves.float()[1:] / 2
    x = torch.cat([floats_of_every_size(), halves.float(), ties, torch.tensor([65519.9, 65520])])
    torch.testing.assert_close(mapped(x, dtype=dtype), x.to(dtype), **exactly)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tail_touches_only_its_own_elements(target, dtype):
    x = torch.arange(1, 65).to(dtype)
    for size in range(64):
        y = torch.zeros_like(x)
        launch(map_kernel, 1, x, y, size, function="")
        assert torch.equal(y, x * (torch.arange(64) < size))


@kernel
def product_kernel(team: Team, left: Pointer, right: Pointer, product: Pointer, size: Int):
    left, right, product = jit.in_any_order(left, right, product)
    for at, (early,) in jit.pipelined(*team.share(size), lambda at: [left[at]], joined=2):
        product[at] = early * right[at]


def test_bfloat16_in_any_order_rounds_as_torch_does(target):
    """Every value, NaNs of every payload included, times random others; ties are common."""
    left = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).repeat(8)[:-3]
    right, product = left[torch.randperm(len(left))], torch.empty_like(left)
    launch(product_kernel, 2, left, right, product, len(left))
    exact = (left.float() * right.float()).bfloat16()
    torch.testing.assert_close(product, exact, rtol=0, atol=0, equal_nan=True)


def test_a_traced_value_is_not_a_python_bool():
    @kernel
    def branches(team: Team, size: Int):
        if size > 0:
            pass

    with pytest.raises(TypeError, match="no truth"):
        launch(branches, 1, 3)


def test_a_kernel_may_not_capture_variables():
    captured = 1
    with pytest.raises(TypeError, match="cache key"):
        kernel(lambda team: captured)
