"""What a caller may rely on: errors, threads, memory, randomness, and changes between calls."""

import copy
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from compiled import assert_same, compiled, explained, watched
from helpers import guarded, run_python
from torch import distributed, nn
from torch.autograd import forward_ad
from torch.distributed.tensor import distribute_tensor
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import jit
from opforge.backends.cpu import tuning
from opforge.compile import fusion
from opforge.jit import compiler
from opforge.runtime import memory
from opforge.testing.rounding import precision
from opforge.testing.tolerance import LIMITS, TF32_ERROR, relative_error

R = torch.randn


def perceptron(width=64):
    return nn.Sequential(
        nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, width)
    )


def test_it_needs_no_import_and_no_compiler():
    code = """
        import torch
        f = torch.compile(lambda x: (x + 1).relu().sum(-1), backend="opforge")
        assert f(torch.ones(3, 5)).tolist() == [10] * 3
        import opforge
        with opforge.explain() as calls:
            f(torch.ones(3, 5))
        print(calls)
    """
    assert "fused(add, relu, sum)" in run_python(code=code, PATH="", CXX="none")


SPECIAL = [
    0.0,
    -0.0,
    1e-42,
    1e-3,
    0.3,
    -0.49,
    0.51,
    1,
    -2.5,
    30,
    -100,
    3e38,
    math.inf,
    -math.inf,
    math.nan,
]


def everything(x, y):
    unary = "neg abs sqrt rsqrt reciprocal exp log erf sin cos sigmoid tanh relu square bool"
    results = [getattr(x, name)() for name in unary.split()]
    results += [
        x + y,
        x - y,
        x * y,
        x / y,
        x.maximum(y),
        x.minimum(y),
        x.clamp(-1, 2),
        x < y,
        x != y,
    ]
    return [
        *results,
        F.leaky_relu(x),
        x == 0.3,
        x.amax(0, True).T,
        (x + y).amax(-1),
        x.clamp(-9, 9).nan_to_num().long(),
    ]


@pytest.mark.parametrize("name", jit.host_targets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_special_values(dtype, name):
    x = torch.tensor(SPECIAL).to(dtype)
    with jit.use_target(jit.host_targets()[name]):
        found, own, _ = explained(compiled(everything), x[:, None], x)
    assert len(own) > 15
    for place, pair in enumerate(zip(found, everything(x[:, None], x), strict=True)):
        torch.testing.assert_close(
            *pair, rtol=LIMITS[dtype] / 2, atol=1e-37, equal_nan=True, msg=f"{place}: {{}}".format
        )


@pytest.mark.parametrize("at_end", [False, True])
def test_generated_kernels_stay_within_their_tensors(at_end, monkeypatch):
    def f(x, index, mask):
        picked = x.gather(1, index) + x[:, :1]
        return torch.cat([picked.masked_fill(mask, 0).T + x.T, x.half().sum(1)[None]]), x[
            index[0] % 3
        ]

    def made(shape, dtype, strides=()):
        return guarded(shape, dtype, strides, at_end)

    monkeypatch.setattr(memory, "allocation", lambda *layout: (made, layout))
    run = compiled(f, dynamic=True)
    for width in 3, 17, 33, 4100:
        inputs = R(5, width), torch.randint(width, (5, width)), R(5, width) > 0
        found = run(*(made(each.shape, each.dtype).copy_(each) for each in inputs))
        assert_same(found, f(*inputs), 100)


LOOKUPS = {
    "embedding": lambda x, index: F.embedding(index, x) + 1,
    "index": lambda x, index: x[:, index] + 1,
    "index_select": lambda x, index: x.index_select(1, index),
    "gather": lambda x, index: x.gather(0, index[None]),
}


@pytest.mark.parametrize("name", [*LOOKUPS, "quantised"])
def test_an_index_out_of_range_raises_as_stock_does(name):
    x, f = guarded((64, 64), torch.float32).normal_(), LOOKUPS.get(name, LOOKUPS["embedding"])
    x = opforge.freeze(nn.Embedding(64, 64), "int8").weight if name == "quantised" else x
    run, index = compiled(f), torch.arange(19)
    found, own, others = explained(run, x, index)
    assert own and not others
    for wrong in 64, -65, 1 << 40:
        with pytest.raises((IndexError, RuntimeError)) as stock:
            f(x, bad := index.index_fill(0, torch.tensor(18), wrong))
        with pytest.raises(stock.type) as ours:
            run(x, bad)
        assert str(stock.value) in str(ours.value)
    assert_same([found, run(x, index)], [f(x, index)] * 2)


@torch.no_grad()
def test_results_are_the_callers_own_on_any_thread():
    model, inputs = perceptron(), [R(2 + each, 64) for each in range(60)]
    run = compiled(model, dynamic=True)
    run(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(run), inputs * 3))
    assert_same(found, [model(each) for each in inputs * 3])


def test_results_alias_only_as_stocks_do():
    def f(x):
        y = x + 1
        return x.clone(), x.clone(), y, y[1:], y.clone(), x * 1

    first, second, y, part, copied, scaled = compiled(f)(x := torch.zeros(4))
    first += 5
    y += 5
    assert [int(each[0]) for each in (x, second, part, copied, scaled)] == [0, 0, 6, 1, 0]


def test_a_copy_stays_behind_views_that_declare_no_alias():
    def f(x):
        return (
            x.clone().unsafe_chunk(2)[0],
            (x * 1).unsafe_split_with_sizes([1, 3])[1],
            x.clone().dequantize(),
        )

    for result in compiled(f)(x := torch.zeros(4)):
        result += 1
    assert not x.any()


def test_results_that_share_memory_keep_their_own_places_in_autograd():
    def f(x):
        y = x * 2
        return y.sum(), y[:, 0], y.detach(), x[None] @ x.T

    def outcome(function):
        total, _, detached, product = function(x)
        product /= 3
        return detached.requires_grad, torch.autograd.grad(total + product.sum(), x)

    x = R(3, 4, requires_grad=True)
    assert_same(outcome(compiled(f)), outcome(f))


def test_a_target_out_of_range_raises_as_stock_does():
    run = compiled(lambda logits, target: F.cross_entropy(logits, target))
    logits, target = R(512, 2048, requires_grad=True), torch.arange(512)
    with watched() as ran:
        assert_same(run(logits, target), F.cross_entropy(logits, target))
    assert "_cross_entropy" in ran.operators
    with pytest.raises(IndexError, match="Target 2048 is out of bounds"):
        run(logits, target + 1537)


def test_our_operators_step_aside_for_sizes_that_depend_on_data():
    def f(logits, target, mask):
        return F.cross_entropy(logits[mask], target[mask]), F.dropout(logits[mask], 0.5).shape

    inputs = R(9, 5), torch.randint(5, (9,)), torch.arange(9) % 2 == 0
    assert_same(compiled(f, fullgraph=True)(*inputs), f(*inputs))


def test_our_operators_step_aside_for_distributed_tensors():
    def f(x):
        attended = F.scaled_dot_product_attention(x, x, x[..., :4]) * 2
        return attended, F.dropout(x, 0.5)

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        x = distribute_tensor(R(2, 2, 30, 8), distributed.init_device_mesh("cpu", (1,)))
        with watched() as ran:
            attended, dropped = (each.to_local() for each in compiled(f, fullgraph=True)(x))
        assert_same(attended, f(x)[0].to_local())
    finally:
        distributed.destroy_process_group()
    assert {*(dropped / x.to_local()).unique().tolist()} == {0, 2}
    assert ran.steps and not ran.refusals


def test_pytorchs_modes_are_accepted_and_others_are_not():
    for mode in "reduce-overhead", "max-autotune":
        assert explained(compiled(lambda x: x + 1, mode=mode), R(3))[1] == ["fused(add)"]
    with pytest.raises(Exception, match="Unrecognized mode"):
        compiled(lambda x: x + 2, mode="fast")(R(3))


@pytest.mark.parametrize("weights", [None, "int8"])
@torch.no_grad()
def test_changed_weights_are_followed(weights):
    model, x = opforge.freeze(perceptron(), weights), R(20, 64)
    run = compiled(model)
    changes = [
        lambda: model.load_state_dict(perceptron().state_dict()),
        lambda: model[0].weight.data.copy_(R(64, 64)),
        lambda: setattr(model[3].weight, "data", R(64, 64).T),
        lambda: model[2].weight.numpy().fill(3),
        lambda: setattr(model[0], "weight", nn.Parameter(R(64, 64))),
        lambda: model.half().float(),
    ]
    for change in changes:
        before = run(x)
        change()
        assert relative_error(run(x), model(x)) < 2e-3 and not torch.equal(run(x), before)


@torch.no_grad()
def test_a_freed_weight_raises():
    run = compiled(model := perceptron())
    run(x := R(3, 64))
    model[3].weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        run(x)


RATES = {"input": 0.5, "attention": 0.3}  # which `dynamic=True` makes symbolic, unlike literals


def dropping(x):
    heads = F.dropout(x, RATES["input"]).view(2, 2, 30, 8)
    attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=RATES["attention"])
    return attended * torch.rand(8)


@pytest.mark.parametrize(("is_checkpointed", "dynamic"), [(False, False), (True, True)])
def test_dropout_replays_from_the_seed(is_checkpointed, dynamic):
    def step(function, seed):
        torch.manual_seed(seed)
        return (y := function(x)), *torch.autograd.grad(y.square().sum(), x)

    x = R(120, 8, requires_grad=True)
    run = compiled(
        (lambda x: checkpoint(dropping, x, use_reentrant=False)) if is_checkpointed else dropping,
        dynamic=dynamic,
    )
    found, own, others = explained(step, run, 1)
    assert "a whole graph" not in others
    assert {"_npu_dropout", "scaled_dot_product_attention_backward"} <= set(own)
    assert all(map(torch.equal, found, step(run, 1))) and not torch.equal(found[0], step(run, 2)[0])
    with opforge.accelerate(), opforge.backend("cpu"):  # which draws the same masks
        assert_same(found, step(dropping, 1))


def test_saved_tensors_may_come_back_in_another_layout():
    model, x = perceptron(), R(9, 64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: it.t().contiguous().t(), lambda it: it
    ):
        y = compiled(model)(x)
    assert_same(*(torch.autograd.grad(each.square().sum(), x) for each in (y, model(x))))


@torch.no_grad()
def test_precision_and_autocast():
    model, x = perceptron(512), R(1024, 512)
    run, exact = compiled(model), copy.deepcopy(model).double()(x.double())
    for _ in range(2):
        assert relative_error(run(x), exact) < LIMITS[torch.float32]
        with precision("high"):
            error = relative_error(run(x), exact)
        assert error < 2 * TF32_ERROR and (error > LIMITS[torch.float32]) == tuning.is_fast("int16")
    with torch.autocast("cpu"):
        assert_same(run(x), model(x))


def hand_written_attention(query, key, value, mask):
    return (query @ key.mT / 3 + mask).softmax(-1) @ value


@torch.no_grad()
def test_hand_written_attention_keeps_its_nan():
    inputs = R(2, 3, 5, 8), R(2, 3, 9, 8), R(2, 3, 9, 4), R(2, 1, 5, 9)
    inputs[3][0, 0, 2] = -math.inf
    found, own, others = explained(compiled(hand_written_attention), *inputs)
    assert (own, others) == (["attention"], [])
    assert_same(found, hand_written_attention(*inputs))


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_layers_of_torch_nn_are_taken_apart(norm_first):
    def f(x, padding, mask):
        attended = [layer.self_attn(x, x, x, None, wanted) for wanted in (False, True)]
        return layer(x), layer(x, None, padding), layer(x, mask, padding), attended

    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, norm_first=norm_first).eval()
    inputs = R(3, 5, 32), torch.arange(5) >= torch.tensor([[5], [3], [0]]), torch.eye(5).flip(0) > 0
    found, own, others = explained(compiled(f), *inputs)
    assert sum("attention" in each for each in own) == 4 and set(others) <= {"mean"}
    assert_same(found, f(*inputs))


@torch.no_grad()
def test_spelled_out_activations_join_their_product():
    def f(x, w):
        a, b = x @ w, x @ w.T
        cubic = math.sqrt(2 / math.pi) * (a + 0.044715 * a.pow(3.0))
        return 0.5 * a * (1.0 + cubic.tanh()), b * 0.5 * (1.0 + (b / math.sqrt(2)).erf())

    found, own, _ = explained(compiled(f), *(inputs := (R(30, 40), R(40, 40))))
    assert own == ["linear+gelu_tanh", "linear+gelu"]
    assert_same(found, f(*inputs))


@pytest.mark.parametrize(
    ("function", "on_torch"),
    [
        (lambda x: x.double().exp() + 1, ["_to_copy", "exp", "add"]),
        (lambda x: (x + 1).sort()[0] * 2, ["sort"]),
        (lambda x: torch.view_as_complex(x + 1).abs() * 2, ["view_as_complex", "abs"]),
        (lambda x: torch.cond(x.sum() > 0, torch.neg, torch.abs, [x + 1]), ["cond"]),
        (lambda x: x[x > 0] * 2, ["a whole graph"]),
    ],
)
def test_what_we_lack_runs_on_pytorch(function, on_torch):
    found, _, others = explained(compiled(function, fullgraph=True), x := R(5, 2))
    assert others == on_torch
    assert_same(found, function(x))


def test_a_fault_in_a_pass_warns_and_keeps_the_answer(monkeypatch):
    monkeypatch.setattr(fusion, "_alone", lambda node: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert_same(compiled(lambda x: x + 1)(x := R(3)), x + 1)


@torch.no_grad()
def test_new_sizes_compile_nothing_and_keep_little(monkeypatch):
    layer = nn.TransformerEncoderLayer(32, 2, 48).eval()
    run = compiled(lambda x: layer(layer(layer(x))), dynamic=True)
    arenas, made = [], []
    encode = jit.Executable.__init__
    monkeypatch.setattr(
        jit.Executable,
        "__init__",
        lambda self, plan: made.append(weakref.ref(self)) or encode(self, plan),
    )
    run(R(7, 3, 32))
    kinds = len(made)
    monkeypatch.setattr(compiler, "link", None)
    workspace = memory.workspace
    monkeypatch.setattr(
        memory, "workspace", lambda floats: arenas.append(floats) or workspace(floats)
    )
    for length in range(2, 330):
        run(R(length, 2, 32))
        count = len(made)
        run(R(7, 3, 32))  # which is used too often to be evicted
        assert len(made) == count
    assert 0 < sum(plan() is not None for plan in made) <= 256 * kinds < len(made)
    x = R(50, 400, 32)
    assert_same(run(x), layer(layer(layer(x))), 10)
    # At the peak, the layer's input and two forms of its query, key and value are live.
    assert arenas[-1] < 9 * x.numel()


def test_a_float_is_a_constant_until_it_changes():
    graphs, x = [], torch.randn(3, 40)

    def counted(module, inputs):
        graphs.append(torch._dynamo.lookup_backend("opforge")(module, inputs))
        return graphs[-1]

    run = torch.compile(lambda x, shift: x.exp() + shift, backend=counted, dynamic=True)
    for shift in 0.5, 0.5, 0.25, 0.125, 2.0:
        with opforge.explain() as calls:
            assert torch.allclose(run(x, shift), x.exp() + shift)
        assert shift != 0.5 or [each.backend for each in calls] == ["cpu"]
    assert len(graphs) == 2


def doubled_tanh(x):
    return (x * 2).tanh()


def test_tangents_pass_through_a_graph_that_was_compiled_without_them():
    run, x = compiled(doubled_tanh), R(40)
    assert explained(run, x)[1]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(40))
        assert_same(forward_ad.unpack_dual(run(dual)), forward_ad.unpack_dual(doubled_tanh(dual)))


def test_batched_gradients():
    x = R(5)
    found = torch.autograd.functional.jacobian(compiled(doubled_tanh), x, vectorize=True)
    assert_same(found, torch.autograd.functional.jacobian(doubled_tanh, x, vectorize=True))


def test_an_input_of_zeros_without_memory():
    x = R(40, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert torch.equal(compiled(lambda x: doubled_tanh(x) + 1)(zeros), torch.ones(40))
