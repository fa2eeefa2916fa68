"""Kinds of fault that other implementations of these operators shipped, on both back ends.

Strides, odd widths and tails are the contract suite's. Rounding is in `test_numerics.py`, stale
weights in `test_modules.py`, forks in `test_process.py`, and 32-bit offsets in `test_huge.py`.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import opforge
from opforge import functional, ops
from opforge.aten import _switch

R = torch.randn


def with_grads(function, *tensors):
    leaves = [None if each is None else each.detach().requires_grad_() for each in tensors]
    y = function(*leaves)
    grad = torch.arange(y.numel()).cos().bfloat16().view(y.shape).to(y.dtype)
    return y, torch.autograd.grad(y, [each for each in leaves if each is not None], grad)


@pytest.mark.parametrize(
    ("shape", "offset", "has_weight"),
    [((3, 5, 24), 0, True), ((6, 17), 4, True), ((6, 129), 4, True), ((1031, 7), 0, False)],
    ids=["leading axes", "17 lanes", "129 lanes", "a last block of rows, and a bias alone"],
)
def test_layer_norm_counts_every_row_and_column_once(backend, shape, offset, has_weight):
    tensors = R(shape) + offset, R(shape[-1]) if has_weight else None, R(shape[-1])
    wide = [each if each is None else each.double() for each in tensors]
    assert_close(
        with_grads(lambda x, *each: functional.layer_norm(x, shape[-1:], *each), *tensors),
        with_grads(lambda x, *each: F.layer_norm(x, shape[-1:], *each), *wide),
    )


def test_no_gradient_is_summed_in_bfloat16(backend):
    ones = torch.ones(1500, 8, dtype=torch.bfloat16)
    bias, weight = (each.clone().requires_grad_() for each in (ones[0], ones[:8]))
    ops.npu_linear(ones, weight, bias).sum().backward()
    assert (bias.grad == 1504).all() and (weight.grad == 1504).all()
    model = opforge.nn.GRU(8, 4).bfloat16()
    grads = [
        torch.autograd.grad(model(ones[None, :rows])[0].sum(), model.bias_ih_l0)[0].double() / rows
        for rows in (1, 1500)
    ]
    assert_close(*grads, torch.bfloat16)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_sixteen_bit_lines_neither_stall_nor_overflow(backend, name, dim):
    far = (R(5, 5) * 20 - 18000).half()
    for x in far, torch.zeros(3000, 3).bfloat16().transpose(0, dim):
        assert_close(getattr(functional, name)(x, dim), getattr(F, name)(x.double(), dim))


def test_a_masked_row_is_nan_alone_and_a_lowest_row_is_uniform(backend):
    bias = torch.tensor([[-math.inf], [torch.finfo().min], [0]])
    y = functional.add_softmax_dropout(torch.zeros(3, 10), bias)
    assert y[0].isnan().all()
    assert_close(y[1:], torch.full((2, 10), 0.1))


@pytest.mark.parametrize("name", ["_softmax_backward_data", "_log_softmax_backward_data"])
@pytest.mark.parametrize("shapes", [((2, 8), (2, 1)), ((2, 1), (2, 8))])
def test_a_backward_does_not_trust_its_shapes_to_agree(name, shapes):
    for namespace in torch, torch.ops.opforge:
        with opforge.accelerate(), pytest.raises(RuntimeError, match="output must have shape"):
            getattr(namespace, name)(*map(torch.ones, shapes), 1, torch.float32)


def test_masks_differ_between_calls_and_between_the_threads_halves(backend):
    x = torch.ones(2, 1 << 16, requires_grad=True)
    with opforge.accelerate():
        first, second = F.dropout(x, 0.5), F.dropout(x, 0.5)
        (grad,) = torch.autograd.grad(first, x, torch.ones_like(x))
    assert torch.equal(grad, first)
    for pair in (first, second), first.unbind():
        assert abs(torch.eq(*pair).double().mean() - 0.5) < 0.01


@pytest.mark.parametrize("name", ["Linear", "LayerNorm", "GRU", "GRUCell"])
@pytest.mark.parametrize("way", ["nn", "accelerate"])
def test_weights_written_behind_autograds_back_are_used(name, way):
    sizes, x = (8,) if name == "LayerNorm" else (8, 8), R(3, 8)
    model = getattr(nn if way == "accelerate" else opforge.nn, name)(*sizes).requires_grad_(False)
    for write in lambda p: p.data.mul_(2), lambda p: p.numpy().fill(0.25):
        with opforge.accelerate():
            model(x), model(x)
            write(next(model.parameters()))
            found = model(x)
        opforge.restore()
        assert_close(found, getattr(nn, name).forward(model, x))


def test_the_reset_gate_scales_the_hidden_product_and_its_bias(backend):
    cell, x, h = opforge.nn.GRUCell(3, 4), R(2, 3), R(2, 4)
    cell.bias_hh.data[8:] = 5
    (ar, az, an), (cr, cz, cn) = (
        F.linear(*each).chunk(3, 1)
        for each in ((x, cell.weight_ih, cell.bias_ih), (h, cell.weight_hh, cell.bias_hh))
    )
    new = (an + (ar + cr).sigmoid() * cn).tanh()
    assert_close(cell(x, h), new.lerp(h, (az + cz).sigmoid()))


def test_a_gru_without_biases_is_one_with_zeros(backend):
    biased, bare, x = opforge.nn.GRU(3, 4), opforge.nn.GRU(3, 4, bias=False), R(6, 5, 3)
    biased(x)  # leaves its sums in the scratch
    biased.load_state_dict(
        bare.state_dict() | dict.fromkeys(["bias_ih_l0", "bias_hh_l0"], torch.zeros(12))
    )
    assert_close(with_grads(lambda x: bare(x)[0], x), with_grads(lambda x: biased(x)[0], x))


def test_each_packed_sequence_is_as_if_alone_and_in_the_callers_order(backend):
    model, lengths = opforge.nn.GRU(3, 4, bidirectional=True), [2, 6, 1, 4, 3]
    x, hx = R(6, 5, 3), R(2, 5, 4)
    y, final = model(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
    for row, length in enumerate(lengths):
        alone = nn.GRU.forward(model, x[:length, row], hx[:, row])
        assert_close((pad_packed_sequence(y)[0][:length, row], final[:, row]), alone)


def test_an_empty_batch_gives_zero_gradients(backend):
    model = opforge.nn.GRU(3, 4)
    y, final = model(R(4, 0, 3))
    assert (y.shape, final.shape) == ((4, 0, 4), (1, 0, 4))
    assert not any(each.any() for each in torch.autograd.grad(y.sum(), list(model.parameters())))


@pytest.mark.parametrize(
    ("x", "hx"),
    [
        (R(0, 2, 3), None),
        (R(5, 6, 3), R(3, 6, 4)),
        (R(5, 6, 3), R(1, 1, 4)),
        (R(5, 6, 3), R(1, 6, 4).double()),
    ],
    ids=["no steps", "too many states", "too few rows", "a float64 state"],
)
def test_a_gru_refuses_what_stock_refuses(x, hx):
    for model in nn.GRU(3, 4), opforge.nn.GRU(3, 4), opforge.freeze(nn.GRU(3, 4)):
        with opforge.accelerate(), torch.no_grad(), pytest.raises(RuntimeError):
            model(x, hx)


def test_vmap_of_a_stock_cell_still_works():
    cell, xs, states = nn.GRUCell(3, 4), R(5, 2, 3), R(5, 2, 4)
    expected = torch.stack([cell(*each) for each in zip(xs, states, strict=True)])
    with opforge.accelerate():
        assert_close(torch.vmap(cell)(xs, states), expected)


def test_tracing_after_restore_keeps_the_gradients():
    """PyTorch's Python dispatcher remembers that our kernel was there."""

    def loss(x):
        return (torch.dropout(x * 2, 0.5, False).sin()).sum()

    def traced_grad():
        torch.compiler.reset()
        return torch.autograd.grad(torch.compile(loss, backend="aot_eager")(x), x)[0]

    x = torch.randn(8, 8, requires_grad=True)
    expected = 2 * (2 * x).cos()
    torch.ops.aten.dropout.default._dispatch_cache.clear()
    opforge.accelerate()
    torch.testing.assert_close(traced_grad(), expected)
    _switch.switch(False, others_are_idle=True)
    torch.testing.assert_close(traced_grad(), expected)
