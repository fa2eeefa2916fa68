"""A quantised model computes with the values that its weights stand for."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import assert_close, ran
from hypothesis import given
from hypothesis import strategies as st
from quantised_models import (
    TOKENS,
    Model,
    R,
    assert_near,
    both,
    exact_twin,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

import opforge
from opforge import jit
from opforge.backends.reference.quantised import _hadamard
from opforge.testing.rounding import HAZARDS
from opforge.testing.tolerance import (
    INT8_INPUT_ERROR,
    WEIGHT_ERROR,
    relative_error,
    worst_row_error,
)


@both
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_accelerated", [False, True])
def test_every_kind_of_layer_runs_on_its_bytes(weights, mode, is_accelerated):
    stock = Model()
    with mode():
        model = opforge.freeze(copy.deepcopy(stock), weights)
    assert [type(each) for each in model.modules()] == [type(each) for each in stock.modules()]
    assert model.head.weight is model.embedding.weight and not model.embedding.weight[0].any()
    if is_accelerated:
        opforge.accelerate()
    with mode(), opforge.explain() as calls:
        found = model(TOKENS)
    assert_near(found, exact_twin(stock, model)(TOKENS), layers=3)
    own = {f"{name}_{weights}" for name in ("linear", "gru", "lstm")}
    assert {op for op in ran(calls) if "_int" in op} == own | {"embedding_int8", "linear_int8"}
    assert relative_error(model.conv.weight, stock.conv.weight) < WEIGHT_ERROR[weights]


def attention(**options):
    return nn.MultiheadAttention(200, 4, **options)


def hidden(*shape):
    return (torch.rand(shape) < 0.3).index_fill(-1, torch.tensor(0), False)


def ragged():
    return pack_padded_sequence(torch.randn(5, 3, 70), torch.tensor([2, 5, 3]), False, False)


CALLS = {
    "self-attention": (attention, lambda: [R(5, 2, 200)] * 3, {}),
    "masks": (
        lambda: attention(batch_first=True),
        lambda: [R(2, 5, 200), *[R(2, 7, 200)] * 2, hidden(2, 7), False, hidden(8, 5, 7)],
        {},
    ),
    "other widths": (
        lambda: attention(kdim=70, vdim=90, bias=False),
        lambda: [R(5, 2, 200), R(7, 2, 70), R(7, 2, 90), R(2, 7), True, R(5, 7)],
        {"average_attn_weights": False},
    ),
    "causal": (
        attention,
        lambda: [*[R(5, 2, 200)] * 3, None, False, torch.ones(5, 5).triu(1).bool()],
        {"is_causal": True},
    ),
    "extra tokens": (
        lambda: attention(add_bias_kv=True, add_zero_attn=True),
        lambda: [R(5, 2, 200), R(7, 2, 200), R(7, 2, 200), hidden(2, 7), True, hidden(5, 7)],
        {},
    ),
    "no batch": (
        lambda: attention(add_bias_kv=True, batch_first=True),
        lambda: [R(5, 200), *[R(7, 200)] * 2, hidden(7), True, hidden(4, 5, 7)],
        {"average_attn_weights": False},
    ),
    "a normed encoder": (
        lambda: nn.TransformerEncoderLayer(96, 2, 80, batch_first=True, norm_first=True),
        lambda: [R(2, 5, 96), None, hidden(2, 5)],
        {},
    ),
    "Conv1D": (lambda: Conv1D(90, 70), lambda: [R(2, 3, 70)], {}),
    "packed LSTM": (lambda: nn.LSTM(70, 50, 2), lambda: [ragged(), (R(2, 3, 50), R(2, 3, 50))], {}),
    "LSTM": (lambda: nn.LSTM(70, 50, bias=False, batch_first=True), lambda: [R(2, 4, 70)], {}),
    "packed GRU": (lambda: nn.GRU(70, 50, bidirectional=True), lambda: [ragged()], {}),
    "LSTMCell": (lambda: nn.LSTMCell(70, 50), lambda: [R(3, 70)], {}),
    "GRUCell": (lambda: opforge.nn.GRUCell(70, 50), lambda: [R(70), R(50)], {}),
}


def widened(inputs):
    done = {}
    is_float = [
        not isinstance(each, bool | None) and tree_leaves(each)[0].is_floating_point()
        for each in inputs
    ]
    return [
        done.setdefault(id(each), tuple(widened(each)) if type(each) is tuple else each.double())
        if floats
        else each
        for each, floats in zip(inputs, is_float, strict=True)
    ]


@torch.no_grad()
@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("name", CALLS)
def test_each_form_of_call(name, weights):
    build, make_inputs, options = CALLS[name]
    stock, inputs = build(), make_inputs()
    layer = opforge.freeze(copy.deepcopy(stock), weights)
    with opforge.backend("cpu"), opforge.explain() as calls:
        found = layer(*inputs, **options)
    expected = exact_twin(stock, layer)(*widened(inputs), **options)
    (assert_near if weights else lambda *pair: assert_close(*pair, torch.float32))(found, expected)
    assert ran(calls) and all(op.endswith("int8") == bool(weights) for op in ran(calls))
    assert "rows_int8" not in ran(calls)


@torch.no_grad()
def test_attention_that_pytorch_runs_still_multiplies_the_bytes():
    stock, x, memory = attention(add_bias_kv=True, batch_first=True), R(2, 5, 200), R(2, 7, 200)
    layer = opforge.freeze(copy.deepcopy(stock), "int8")
    del layer.forward  # as after unpickling
    with opforge.explain() as calls:
        found = layer(x, memory, memory)
    assert_near(found, exact_twin(stock, layer)(*widened([x, memory, memory])))
    assert ran(calls) == {"linear_int8"}


def x86_without_dot_products():
    for name, target in jit.host_targets().items():
        yield pytest.param(target, id=name)
        if target.has("avx512vnni" if name == "avx512" else "avxvnni"):
            features = target.features.replace("+avx512vnni", "-avx512vnni")
            features = features.replace("+avxvnni", "-avxvnni")
            yield pytest.param(dataclasses.replace(target, features=features), id=f"{name}-plain")


@both
@pytest.mark.parametrize("target", list(x86_without_dot_products()))
def test_integer_sums_are_exact(weights, target):
    """The input is made from integers, so that rounding it loses nothing."""
    layer = opforge.freeze(nn.Linear(320, 150), weights)
    integers = torch.randint(-63, 64, (20, 5, 64)).double()
    integers[..., :2] = torch.tensor([127, 0])
    balance = layer.weight.packed[: 4 * 320].view(torch.float32)
    x = ((integers @ _hadamard(integers)).flatten(1) / balance).float()
    with torch.no_grad(), jit.use_target(target):
        found = layer(x)
        assert_close(
            found, F.linear(x.double(), layer.weight.clone().double(), layer.bias.double())
        )
        x = R(20, 320)  # whose pairs would saturate, if they were not kept in range
        assert_near(found := layer(x), F.linear(x, layer.weight.clone(), layer.bias))
        for rows in 1, 3, 8:
            assert torch.equal(layer(x[:rows]), found[:rows])


@given(
    st.sampled_from(list(HAZARDS)), st.integers(64, 400), st.integers(60, 200), st.integers(0, 99)
)
def test_no_row_loses_more_than_its_share(hazard, depth, columns, seed):
    torch.manual_seed(seed)
    HAZARDS[hazard](x := R(20, depth), right := R(depth, columns))
    if hazard == "lone outliers":  # in a weight, one costs the rest of its group their digits
        right.clamp_(-5, 5)
    layer = nn.Linear(depth, columns, bias=False)
    layer.weight.data = right.T
    found = opforge.freeze(layer, "int8")(x)
    assert worst_row_error(found, x, right) < 3 * INT8_INPUT_ERROR


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(value):
    layer, x = opforge.freeze(nn.Linear(200, 50), "int8"), R(12, 200)
    before, x[3, 150] = layer(x), value
    before.data[3] = torch.nan
    torch.testing.assert_close(layer(x), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("index", [-1, 90, 1 << 40])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError, match="out of range"):
        opforge.freeze(nn.Embedding(90, 64), "int8")(torch.tensor([3, index]))


@pytest.mark.parametrize(
    "lookup", [lambda w, i: F.embedding(i, w), lambda w, i: w[i], lambda w, i: w.index_select(0, i)]
)
def test_indices_that_were_left_on_meta_raise(lookup):
    weight = opforge.freeze(nn.Embedding(90, 64), "int8").weight
    indices = torch.arange(3, device="meta")
    with pytest.raises(RuntimeError, match=r"on the meta device.*position_ids"):
        lookup(weight, indices)
    assert F.linear(lookup(weight.to("meta"), indices), weight.to("meta")).shape == (3, 90)


def test_wrong_input_raises():
    layer = opforge.freeze(nn.Linear(64, 64), "int8")
    for x, message in (R(2, 65), "input must have shape"), (R(2, 64).double(), "dtype"):
        with pytest.raises(RuntimeError, match=message):
            layer(x)
    with pytest.raises(RuntimeError, match="packed must have at least"):
        torch.ops.opforge._quantised_linear(R(2, 64), layer.weight.packed, None, 65, 64, 8, 0)


# What freeze takes and refuses


def test_the_originals_are_released():
    model = Model()
    storages = [
        weakref.ref(each.untyped_storage()) for each in model.parameters() if each.dim() > 1
    ]
    optimizer = torch.optim.SGD(model.parameters())
    gc.disable()
    try:
        opforge.freeze(model, "int4")
        assert not any(each() for each in storages)
    finally:
        gc.enable()
    assert optimizer.param_groups[0]["params"][0] is model.embedding.weight


@pytest.mark.parametrize(
    ("weights", "value", "message"),
    [
        ("int3", 0.0, "weights must be None"),
        (8, 0.0, "weights must be None"),
        ("int8", torch.nan, "lstm.weight_hh_l0 cannot be quantised: .* not finite"),
        ("int4", 1e300, "lstm.weight_hh_l0 cannot be quantised: .* too large"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(weights, value, message):
    model = Model().double()
    model.lstm.weight_hh_l0.data[3, 4] = value
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        opforge.freeze(model, weights)
    assert pickle.dumps(model) == before and "forward" not in vars(model.conv)


@both
@pytest.mark.parametrize(
    ("build", "relay"),
    [
        (lambda: Conv1D(128, 128), lambda w: w),
        (lambda: nn.Linear(256, 32), lambda w: w.T.contiguous().T),
        (lambda: nn.Linear(128, 48), lambda w: w.repeat(2, 2)[::2, 1::2]),
        (lambda: nn.Linear(128, 48), lambda w: w[:1].expand(48, -1)),
        (lambda: nn.Conv1d(128, 16, 1), lambda w: w.transpose(0, 1).contiguous().transpose(0, 1)),
        (lambda: nn.Conv2d(128, 16, 3), lambda w: w.to(memory_format=torch.channels_last)),
    ],
)
def test_any_layout_gives_the_same_bytes(build, relay, weights):
    """None of these sizes needs padding, which would make a dense copy."""
    values = relay(build().weight.data)
    dense, strided, written = build(), build(), opforge.freeze(build(), weights)
    dense.weight.data = values.contiguous()
    strided.weight.data = values
    written.weight.copy_(values)
    expected = opforge.freeze(dense, weights).weight
    assert relative_error(expected, values) < 1.5 * WEIGHT_ERROR[weights]
    for layer in opforge.freeze(strided, weights), written:
        assert torch.equal(layer.weight.packed, expected.packed)


def test_freezing_again():
    model = opforge.freeze(opforge.freeze(Model()), "int8")
    expected = model(TOKENS)
    assert torch.equal(opforge.freeze(opforge.freeze(model, "int8"))(TOKENS), expected)
    with pytest.raises(ValueError, match="already quantised to int8"):
        opforge.freeze(model, "int4")


def test_explain_says_what_was_left_alone():
    class Own(nn.Linear): ...

    layers = {name: nn.Linear(64, 64) for name in ("taken", "hook", "normed", "wrapped", "a", "b")}
    prune.random_unstructured(layers["hook"], "weight", 0.5)
    parametrizations.weight_norm(layers["normed"])
    layers["wrapped"].forward, layers["b"].weight.data = torch.neg, layers["a"].weight.data.T
    layers |= {"own": Own(64, 64), "tiny": nn.Linear(3, 2), "conv": nn.Conv3d(9, 9, 3)}
    layers |= {"bounded": nn.Embedding(64, 64, max_norm=1), "lstm": nn.LSTM(64, 64, proj_size=9)}
    with opforge.explain() as calls:
        model = opforge.freeze(nn.ModuleDict(layers), "int4")
    reasons = {
        call.op.split()[1].partition(".")[0]: call.reason for call in calls if " " in call.op
    }
    words = {"taken": "int4", "hook": "hook", "normed": "parametrization", "wrapped": "replaced"}
    words |= {"a": "share", "b": "share", "own": "subclass", "tiny": "small", "conv": "kind"}
    words |= {"bounded": "max_norm", "lstm": "projections"}
    assert {name: words[name] in reason for name, reason in reasons.items()} == dict.fromkeys(
        layers, True
    )
    assert [key for key in model.state_dict() if key.endswith("_format")] == ["taken.weight_format"]


# Gradients, dtypes and tracing


def test_gradients_pass_through_to_inputs_and_biases():
    stock = Model()
    model = opforge.freeze(copy.deepcopy(stock), "int8")
    twin = exact_twin(stock, model)
    for each in model, twin:
        each(TOKENS).square().sum().backward()
    assert_near(model.conv.bias.grad, twin.conv.bias.grad, layers=3)
    assert all((each.grad is not None) == each.requires_grad for each in model.parameters())


@both
def test_convolutions(weights):
    def build():
        layers = nn.Conv2d(3, 64, 3), nn.Conv2d(64, 80, (3, 2), 2, 1, padding_mode="reflect")
        return nn.Sequential(*layers, nn.Flatten(2), nn.Conv1d(80, 70, 1))

    stock, x = build(), R(2, 3, 12, 13, requires_grad=True)
    model, other = (opforge.freeze(each, weights) for each in (copy.deepcopy(stock), build()))
    assert [each.dtype for each in model.state_dict().values()].count(torch.uint8) == 2
    assert relative_error(model[1].weight, stock[1].weight) < WEIGHT_ERROR["int8"]
    assert torch.equal(model[1].weight[2:5], model[1].weight.clone()[2:5])
    with opforge.explain() as calls:
        found = model(x)
    assert [call.op for call in calls].count("convolution_int8") == 2
    assert_near(found, expected := exact_twin(stock, model)(x.double()))
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    for twin in other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(x), found)
    with pytest.raises(RuntimeError, match="cannot change a weight"):
        model[1].weight.data[0] = 1
    with pytest.raises(RuntimeError, match="to have 80 channels"):
        model[3](R(1, 79, 5))


def test_an_earlier_graph_raises():
    layer = nn.Linear(64, 64)
    loss = layer(R(2, 64)).sum()
    opforge.freeze(layer, "int8")
    with pytest.raises(RuntimeError, match="has no gradient"):
        loss.backward()


@torch.no_grad()
def test_other_dtypes():
    model = opforge.freeze(Model(), "int8")
    expected, keys = model(TOKENS), list(model.state_dict())
    with torch.autocast("cpu"):
        assert model.head(R(2, 72)).dtype is torch.bfloat16
    for dtype in torch.float64, torch.float16:
        found = model.to(dtype)(TOKENS)
        assert found.dtype is dtype and list(model.state_dict()) == keys
        assert_near(found, expected, layers=3)


@torch.no_grad()
def test_compile_and_export():
    model = nn.Sequential(nn.Embedding(90, 72), Conv1D(72, 72), nn.Linear(72, 80))
    expected = opforge.freeze(model, "int8")(TOKENS)
    torch.compiler.reset()
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(TOKENS), expected)
    assert_close(torch.export.export(model, (TOKENS,)).module()(TOKENS), expected)
