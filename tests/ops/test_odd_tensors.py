"""Tensors whose memory is not what it seems give stock's result or a clear error, never a crash."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_close, ran
from hypothesis import given
from hypothesis import strategies as st
from samples import TENSORS, filled
from torch.utils._pytree import tree_leaves

import opforge
from opforge import functional, ops

pytestmark = pytest.mark.filterwarnings("ignore")


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


ODD = {
    "negated": lambda x: (-x)._neg_view() if x.is_floating_point() else x,
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    "copy on write": lambda x: x._lazy_clone(),
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x.to_sparse_csr() if x.dim() == 2 else x.to_sparse(),
    "blocked": lambda x: x.to_mkldnn() if x.dtype is torch.float32 else x,
    "nested": lambda x: torch.nested.as_nested_tensor(list(x)),
    "jagged": lambda x: (
        torch.nested.as_nested_tensor(list(x), layout=torch.jagged) if x.dim() > 1 else x
    ),
    "meta": lambda x: x.to("meta"),
}
every_oddity = pytest.mark.parametrize("oddity", ODD)

# (function, shapes). `parts` is torch.nn.functional or ours.
CALLS = {
    "mm": (lambda parts, a, b: a @ b, [(4, 6), (6, 5)]),
    "bmm": (lambda parts, a, b: torch.bmm(a, b), [(2, 4, 6), (2, 6, 5)]),
    "linear": (lambda parts, *args: parts.linear(*args), [(4, 6), (5, 6), (5,)]),
    "softmax": (lambda parts, x: parts.softmax(x, -1), [(2, 4, 6)]),
    "log_softmax": (lambda parts, x: parts.log_softmax(x, -1), [(2, 4, 6)]),
    "layer_norm": (lambda parts, x, *w: parts.layer_norm(x, [6], *w), [(2, 4, 6), (6,), (6,)]),
    "backward": (
        lambda parts, *args: torch._softmax_backward_data(*args, 1, torch.float32),
        [(4, 6)] * 2,
    ),
    "dropout": (lambda parts, x: F.dropout(x, 1e-9), [(2, 4, 6)]),
    "attention": (
        lambda parts, *args: F.scaled_dot_product_attention(*args, 1e-9),
        [(2, 3, 6, 6)] * 4,
    ),
    "fused attention": (
        lambda parts, *args: F.scaled_dot_product_attention(*args),
        [(2, 3, 6, 6)] * 4,
    ),
    "rms_norm": (lambda parts, x, w: F.rms_norm(x, [6], w), [(2, 4, 6), (6,)]),
    "gelu": (lambda parts, x: F.gelu(x), [(2, 4, 6)]),
    "cross_entropy": (lambda parts, x, w: F.cross_entropy(x, torch.arange(4), w), [(4, 6), (6,)]),
    "lstm_cell": (
        lambda parts, x, h, c, *weights: torch.lstm_cell(x, (h, c), *weights),
        [(4, 6), (4, 2), (4, 2), (8, 6), (8, 2)],
    ),
    "gru_cell": (lambda parts, *args: torch.gru_cell(*args), [(4, 6), (4, 2), (6, 6), (6, 2)]),
}
every_call = pytest.mark.parametrize("name", CALLS)


WRITTEN = "out", "var", "m", "v"


def readable(tensor):
    if tensor.is_meta:
        return torch.tensor(tensor.shape).float()
    if tensor.is_nested:
        return torch.stack([each.float() for each in tensor.unbind()])
    return tensor.to_dense().float() + 0


def attempt(call):
    """The results, or None for an error of the kind that users expect."""
    try:
        return [readable(each) for each in tree_leaves(call())]
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, AttributeError):
        return None


@every_call
@every_oddity
def test_stock_calls_and_our_functions_do_as_stock_does(name, oddity):
    if (name, oddity) == ("fused attention", "zero"):
        pytest.skip("stock reads past the one zero that it is given")
    function, shapes = CALLS[name]
    plain = [torch.randn(shape) for shape in shapes]
    for place, tensor in enumerate(plain):
        args = [*plain[:place], ODD[oddity](tensor), *plain[place + 1 :]]
        expected = attempt(lambda args=args: function(F, *args))
        results = [attempt(lambda args=args: function(functional, *args))]
        for backend in "auto", "cpu":
            with opforge.accelerate(), opforge.backend(backend):
                function(F, *plain)  # so that a remembered check is there to be fooled
                results.append(attempt(lambda args=args: function(F, *args)))
        for found in results:
            assert (found is None) == (expected is None)
            if oddity != "meta":  # beside other tensors, stock computes on fresh memory
                assert_close(found, expected)


@every_oddity
@pytest.mark.parametrize(("op", "name"), [each for each in TENSORS if each[1] not in WRITTEN])
def test_operators_take_the_values_or_refuse(op, name, oddity):
    def run(tensor):
        torch.manual_seed(0)
        return getattr(ops, op)(**filled(op) | {name: tensor})

    arguments = filled(op)
    run(arguments[name])
    odd = ODD[oddity](arguments[name])
    found = attempt(lambda: run(odd))
    if oddity in ("negated", "zero", "copy on write"):
        assert_close(found, attempt(lambda: run(readable(odd).to(odd.dtype))))
    elif oddity != "meta" or sum(map(torch.is_tensor, arguments.values())) > 1:
        assert found is None or odd is arguments[name]


def is_read(op, name):
    return name != "y_output" and not (name == "bias" and "norm" in op)


@pytest.mark.parametrize(("op", "name"), [each for each in TENSORS if is_read(*each)])
def test_operators_refuse_a_tensor_without_its_memory(op, name):
    arguments = filled(op)
    getattr(ops, op)(**arguments)
    with pytest.raises(RuntimeError, match="storage"):
        getattr(ops, op)(**arguments | {name: freed(arguments[name])})


@every_call
def test_stock_calls_that_we_would_take_refuse_it_too(name):
    function, shapes = CALLS[name]
    plain = [torch.randn(shape) for shape in shapes]
    with opforge.accelerate(), opforge.backend("cpu"):
        for place, tensor in enumerate(plain):
            with pytest.raises(RuntimeError, match="storage"):
                function(F, *plain[:place], freed(tensor), *plain[place + 1 :])


def test_a_copy_on_write_result_does_not_reach_its_twin():
    grad, output, twin = torch.randn(3, 4, 6).unbind()
    twin, before = twin.clone(), twin.clone()
    ops._log_softmax_backward_data(grad, output, 1, grad.dtype, out=twin._lazy_clone())
    assert torch.equal(twin, before)


OUTS = {
    "an operand": lambda a, room: a,
    "overlapping an operand": lambda a, room: room[3:][:64].view(8, 8),
    "overlapping itself": lambda a, room: torch.zeros(8).expand(8, 8),
    "transposed": lambda a, room: torch.zeros(8, 8).t(),
    "too small": lambda a, room: torch.zeros(3),
    "of another dtype": lambda a, room: torch.zeros(8, 8).half(),
    "negated": lambda a, room: torch.zeros(8, 8)._neg_view(),
    "apart": lambda a, room: torch.zeros(8, 8),
}


@pytest.mark.parametrize("out", OUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_products_into_any_out(out, dtype):
    def run():
        room = torch.arange(200, dtype=dtype).sin()
        a, b = room[:64].view(8, 8), torch.eye(8, dtype=dtype).roll(1, 0)
        target = OUTS[out](a, room)
        target = target if out == "of another dtype" else target.to(dtype)
        return torch.addmm(b[0], a, b, out=target), room

    expected = attempt(run)
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        found = attempt(run)
    assert_close(found, expected)
    assert "addmm" in ran(calls) or (out, dtype) != ("apart", torch.float32)


@pytest.mark.parametrize("out", OUTS)
def test_log_softmax_backward_into_any_out(out):
    room, output = torch.randn(200), torch.randn(8, 8)
    grad = room[:64].view(8, 8)
    expected, target = (
        torch._log_softmax_backward_data(grad, output, 1, grad.dtype),
        OUTS[out](grad, room),
    )
    if out in ("overlapping itself", "of another dtype"):
        with pytest.raises(RuntimeError, match=r"single memory location|out must have dtype"):
            ops._log_softmax_backward_data(grad, output, 1, grad.dtype, out=target)
        assert not target.any()
    else:
        assert ops._log_softmax_backward_data(grad, output, 1, grad.dtype, out=target) is target
        assert_close(target.resolve_neg(), expected)


@st.composite
def views(draw, shape, dtype, specials=()):
    """Any order of axes, steps, repeats and offset, with NaN wherever the view does not reach."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
    strides, size, offset = [0] * len(shape), 1, draw(st.integers(0, 9))
    for axis in order:
        strides[axis], size = size * steps[axis], size * max(steps[axis] * shape[axis], 1)
    view = torch.full((offset + size,), math.nan, dtype=dtype).as_strided(shape, strides, offset)
    distinct = view[tuple(slice(None if step else 1) for step in steps)]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    distinct.copy_(torch.randn(distinct.shape, generator=generator))
    for value in draw(st.lists(st.sampled_from(specials), max_size=2)) if specials else ():
        if distinct.numel():
            distinct[tuple(draw(st.integers(0, size - 1)) for size in distinct.shape)] = value
    return view


SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 7, 8, 17, 33, 40]), min_size=1, max_size=3)
SPECIALS = math.nan, math.inf, -math.inf, -0.0, 1e-40, -6e4


@given(st.data(), SHAPES, st.sampled_from(DTYPES), st.sampled_from(["softmax", "log_softmax"]))
def test_softmax_of_arbitrary_views(data, shape, dtype, name):
    x, grad = data.draw(views(shape, dtype, SPECIALS)), data.draw(views(shape, dtype))
    dim, backward = data.draw(st.integers(-len(shape), len(shape) - 1)), f"_{name}_backward_data"
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        y = getattr(torch, name)(x, dim)
        grad_x = getattr(torch, backward)(grad, y, dim, dtype)
    assert ran(calls) == {f"_{name}", backward}
    assert_close(y, getattr(torch, name)(x.double(), dim))
    exact = getattr(torch, backward)(grad.double(), y.double(), dim, torch.float64)
    # Equal gradients cancel, so the error is measured beside the gradient that came in.
    assert_close(grad_x.float() + 4 * grad, exact + 4 * grad.double(), dtype)


@given(st.data(), SHAPES, st.sampled_from(DTYPES))
def test_a_bias_that_broadcasts_in_any_way(data, shape, dtype):
    sizes = [data.draw(st.sampled_from([size, 1])) for size in shape]
    bias = data.draw(views(sizes[data.draw(st.integers(0, len(shape))) :], dtype, SPECIALS))
    x, dim = data.draw(views(shape, dtype)), data.draw(st.integers(0, len(shape) - 1))
    with opforge.backend("cpu"):
        found = functional.add_softmax_dropout(x, bias, scale=0.5, dim=dim)
    assert_close(found, (0.5 * x.double() + bias.double()).softmax(dim))


@given(st.data(), SHAPES, st.sampled_from(DTYPES))
def test_layer_norm_of_arbitrary_views(data, shape, dtype):
    trailing = shape[-data.draw(st.integers(1, len(shape))) :]
    x, grad = data.draw(views(shape, dtype, SPECIALS[:1])), data.draw(views(shape, dtype))
    weight, bias = (data.draw(views(trailing, dtype)) for _ in range(2))

    def run(layer_norm, *tensors):
        x, weight, bias, grad = (each.detach().requires_grad_() for each in tensors)
        y = layer_norm(x, trailing, weight, bias, 0.1)
        grad_x, grad_weight, grad_bias = torch.autograd.grad(y, (x, weight, bias), grad)
        return y, grad_x + 4 * grad, grad_weight + 1, grad_bias

    with opforge.backend("cpu"):
        found = run(functional.layer_norm, x, weight, bias, grad)
    assert_close(found, run(F.layer_norm, *(each.double() for each in (x, weight, bias, grad))))


@given(st.data(), SHAPES, st.sampled_from(DTYPES))
def test_dropout_of_arbitrary_views(data, shape, dtype):
    x = data.draw(views(shape, dtype, SPECIALS[:4]))
    layout = torch.native_dropout(x, 0.5, True)[0].stride()
    with opforge.accelerate(), opforge.backend("cpu"):
        y, kept = torch.native_dropout(x, 0.5, True)
    assert_close(y, (2 * kept * x).double())
    assert (
        all(a == b or size < 2 for a, b, size in zip(y.stride(), layout, shape, strict=True))
        or 0 in shape
    )
