"""Activations, rotary embeddings, dropout with bits, and the operators made of others."""

import math
import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_close, assert_refused, guarded, ran
from samples import ADAM, PAIR, VALID, Z
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import ops

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("npu_gelu", {"approximate": "fast"}, "approximate must be 'none' or 'tanh'"),
        ("npu_gelu_backward", {"grad_output": Z(4)}, "grad_output must have shape (3, 4)"),
        ("npu_fast_gelu_backward", {"grad": Z(3, 3)}, "grad must have shape (3, 4)"),
        ("npu_swiglu", {"dim": 0}, "self must have an even size along dim 0"),
        ("npu_swiglu", {"self": Z(())}, "self must have an even size"),
        ("npu_swiglu", {"dim": 2}, "dim must be in [-2, 1]"),
        ("npu_swiglu_backward", PAIR, "grad_output must have shape (3, 2)"),
        ("npu_geglu", {"approximate": 2}, "approximate must be 0 (erf) or 1 (tanh)"),
        ("npu_rotary_mul", {"rotary_mode": "quarter"}, "rotary_mode must be"),
        ("npu_rotary_mul", {"r1": Z(2, 4)}, "r1 must broadcast to the shape of self"),
        ("npu_rotary_mul", {"r2": Z(1, 3, 4)}, "r2 must broadcast to the shape of self"),
        ("npu_rotary_mul", dict.fromkeys(["self", "r1", "r2"], Z(3)), "even last size"),
        ("npu_rotary_mul", {"rotate": Z(4, 3)}, "rotate must have shape (4, 4)"),
        ("_npu_dropout", {"p": 1.5}, "p must be in [0, 1]"),
        ("npu_dropout_do_mask", {"p": math.nan}, "p must be in [0, 1]"),
        ("npu_dropout_do_mask", {"mask": Z(31).byte()}, "mask must have at least 32 elements"),
        ("_npu_dropout_gen_mask", {"size": [-1]}, "size must not be negative"),
        ("npu_confusion_transpose", {"perm": [1, -1]}, "perm must name each of 2 axes once"),
        ("npu_confusion_transpose", {"shape": [5, -1]}, "shape must hold 12 elements"),
        ("npu_bmmV2", {"mat2": Z(3, 4, 5)}, "cannot be multiplied by mat2 of shape (3, 4, 5)"),
        ("npu_bmmV2", {"mat2": Z(5)}, "cannot be multiplied by mat2 of shape (5,)"),
        ("npu_bmmV2", {"output_sizes": [7, 5]}, "output_sizes must hold 30 elements"),
    ],
)
def test_messages(op, changes, message):
    assert_refused(getattr(ops, op), re.escape(message), **VALID[op] | changes)


MASK = torch.arange(16, dtype=torch.uint8) * 37
FUNCTIONS = {
    "gelu": (ops.npu_gelu, [(3, 4)]),
    "tanh gelu": (lambda x: ops.npu_gelu(x, "tanh"), [(3, 4)]),
    "fast gelu": (ops.npu_fast_gelu, [(3, 4)]),
    "swiglu": (lambda x: ops.npu_swiglu(x, 0), [(4, 3)]),
    "geglu": (lambda x: ops.npu_geglu(x)[0], [(3, 4)]),
    "rotary": (ops.npu_rotary_mul, [(2, 3, 4), (3, 4), (2, 1, 4)]),
    "interleaved": (lambda *each: ops.npu_rotary_mul(*each, "interleave"), [(3, 4), (4,), (3, 4)]),
    "mask": (lambda x: ops.npu_dropout_do_mask(x, MASK, 0.3)[0], [(3, 4)]),
    "bmm": (lambda *each: ops.npu_bmmV2(*each, []), [(2, 1, 3, 4), (2, 4, 5)]),
}


@pytest.mark.parametrize(("function", "shapes"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_derivatives_and_transforms(function, shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(function, wide, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, wide, fast_mode=True)

    def penalised(inputs):
        grads = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    with opforge.explain() as calls:
        assert_close(penalised(inputs), penalised(wide))
    assert ran(calls)

    y = function(*inputs)
    grads = torch.randn(2, *y.shape)
    batched = torch.autograd.grad(y, inputs, grads, retain_graph=True, is_grads_batched=True)
    expected = torch.autograd.grad(y, inputs, grads[1])
    assert_close([each[1] for each in batched], expected)
    assert_close(torch.func.vjp(function, *inputs)[1](grads[1]), expected)
    assert_close(torch.vmap(function)(*(torch.stack([-x, x]) for x in inputs))[1], y)


def test_a_compiled_graph_serves_every_size():
    def function(x, table):
        x = ops.npu_rotary_mul(ops.npu_gelu(x, "tanh"), table, table)
        x = ops._npu_dropout(ops.npu_swiglu(x) * ops.npu_geglu(x)[0], 0.5)[0]
        return ops.npu_bmmV2(ops.npu_fast_gelu(x), x.mT, [])

    def step(run, inputs):
        torch.manual_seed(1)
        return (y := run(*inputs)), torch.autograd.grad(y.sin().sum(), inputs)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in ((2, 3, 8), "default"), ((5, 7, 12), "fail_on_recompile"):
        inputs = [torch.randn(each, requires_grad=True) for each in (shape, shape[1:])]
        with torch.compiler.set_stance(stance):
            assert_close(step(compiled, inputs), step(function, inputs))


def logistic(x, argument):
    return x * argument.sigmoid()


# With no cancellation in the negative tail, so that float64 is exact there too.
ACTIVATIONS = {
    "gelu": (ops.npu_gelu, lambda x: x * (-x / math.sqrt(2)).erfc() / 2),
    "tanh": (
        partial(ops.npu_gelu, approximate="tanh"),
        lambda x: logistic(x, math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    ),
    "fast": (ops.npu_fast_gelu, lambda x: logistic(x, 1.702 * x)),
    "swiglu": (
        lambda x: ops.npu_swiglu(torch.cat([x, torch.ones_like(x)])),
        lambda x: logistic(x, x),
    ),
}
every_activation = pytest.mark.parametrize(
    ("run", "formula"), ACTIVATIONS.values(), ids=ACTIVATIONS
)


def with_slope(function, x):
    y = function(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, x, torch.ones_like(y))


@every_activation
def test_the_negative_tail_keeps_its_digits(backend, run, formula):
    x = torch.linspace(-9, -2, 1000)
    for found, exact in zip(with_slope(run, x), with_slope(formula, x.double()), strict=True):
        assert (found / exact - 1).abs().max() < 2e-5


@every_activation
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_special_values(backend, run, formula, dtype):
    huge = torch.finfo(dtype).max
    for values in [math.inf, -math.inf, math.nan, 1], [huge, -huge, 200, -200, 0]:
        x = torch.tensor(values * 11, dtype=dtype)
        assert_close(with_slope(run, x), with_slope(formula, x.double()))


def test_empty_tensors_with_no_back_end_forced():
    for x in [Z(0, 4), Z(3, 0)] * 2:
        assert ops.npu_gelu(x).shape == ops.npu_rotary_mul(x, x, x).shape == x.shape
        assert ops.npu_swiglu(x).shape == (len(x), x.shape[1] // 2)


def test_geglus_second_result_has_no_gradient():
    x = torch.randn(3, 4, requires_grad=True)
    assert not ops.npu_geglu(x)[1].requires_grad
    assert not torch.func.grad(lambda x: ops.npu_geglu(x)[1].sum())(x).any()


def test_a_repeated_call_reads_its_own_tensors():
    def rotary(x):
        return ops.npu_rotary_mul(x, x[0], x[1])

    for change in [torch.clone, lambda x: x.mT.contiguous().mT, lambda x: x[..., :4]]:
        for function in [ops.npu_gelu, ops.npu_swiglu, rotary] * 2:
            x = change(torch.randn(2, 6, 8))
            assert_close(with_slope(function, x), with_slope(function, x.double()))


@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rotary_reads_a_transposed_view_in_place(mode, table_dtype):
    x = torch.randn(2, 9, 3, 70).bfloat16().transpose(1, 2)
    tables = torch.randn(2, 2, 1, 9, 70).to(table_dtype)
    with torch.profiler.profile() as profile:
        y = ops.npu_rotary_mul(x, *tables, mode)
    assert "aten::copy_" not in [event.name for event in profile.events()]
    assert y.dtype is x.dtype and y.is_contiguous()
    assert_close(y, ops.npu_rotary_mul(x.double(), *tables.double(), mode))


def test_a_tables_gradient_sums_many_rows(backend):
    table = torch.ones(2, requires_grad=True)
    ops.npu_rotary_mul(torch.full((300_000, 2), 0.1), table, Z(2)).sum().backward()
    assert_close(table.grad, torch.full([2], 30_000))


@pytest.mark.parametrize("numel", [1, 120, 128, 256])
def test_a_mask_may_end_where_memory_does(numel):
    x, size = torch.ones(numel), -(-numel // 128) * 16
    y, mask = ops._npu_dropout(x, 0.5)
    assert (mask.shape, mask.dtype, mask.untyped_storage().nbytes()) == ((size,), torch.uint8, size)
    again, returned = ops.npu_dropout_do_mask(x, guarded([size], mask.dtype).copy_(mask), 0.5)
    assert torch.equal(again, y) and torch.equal(returned, mask)


def test_dropout_keeps_only_bits_and_follows_the_seed(backend):
    x, sizes = torch.ones(64, 128, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, torch.clone
    ):
        first = ops._npu_dropout(x, 0.25)[0]
    assert sizes == [x.numel() // 8] and abs(first.mean() - 1) < 0.03
    assert not torch.equal(ops._npu_dropout(x, 0.25)[0], first)
    torch.manual_seed(0)
    y = checkpoint(lambda x: ops._npu_dropout(x, 0.25)[0], x, use_reentrant=False)
    assert torch.equal(y, first) and torch.equal(torch.autograd.grad(y.sum(), x)[0], first)


def test_dropping_everything_or_nothing(backend):
    x = torch.randn(200)
    (same, ones), (nothing, zeros) = ops._npu_dropout(x, 0.0), ops._npu_dropout(x, 1.0)
    assert torch.equal(same, x) and (ones == 255).all()
    assert not nothing.any() and not zeros.any()


def test_a_transposition_takes_any_dtype_and_shares_no_memory():
    x = torch.arange(6).view(2, 3)
    assert ops.npu_confusion_transpose(x, [-1, 0], [-1], True).tolist() == [0, 3, 1, 4, 2, 5]
    assert ops.npu_confusion_transpose(x, [0], [6], False).data_ptr() != x.data_ptr()


@pytest.mark.parametrize(("amsgrad", "maximize"), [(False, False), (True, False), (False, True)])
def test_adam_agrees_with_torch(amsgrad, maximize):
    var, m, v, peak = torch.randn(50), *Z(3, 50)
    twin = var.double().requires_grad_()
    optimizer = torch.optim.AdamW([twin], 0.1, (0.9, 0.99), 1e-3, 0.2, amsgrad, maximize=maximize)
    for step in range(5):
        grad = torch.randn(50) / 10**step
        twin.grad = grad.double()
        optimizer.step()
        changes = {"beta1_power": 0.9**step, "beta2_power": 0.99**step, "grad": grad}
        changes |= {"max_grad_norm": peak, "amsgrad": amsgrad, "maximize": maximize}
        results = ops.npu_apply_adam_w(**ADAM | changes, out=(var, m, v))
        peak = peak.maximum(v)
    assert list(map(id, results)) == list(map(id, (var, m, v)))
    state = optimizer.state[twin]
    assert_close(results, (twin, state["exp_avg"], state["exp_avg_sq"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda *_: {"out": None}, "needs out="),
        (lambda var, m, v: {"out": (var, m)}, "out must be a tuple"),
        (lambda var, m, v: {"out": (var, m, v[1:])}, "v must have shape"),
        (lambda var, m, v: {"out": (var, m, v.half())}, "v must have the dtype"),
        (lambda var, m, v: {"out": (var, m, m)}, "m must not share memory with v"),
        (lambda var, m, v: {"grad": v.view(4)}, "v must not share memory with grad"),
        (lambda var, m, v: {"out": (var, m, v[:1].expand(4))}, "v must not be expanded"),
        (lambda var, m, v: {"out": (var.clone().requires_grad_(), m, v)}, "var requires grad"),
        (lambda var, m, v: {"out": (torch.inference_mode()(var.clone)(), m, v)}, "inference"),
        (lambda *_: {"amsgrad": True}, "amsgrad needs max_grad_norm"),
        (lambda *_: {"amsgrad": True, "max_grad_norm": Z(3)}, "max_grad_norm must have shape"),
        (lambda *_: {"beta2": 1.0}, r"beta2_power \* beta2 must be below 1"),
    ],
)
def test_a_refused_adam_step_changes_nothing(change, message):
    state = torch.full((3, 4), 2.0)
    assert_refused(ops.npu_apply_adam_w, message, **ADAM | {"out": (*state,)} | change(*state))
    assert (state == 2).all()


def test_adam_compiles():
    def step(*state):
        ops.npu_apply_adam_w(*ADAM.values(), out=state)

    states = [[torch.ones(4) for _ in range(3)] for _ in range(2)]
    step(*states[0])
    torch.compile(step, backend="aot_eager", fullgraph=True)(*states[1])
    assert_close(*states)


STOCK = {
    "gelu": F.gelu,
    "tanh gelu": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize("function", STOCK.values(), ids=STOCK)
def test_stock_activations_reach_the_kernels(function):
    x, op = torch.randn(400, 400), getattr(function, "func", function).__name__
    x[0, 0] = -0.0
    with opforge.accelerate(), opforge.explain() as calls:
        found = with_slope(function, x)
    assert ran(calls) == {op, f"{op}_backward"} - {"tanh_backward"}
    assert found[0][0, 0].signbit()
    assert_close(found, with_slope(function, x.double()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", STOCK.values(), ids=STOCK)
def test_stock_activations_keep_pytorchs_features(backend, function):
    def penalty(x):
        (grad,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    x = torch.randn(3, 40)
    for use in penalty, torch.inference_mode()(function), torch.autocast("cpu")(function):
        with opforge.accelerate():
            found = use(x.clone())
        assert_close(found, use(x.double()))


def test_stock_activations_under_transforms():
    def uses(x):
        return (
            torch.func.vmap(torch.func.grad(lambda x: F.silu(F.gelu(x)).tanh().sum()))(x),
            torch.func.jvp(F.gelu, (x,), (x,)),
            torch.export.export(torch.nn.GELU(), (x,)).module()(x),
        )

    x = torch.randn(2, 1 << 17)
    with opforge.accelerate():
        found = uses(x)
    assert_close(found, uses(x.double()))


def test_stock_activations_keep_stocks_strides():
    base = torch.randn(4, 6, 8, 10)
    views = [
        base[:2, :3, :4, :5].contiguous(),
        base[:2, :3, :4, :5],
        base[:2, :3, :4, :5].contiguous(memory_format=torch.channels_last),
        base[::2, ::2, ::2, ::2],
        base.permute(3, 1, 0, 2)[:2, :3, :, :5],
        base.permute(3, 2, 1, 0)[:2, :1, :4, :1].expand(2, 3, 4, 5),
        base.as_strided((2, 3, 4, 5), (1, 7, 7, 1)),
        base[0, 0, 0, 0].expand(2, 3, 4, 5),
    ]
    # Stock's exact form refuses some of these strides.
    backward, results = partial(aten.gelu_backward, approximate="tanh"), []
    for context in nullcontext, opforge.accelerate:
        with context(), opforge.backend("cpu"), opforge.explain() as calls:
            results.append([[F.gelu(x), *(backward(x, y) for y in views)] for x in views])
    assert ran(calls) == {"gelu", "gelu_backward"} and not ran(calls, "torch")
    assert len({tuple(each.stride() for each in tree_leaves(side)) for side in results}) == 1
    assert_close(*results)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.long().tanh(),
        lambda x: F.gelu(x.double().T, approximate="tanh"),
        lambda x: aten.gelu_backward(x, x[0]),
        lambda x: aten.silu_backward(x.bfloat16(), x),
        lambda x: F.gelu(x.long()),
        lambda x: F.gelu(x, approximate="fast"),
    ],
)
def test_what_stays_with_pytorch_is_as_in_stock(call):
    x, outcomes = torch.randn(300, 300), []
    for context in nullcontext, opforge.accelerate:
        try:
            with context():
                y = call(x)
            outcomes.append((y.dtype, y.stride(), y.tolist()))
        except RuntimeError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    x = torch.empty(2**21 + 1, 1024, dtype=torch.bfloat16).fill_(1)
    x[-2:] = torch.randn(2, 1024)
    table, mask = (
        torch.randn(1024).bfloat16(),
        torch.full([x.numel() // 8], 0x5A, dtype=torch.uint8),
    )
    for function in (
        lambda x: ops.npu_gelu_backward(x, x),
        ops.npu_swiglu,
        lambda x: ops.npu_rotary_mul(x, table, table),
        lambda x: ops.npu_dropout_do_mask(x, mask, 0.5)[0],
    ):
        assert torch.equal(function(x)[-2:], function(x[-2:]))


@pytest.mark.parametrize("op", ["npu_bmmV2", "npu_confusion_transpose"])
def test_a_reshaped_result_is_no_view(op):
    assert not getattr(ops, op)(**VALID[op])._is_view()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = ops.npu_swiglu(ops.npu_rms_norm(ops.npu_gelu(x), x[0])[0])
            y = ops.npu_dropout_do_mask(y, MASK, 0.5)[0] if dynamo else y
            return ops.npu_cross_entropy_loss(ops.npu_bmmV2(y, y.T, []), torch.arange(3))[0]

    runtime, x, path = pytest.importorskip("onnxruntime"), torch.randn(3, 8), tmp_path / "m.onnx"
    torch.onnx.export(Model().eval(), (x,), path, input_names=["x"], dynamo=dynamo)
    (found,) = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.tensor(found), Model()(x))


def test_a_mask_from_a_seed_exports():
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops._npu_dropout_gen_mask(x, [200], 0.5, 1, 2)

    program = torch.export.export(Model(), (Z(1),)).run_decompositions()
    assert torch.equal(program.module()(Z(1)), Model()(Z(1)))
