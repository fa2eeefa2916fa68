"""Backward products that skip rows of zeros or read quantised weights, and the chunked loss."""

import pytest
import torch
import torch.nn.functional as F
from helpers import ran

import opforge
from opforge.backends import cpu
from opforge.nn._quantised import Quantised
from opforge.ops.rows import _linear_cross_entropy
from opforge.runtime import recording
from opforge.spec.quantised import WEIGHT_FORMATS
from opforge.testing.entries.quantised import exact_values
from opforge.testing.rounding import precision

R = torch.randn
LIMITS = {"highest": 1e-5, "high": 3e-3}


def gradient(rows, columns, live_share):
    return R(rows, columns) * (torch.rand(rows, 1) < live_share)


def assert_product(found, left, right, limit):
    """Checks each element against the size of its own terms, and that NaN lies where it should."""
    exact = left.double() @ right.double()
    assert torch.equal(found.isnan(), exact.isnan())
    sizes = left.double().norm(dim=1, keepdim=True) * right.double().norm(dim=0) / len(right) ** 0.5
    assert not ((found - exact).abs() > limit * sizes).any()


@pytest.mark.parametrize("setting", LIMITS)
@pytest.mark.parametrize(("live_share", "threads"), [(0, 2), (0.15, 1), (0.8, 5), (1, 2)])
def test_both_products_skip_rows_of_zeros(live_share, threads, setting):
    torch.set_num_threads(threads)
    grad, x, weight = gradient(517, 1100, live_share), R(517, 139), R(1100, 139)
    grad[5], grad[5, -1] = 0, 3  # a row that only its last element keeps alive
    with opforge.accelerate(), precision(setting), opforge.explain() as calls:
        for left, right in (grad, weight), (grad.T, x), (x.T, grad):
            assert "live_" in str(recording.record(cpu.matmul, left, right, None))
            with opforge.backend("cpu"):
                found = left @ right
            assert_product(found, left, right, LIMITS[setting] * 10)
    assert "mm" in ran(calls)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zero_times_infinity_is_still_nan(bad, dtype):
    grad, x, weight = (
        part.to(dtype) for part in (gradient(400, 600, 0.2), R(400, 150), R(600, 150))
    )
    grad[[0, 7, 399]] = 0
    x[399, 3] = weight[50, 9] = grad[20, 599] = bad
    with opforge.accelerate(), opforge.backend("cpu"):
        found = grad @ weight, grad.T @ x
    assert found[0][7, 9].isnan() and found[1][:, 3].isnan().all() and not found[0][7, :9].any()
    assert_product(found[0], grad, weight, 1e-2)
    assert_product(found[1], grad.T, x, 1e-2)


@pytest.mark.parametrize("setting", LIMITS)
@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
@pytest.mark.parametrize(("rows", "outputs", "depth"), [(300, 1111, 1400), (2, 37, 70)])
def test_the_backward_pass_reads_quantised_weights_in_place(rows, outputs, depth, weights, setting):
    weight = Quantised.of(R(outputs, depth), WEIGHT_FORMATS[weights], False)
    x, grad = R(rows, depth, requires_grad=True), gradient(rows, outputs - 16, 0.8)
    y = F.linear(x, weight[16:])
    with precision(setting), opforge.explain() as calls:
        (found,) = torch.autograd.grad(y, x, grad)
    assert ran(calls) == {f"linear_{weights}_backward"}
    assert_product(found, grad, exact_values(weight)[16:], LIMITS[setting] * 10)


@pytest.fixture
def head(monkeypatch):
    monkeypatch.setattr(_linear_cross_entropy, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(_linear_cross_entropy, "_SLAB_ELEMENTS", 20_000)
    target = torch.randint(900, (700,)).masked_fill(torch.rand(700) < 0.2, -100)
    return [part.requires_grad_() for part in (R(700, 40), R(900, 40) / 6, R(900))], target


def loss_and_gradients(x, weight, bias, target, /, **options):
    loss = F.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)
    return loss, *torch.autograd.grad(loss * 3, (x, weight, bias))


needs_the_loss = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch lacks it")


@needs_the_loss
@pytest.mark.parametrize(
    "case", ["mean", "sum", "weighted", "all ignored", "NaN in an ignored row"]
)
def test_linear_cross_entropy_in_chunks(head, case):
    tensors, target = head
    options = {"reduction": "sum" if case == "sum" else "mean"}
    if case == "weighted":
        options |= {"weight": torch.rand(900), "label_smoothing": 0.1}
    if case == "all ignored":
        target.fill_(-100)
    if "NaN" in case:
        target[-1], tensors[0].data[-1, 0] = -100, torch.nan
    wide = {name: it.double() if torch.is_tensor(it) else it for name, it in options.items()}
    exact = loss_and_gradients(*(part.double() for part in tensors), target, **wide)
    stock = F.linear_cross_entropy
    with opforge.accelerate(), opforge.explain() as calls:
        found = loss_and_gradients(*tensors, target, **options)
        with pytest.raises(IndexError, match="out of bounds"):
            loss_and_gradients(*tensors, target + 2000)
    assert F.linear_cross_entropy is stock
    chunks = [call.op for call in calls].count("npu_cross_entropy_loss")
    assert chunks == (1 if case == "all ignored" else 3)
    for own, wanted in zip(found, exact, strict=True):
        limit = 1e-5 * float(wanted.detach().nan_to_num().abs().max())
        torch.testing.assert_close(own.double(), wanted, rtol=0, atol=limit, equal_nan=True)


@needs_the_loss
def test_linear_cross_entropy_has_second_derivatives(head):
    (x, weight, _), target = head

    def curvature():
        loss = F.linear_cross_entropy(x, weight, target)
        return torch.autograd.grad(
            torch.autograd.grad(loss, x, create_graph=True)[0].norm(), weight
        )

    expected = curvature()
    with opforge.accelerate():
        torch.testing.assert_close(curvature(), expected)
