"""The default precision keeps each element accurate, and exact where stock is."""

import machines
import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, ran

import opforge
from opforge.backends.cpu.conv import winograd
from opforge.testing.elements import DATA, PRODUCTS, element_error
from opforge.testing.tolerance import ELEMENT_LIMIT, worst_element_error

R = torch.randn


@pytest.fixture(autouse=True)
def _as_if_integers_were_fast():
    with machines.forcing(int16=True):
        yield


def missed(product, dtype=torch.float32, setting="highest"):
    errors = {
        name: element_error(PRODUCTS[product], data, dtype, setting) for name, data in DATA.items()
    }
    return {name for name, error in errors.items() if error > ELEMENT_LIMIT}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("product", PRODUCTS)
def test_each_element_keeps_its_bound(product, dtype):
    assert not missed(product, dtype)


@pytest.mark.parametrize("product", PRODUCTS)
def test_the_cases_catch_what_high_precision_does(product):
    assert missed(product, setting="high") >= {"a huge element", "a selection", "counts"}


def test_the_cases_catch_an_unscreened_window(monkeypatch):
    monkeypatch.setattr(winograd, "screen_windows", lambda *_: None)
    assert missed("3 x 3 convolution") >= {"a huge element", "an impulse"}


@pytest.fixture(params=["accelerate", "compile"])
def by_default(request):
    """Runs a function as a user does, and checks that our kernel took it."""

    def run(function, *tensors):
        if request.param == "compile":
            function = torch.compile(function, backend="opforge", fullgraph=True)
        with opforge.accelerate(), opforge.explain() as calls:
            result = function(*tensors)
        assert ran(calls) and not ran(calls, "torch")
        return result

    return run


def test_a_product_with_the_identity_keeps_a_softmax(by_default):
    probabilities = (4 * R(1024, 512)).softmax(-1).bfloat16()
    found = by_default(lambda p, eye: p @ eye, probabilities, torch.eye(512).bfloat16())
    assert torch.equal(found, probabilities)


def test_a_mask_grows_by_its_windows_alone(by_default):
    mask = (torch.rand(1, 1, 64, 64) < 0.03).float().repeat(1, 32, 1, 1)
    found = by_default(lambda x, w: F.conv2d(x, w, padding=1), mask, torch.ones(32, 32, 3, 3))
    assert torch.equal(found > 0, F.max_pool2d(mask, 3, 1, 1) > 0)


@pytest.mark.parametrize("channels", [1, 32])
def test_a_pixel_with_no_data_leaves_other_windows_unchanged(channels, by_default):
    def layer(x, weight):
        return F.conv2d(x, weight)

    x, weight = R(2, 32, 40, 40), R(32, 32, 3, 3)
    clean = by_default(layer, x, weight)
    x[1, :channels, 21, 18] = 1e30
    found = by_default(layer, x, weight)
    clean[1, :, 19:22, 16:19] = found[1, :, 19:22, 16:19]
    assert torch.equal(found, clean)
    exact, terms = (F.conv2d(f(x.double()), f(weight.double())) for f in (torch.clone, torch.abs))
    assert worst_element_error(found, exact, terms) < ELEMENT_LIMIT


def test_npu_linear_in_float16_rounds_the_float32_product_once():
    x, weight = ((4 * torch.rand(rows, 1024) - 2).half() for rows in (1024, 256))
    with opforge.explain() as calls:
        found = opforge.ops.npu_linear(x, weight)
    assert ran(calls) == {"npu_linear"}
    torch.testing.assert_close(found.float(), x.float() @ weight.float().T, rtol=1e-3, atol=1e-3)
