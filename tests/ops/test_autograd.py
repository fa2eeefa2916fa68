"""Fake kernels, higher derivatives and transforms of `opforge.ops` and `opforge.functional`."""

import functools
import re

import pytest
import torch
from helpers import assert_close, ran
from samples import VALID, filled
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import functional, ops


def own_dtypes():
    """Both for the operators that mix them, in their statistics or their saved values."""
    for name in VALID:
        yield name, torch.float32
        if re.search("norm|gru|lstm|loss|attention|log_softmax", name):
            yield name, torch.bfloat16


@pytest.mark.parametrize(("name", "dtype"), list(own_dtypes()), ids=str)
def test_opcheck(name, dtype):
    arguments = filled(name, dtype)
    arguments.pop("out", None)
    # opcheck sums the results into the first, which fails if that is an integer mask.
    if not re.search("backward|_grad|with_add|adam|gen_mask", name):
        for key, each in arguments.items():
            for tensor in tree_leaves(each):
                if torch.is_tensor(tensor) and tensor.is_floating_point():
                    tensor.requires_grad_(
                        key != "seq_mask" and (key != "weight" or "loss" not in name)
                    )
    packet = getattr(torch.ops.opforge, name)
    overload = "out" if "adam" in name else packet.overloads()[0]
    schema = (op := getattr(packet, overload))._schema.arguments
    args = [arguments.get(each.name, each.default_value) for each in schema if not each.kwarg_only]
    kwargs = {
        each.name: arguments[each.name]
        for each in schema
        if each.kwarg_only and each.name in arguments
    }
    torch.library.opcheck(op, tuple(args), kwargs)


def seeded(function):
    @functools.wraps(function)
    def run(*args):
        torch.manual_seed(1)
        return function(*args)

    return run


FUNCTIONS = {
    "softmax": (lambda x: functional.softmax(x, 0), [(3, 4)]),
    "log_softmax": (lambda x: functional.log_softmax(x, 1), [(3, 4)]),
    "layer_norm": (lambda x, w, b: functional.layer_norm(x, [5], w, b), [(3, 5), (5,), (5,)]),
    "linear": (ops.npu_linear, [(2, 3, 4), (5, 4), (5,)]),
    "tied linear": (lambda x: ops.npu_linear(x, x), [(3, 4)]),
    "fused": (
        seeded(lambda x, b: functional.add_softmax_dropout(x, b, scale=0.5, p=0.3)),
        [(3, 6), (6,)],
    ),
    "npu fused": (
        seeded(lambda x, b: ops.npu_dropout_with_add_softmax(x, b, 2, 0.3, 0)[2]),
        [(3, 6), (3, 6)],
    ),
    "gru": (
        seeded(
            lambda x, hx, w, b: ops.gru(x, hx, [w, w, b, b] * 2, True, 2, 0.3, True, False, False)[
                0
            ]
        ),
        [(3, 2, 2), (2, 2, 2), (6, 2), (6,)],
    ),
    "npu_gru": (
        lambda *tensors: ops.npu_gru(
            *tensors, torch.tensor([3, 1]), True, 1, 0.0, False, False, False
        )[1],
        [(3, 2, 4), (2, 2), (4, 6), (2, 6), (6,), (6,)],
    ),
}
every_function = pytest.mark.parametrize(("function", "shapes"), FUNCTIONS.values(), ids=FUNCTIONS)


def leaves(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@every_function
def test_derivatives_against_finite_differences(function, shapes):
    with opforge.backend("reference"):
        assert torch.autograd.gradcheck(
            function, leaves(shapes, torch.float64), check_forward_ad=True, fast_mode=True
        )
        assert torch.autograd.gradgradcheck(function, leaves(shapes, torch.float64), fast_mode=True)


@every_function
def test_a_gradient_penalty_on_the_kernels(function, shapes):
    def penalised(inputs):
        grads = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    with opforge.explain() as calls:
        found = penalised(leaves(shapes))
    assert ran(calls)
    with opforge.backend("reference"):
        assert_close(found, penalised(leaves(shapes, torch.float64)))


@every_function
def test_gradients_that_autograd_batches(function, shapes):
    y = function(*(inputs := leaves(shapes)))
    grads = torch.randn(2, *y.shape)
    found = torch.autograd.grad(y, inputs, grads, retain_graph=True, is_grads_batched=True)
    assert_close([each[1] for each in found], torch.autograd.grad(y, inputs, grads[1]))


@every_function
def test_torch_func_grad(function, shapes):
    inputs = leaves(shapes)
    expected = torch.autograd.grad(function(*inputs).sin().sum(), inputs)
    found = torch.func.grad(lambda each: function(*each).sin().sum())([x.detach() for x in inputs])
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "linear", "npu_gru"])
def test_vmap(name):
    function, shapes = FUNCTIONS[name]
    stacked = [torch.randn(3, *shape) for shape in shapes]
    expected = torch.stack([function(*each) for each in zip(*stacked, strict=True)])
    assert_close(torch.vmap(function)(*stacked), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_mask(reentrant):
    def run(call):
        (x,) = leaves([(8, 40)])
        y = call(lambda x: functional.add_softmax_dropout(x, p=0.5), x)
        y.square().sum().backward()
        return y, x.grad, torch.get_rng_state()

    plain = run(lambda function, x: function(x))
    again = run(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    assert all(map(torch.equal, plain, again))


def test_add_softmax_dropout_keeps_the_probabilities_and_a_bit_each():
    (x,), sizes = leaves([(64, 128)]), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        functional.add_softmax_dropout(x, torch.zeros(128), p=0.1)
    assert sum(sizes) <= x.nbytes + x.numel() // 8 + 32


@every_function
def test_a_compiled_graph_gives_the_same(function, shapes):
    function = getattr(function, "__wrapped__", function)
    torch.compiler.reset()
    results = []
    for each in function, torch.compile(function, backend="aot_eager", fullgraph=True):
        y = seeded(each)(*(inputs := leaves(shapes)))
        results.append((y, torch.autograd.grad(y.sin().sum(), inputs)))
    assert_close(*results)


def test_lazy_views_are_resolved():
    x, weight = torch.randn(3, 4), torch.randn(5, 4)
    assert_close(ops.npu_linear(x._neg_view(), weight), -x @ weight.T)
    assert not ops.npu_linear(torch._efficientzerotensor(3, 4), weight).any()


@pytest.mark.parametrize("name", ["linear", "layer_norm"])
def test_a_repeated_call_reads_its_own_tensors_and_notices_every_change(name):
    function, stock = getattr(functional, name), getattr(torch.nn.functional, name)
    sizes, others = ([], [(8, 8), (8,)]) if name == "linear" else ([[8]], [(8,), (8,)])
    changes = [
        *[lambda x: x] * 3,
        lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: x.bfloat16(),
        lambda x: (-x)._neg_view(),
        lambda x: x[:1].expand(x.shape),
    ]
    for change in changes * 2:
        tensors = [change(torch.randn(shape)).requires_grad_() for shape in ((3, 5, 8), *others)]
        wide = [each.detach().double().requires_grad_() for each in tensors]
        found, expected = (
            function(tensors[0], *sizes, *tensors[1:]),
            stock(wide[0], *sizes, *wide[1:]),
        )
        grad = torch.randn(found.shape).to(found.dtype)
        assert_close(
            (found, torch.autograd.grad(found, tensors, grad)),
            (expected, torch.autograd.grad(expected, wide, grad.double())),
        )
