"""Tensors of more than 2^31 elements. Needs about 18 GB of memory: `pytest -m slow`."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close

import opforge
from opforge import functional, ops
from opforge.backends.reference.dropout import philox_words
from opforge.runtime import memory
from opforge.spec import philox

pytestmark = pytest.mark.slow
ROWS, WIDTH, LAST = (1 << 21) + 4, 1024, 8  # the last rows lie on both sides of element 2^31


@pytest.fixture(autouse=True)
def on_kernels(monkeypatch):
    monkeypatch.undo()  # filling each result with NaN would take longer than the kernel
    with opforge.backend("cpu"):
        yield
    memory.empty_cache()


@pytest.fixture(scope="module")
def x():
    """The last rows differ from all the others, so that an offset that wraps would show."""
    x = torch.randn(WIDTH).half().repeat(ROWS, 1)
    x[-LAST:] = torch.randn(LAST, WIDTH)
    return x


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("shape", [(-1, WIDTH), (-1, 128), (-1, 16, 64)], ids=str)
def test_softmax_both_ways(x, name, shape):
    backward = f"_{name}_backward_data"
    y = getattr(functional, name)(x.view(shape), 1)
    grad = getattr(torch.ops.opforge, backward)(x.view(shape), y, 1, x.dtype)
    end = x[-LAST:].view(shape).double()
    assert_close(y[-len(end) :], getattr(F, name)(end, 1))
    assert_close(
        grad[-len(end) :], getattr(torch, backward)(end, y[-len(end) :].double(), 1, end.dtype)
    )


def test_layer_norm_both_ways(x):
    y, mean, rstd = torch.ops.opforge._layer_norm(x, [WIDTH], None, None, 1e-5)
    end = x[-LAST:].double().requires_grad_()
    assert_close(y[-LAST:], exact := F.layer_norm(end, [WIDTH]))
    grad, bias = y.abs_(), torch.zeros(WIDTH)
    grad_x, _, grad_bias = ops.npu_layernorm_grad(grad, x, [WIDTH], mean, rstd, None, bias)
    assert_close(grad_x[-LAST:], torch.autograd.grad(exact, end, grad[-LAST:].double()))
    assert_close(grad_bias, (ROWS - LAST) * grad[0].double() + grad[-LAST:].sum(0), x.dtype)


def last_kept(seed, p):
    index = torch.arange((ROWS - LAST) * WIDTH // 8, ROWS * WIDTH // 8)
    words = philox_words(index, *seed)
    return (torch.stack([words & 0xFFFF, words >> 16], -1) >= philox.threshold(p)).view(LAST, -1)


def test_dropout_both_ways(x):
    seed = philox.new_seed(x.device)
    y, mask = torch.ops.opforge._dropout(x, seed, 0.5)
    assert torch.equal(mask[-LAST:], last_kept(seed, 0.5))
    assert torch.equal(y[-LAST:], 2 * x[-LAST:] * mask[-LAST:])
    assert torch.equal(torch.ops.opforge._dropout_backward(x, mask, 2.0)[-LAST:], y[-LAST:])


@pytest.mark.parametrize("byte_mask", [False, True])
def test_the_fused_kernel_both_ways(x, byte_mask):
    seed, options = philox.new_seed(x.device), (0.5, 0.5, 1, byte_mask)
    mask, probabilities, y = torch.ops.opforge._add_softmax_dropout(x, x[0], seed, *options)
    end = x[-LAST:].double().requires_grad_()
    exact = 2 * (0.5 * end + x[0]).softmax(1) * last_kept(seed, 0.5)
    assert_close(y[-LAST:], exact)
    del y
    grad, _ = torch.ops.opforge._add_softmax_dropout_backward(
        x, mask, probabilities, *options, False
    )
    assert_close(grad[-LAST:], torch.autograd.grad(exact, end, end.detach()))


def test_linear_both_ways(x):
    weight = torch.randn(4, WIDTH).half() / 32
    y = ops.npu_linear(x, weight)
    assert_close(y[-LAST:], x[-LAST:].double() @ weight.double().T)
    y[:-LAST] = 0
    grad_x, grad_weight = ops.npu_linear_backward(y, x, weight)
    assert_close(grad_x[-LAST:], y[-LAST:].double() @ weight.double())
    assert_close(grad_weight, y[-LAST:].double().T @ x[-LAST:].double())
