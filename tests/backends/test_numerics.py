"""Inputs chosen to expose the usual numerical faults."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_close, launch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from opforge import functional, jit, ops
from opforge.backends import cpu, reference
from opforge.backends.reference.dropout import philox_words, unpack_mask
from opforge.spec import philox


@pytest.mark.parametrize("width", [7, 17, 129, 2000])
def test_layer_norm_far_from_zero(backend, width):
    x = (torch.arange(3 * width) % 7).float().view(3, width)
    assert_close(functional.layer_norm(x + 30000, [width]), F.layer_norm(x.double(), [width]))


def test_layer_norm_when_a_row_begins_with_outliers(backend):
    x = torch.randn(4, 4096)
    x[:, :512] += 1e4
    assert_close(functional.layer_norm(x, [4096]), F.layer_norm(x.double(), [4096]))


def test_tiny_probabilities_are_subnormal_and_not_zero(backend):
    logits = torch.cat([torch.linspace(0, -103, 200), torch.tensor([-104.5, -1e4, -math.inf])])
    leaf, exact = logits[None].requires_grad_(), logits.double().softmax(0)
    with opforge.accelerate():
        losses = -functional.log_softmax(leaf, 1)[0, 0], F.cross_entropy(leaf, torch.tensor([0]))
        grads = [torch.autograd.grad(loss, leaf)[0][0] for loss in losses]
    for found in functional.softmax(logits, 0), *grads:
        torch.testing.assert_close(found[1:].double(), exact[1:], rtol=2e-5, atol=2**-148)
        assert found[:195].all() and not found[200:].any()


def test_long_sums_do_not_stall(backend):
    assert_close(functional.softmax(torch.zeros(3000).bfloat16(), 0), torch.full([3000], 1 / 3000))
    x = torch.cat([torch.zeros(1, 2), torch.full((2_000_000, 2), -0.1)])
    assert_close(functional.softmax(x, 0), x.double().softmax(0))
    assert_close(functional.softmax(x.T, 1), x.T.double().softmax(1))
    bias = torch.zeros(8, dtype=torch.bfloat16, requires_grad=True)
    functional.layer_norm(torch.randn(1500, 8).bfloat16(), [8], None, bias).sum().backward()
    assert bias.grad.tolist() == [1504] * 8


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_special_rows_stay_in_their_row(backend, name, dim, dtype):
    x = torch.randn(8, 19)
    x[0], x[1], x[2, 3:], x[3, 18], x[4, 0] = (
        -math.inf,
        torch.finfo(dtype).min,
        -math.inf,
        math.nan,
        math.inf,
    )
    x[5] -= 18000
    x[6] += 95
    x = x.to(dtype) if dim else x.to(dtype).T
    assert_close(getattr(functional, name)(x, dim), getattr(F, name)(x.double(), dim))


@pytest.mark.parametrize("batch", [3, 9])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_bad_sequence_does_not_reach_its_neighbours(backend, batch, value):
    model, x = opforge.nn.GRU(5, 7), torch.randn(3, batch, 5)
    x[1, 1, 4] = value
    assert_close(model(x), torch.nn.GRU.forward(model, x))


def test_a_gru_gives_the_same_however_its_input_is_cut(backend):
    model, x = opforge.nn.GRU(9, 21, 2), torch.randn(12, 6, 9)
    whole, state, frames = model(x)[0], None, []
    for frame in x.split(1):
        y, state = model(frame, state)
        frames.append(y)
    assert_close(torch.cat(frames), whole)
    assert_close(torch.cat([model(rows)[0] for rows in x.split([1, 5], 1)], 1), whole)


def test_a_small_gru_state_keeps_its_digits(backend):
    model, x = opforge.nn.GRU(9, 21, bias=False), 1e-6 * torch.randn(5, 3, 9)
    found = model(x)
    assert_close(found, torch.nn.GRU.forward(model.double(), x.double()))


def test_philox_gives_the_published_words():
    def words(*arguments):
        return [f"{word:08x}" for word in philox_words(*map(torch.tensor, arguments)).tolist()]

    assert words(0, 0, 0) == ["6627e8d5", "e169c58d", "bc57ac4c", "9b00dbd8"]
    assert words(-1, -1, -1) == ["408f276d", "41c83b0e", "a20bc7c6", "6d5451fd"]


@pytest.mark.parametrize("target", jit.host_targets().values(), ids=lambda target: target.name)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("p", [1e-4, 0.1, 0.5, 0.9, 1.0])
def test_masks_are_the_same_bits_everywhere(target, threads, p):
    torch.set_num_threads(threads)
    seed = philox.new_seed(torch.device("cpu"))
    with jit.use_target(target):
        assert torch.equal(
            launch(cpu.draw_mask, seed, 200_001, p), reference.draw_mask(seed, 200_001, p)
        )


@pytest.mark.parametrize(("shape", "dim"), [((7, 3, 13), 2), ((7, 3, 45), 1)])
def test_a_mask_depends_on_the_logical_index_alone(backend, shape, dim):
    torch.manual_seed(1)
    expected = unpack_mask(
        reference.draw_mask(philox.new_seed(torch.device("cpu")), 945, 0.3), shape
    )
    for x in torch.zeros(shape), torch.zeros(shape[::-1]).permute(2, 1, 0):
        torch.manual_seed(1)
        assert torch.equal(functional.add_softmax_dropout(x, p=0.3, dim=dim) != 0, expected)


def test_masks_have_the_right_rate_and_are_independent():
    size, p = 1 << 20, 0.3
    seeds = [philox.new_seed(torch.device("cpu")) for _ in range(2)]
    a, b = (
        unpack_mask(launch(cpu.draw_mask, seed, size, p), (size,)).double() - (1 - p)
        for seed in seeds
    )
    five_sigma = 5 / math.sqrt(size)
    assert abs(a.mean()) < five_sigma * math.sqrt(p * (1 - p))
    for other in b, *(a.roll(lag) for lag in (1, 2, 8, 32, 64, size // 2)):
        assert abs((a * other).mean()) < 1.5 * five_sigma * p * (1 - p)


def test_dropping_everything_or_nothing(backend):
    x = torch.randn(4, 9)
    assert not functional.add_softmax_dropout(x, p=1.0).any()
    assert_close(functional.add_softmax_dropout(x, p=0.9, training=False), x.softmax(-1))


@st.composite
def views(draw, *shape):
    """Any strides and offset over one buffer, overlapping ones included."""
    strides = [draw(st.sampled_from([0, 1, 1, 2, 7, 64])) for _ in shape]
    return torch.randn(
        9000, generator=torch.Generator().manual_seed(draw(st.integers(0, 9)))
    ).as_strided(shape, strides, draw(st.integers(0, 17)))


@given(st.data(), *[st.integers(1, 40)] * 3)
def test_products_of_arbitrary_views(data, rows, depth, columns):
    x, weight, bias, grad = (
        data.draw(views(*shape))
        for shape in ((rows, depth), (columns, depth), (columns,), (rows, columns))
    )
    with opforge.backend("cpu"):
        found = ops.npu_linear(x, weight, bias), *ops.npu_linear_backward(grad, x, weight)

    def products(x, weight, bias, grad):
        return x @ weight.T + bias, grad @ weight, grad.T @ x

    # Repeated elements can cancel, so the error is judged against the size of the terms.
    wide = [each.double() for each in (x, weight, bias, grad)]
    for result, exact, size in zip(found, products(*wide), products(*map(abs, wide)), strict=True):
        assert ((result - exact).abs() <= 1e-6 * size).all()


@given(st.data(), *[st.integers(1, 9)] * 4, st.booleans())
def test_grus_of_arbitrary_views(data, steps, batch, inputs, hidden, both):
    shapes = [(3 * hidden, inputs), (3 * hidden, hidden), (3 * hidden,), (3 * hidden,)] * (1 + both)
    tensors = [
        data.draw(views(*shape))
        for shape in ((steps, batch, inputs), (1 + both, batch, hidden), *shapes)
    ]
    grad = data.draw(views(steps, batch, (1 + both) * hidden))

    def run(gru, tensors):
        x, hx, *params = leaves = [each.detach().requires_grad_() for each in tensors]
        y, final = gru(x, hx, params, True, 1, 0.0, False, both, False)
        grads = torch.autograd.grad(y, leaves, grad.to(y.dtype))
        return torch.cat([each.flatten() for each in (y, final, *grads)])

    with opforge.backend("cpu"):
        assert_close(run(ops.gru, tensors), run(torch.gru, [each.double() for each in tensors]))


def test_autocast_does_not_reach_into_an_operator(backend):
    x = torch.randn(9, 64)
    with torch.autocast("cpu"):
        y = ops.npu_linear(x, x)
    assert y.dtype is torch.float32
    assert_close(y, x.double() @ x.double().T)
