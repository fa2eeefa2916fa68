"""`opforge.nn`, `opforge.functional` and `freeze`."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran
from torch import nn
from torch.nn.utils import parametrizations, prune

import opforge
from opforge import cpu, functional, reference


def test_back_ends_have_the_same_signatures():
    functions = [name for name, each in vars(reference).items() if inspect.isfunction(each)]
    assert len(functions) > 10
    for name in functions:
        assert inspect.signature(getattr(cpu, name)) == inspect.signature(getattr(reference, name))


@pytest.mark.parametrize("name", ["layer_norm", "softmax", "log_softmax"])
def test_functions_have_torchs_parameters(name):
    def parameters(module):
        return [
            (each.name, each.default)
            for each in inspect.signature(getattr(module, name)).parameters.values()
        ]

    assert parameters(functional) == parameters(F)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Linear", (6, 7)), ("LayerNorm", (6,)), ("GRU", (6, 7, 2)), ("GRUCell", (6, 7))],
)
def test_modules_stand_in_for_torchs(name, arguments):
    stock, ours, x = (
        getattr(nn, name)(*arguments),
        getattr(opforge.nn, name)(*arguments),
        torch.randn(5, 6),
    )
    ours.load_state_dict(stock.state_dict())
    assert b"opforge.nn._" not in pickle.dumps(ours)
    with opforge.explain() as calls:
        assert_close(pickle.loads(pickle.dumps(ours))(x), stock(x))
    assert {call.backend for call in calls} == {"cpu"}
    with opforge.explain() as calls:
        assert_close(ours.double()(x.double()), stock.double()(x.double()))
    assert {(call.backend, call.reason) for call in calls} == {
        ("torch", "no kernel for torch.float64")
    }


def test_what_only_torchs_functions_take_goes_to_them():
    x, weight = torch.randn(3, 4), torch.randn(5, 4)
    for arguments in (x[0], weight), (x, weight[0]), (x, weight, torch.randn(3, 5)):
        assert_close(functional.linear(*arguments), F.linear(*arguments))
    assert_close(functional.softmax(x.half(), 1, dtype=torch.float32), x.half().float().softmax(1))
    with torch.autocast("cpu"):
        assert functional.linear(x, weight).dtype is torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.cell, self.linear = nn.GRU(6, 9, 2), nn.GRUCell(9, 8), nn.Linear(8, 31)

    def forward(self, x):
        return self.linear(self.cell(self.gru(x)[0][-1]))


def assert_current(model, packed=True):
    """The model answers from the weights that it now has, and from packed ones if it should."""
    dtype = model.linear.weight.dtype
    stock, x = Model().double(), torch.randn(4, 3, 6).to(dtype)
    stock.load_state_dict(model.state_dict())
    with torch.no_grad(), opforge.explain() as calls:
        for name in "auto", "auto", "cpu":
            with opforge.backend(name):
                assert_close(model(x), stock(x.double()))
    assert ran(calls) >= {"gru"} or not packed
    assert all(bool(each._cache) == packed for each in model.children())


@pytest.fixture
def frozen():
    model = Model()
    keys = list(model.state_dict())
    assert opforge.freeze(model) is model
    assert not model.training and list(model.state_dict()) == keys
    assert_current(model)
    return model


def test_a_frozen_model_packs_once(frozen, monkeypatch):
    for name in "pack_rnn", "pack_linear":
        monkeypatch.setattr(cpu, name, None)
    assert_current(frozen)
    # Writes through `.data` are the documented blind spot, which shows that the packing is used.
    x = torch.randn(4, 3, 6)
    with torch.no_grad(), opforge.backend("cpu"):
        before = frozen(x)
        for matrix in frozen.gru.weight_hh_l1, frozen.cell.weight_ih, frozen.linear.weight:
            matrix.data.zero_()
        assert torch.equal(frozen(x), before)
    monkeypatch.undo()
    assert_current(opforge.freeze(frozen))


def scale_in_place(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.5)


def train_a_step(model):
    model(torch.randn(4, 3, 6)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()


def take_a_fused_step(model):
    model(torch.randn(4, 3, 6)).sum().backward()
    assert_current(model)
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def write_data_while_training(model):
    for parameter in model.train().parameters():
        parameter.data.neg_()
    assert_current(model, packed=False)
    model.eval()


def replace_parameters(model):
    model.gru.weight_hh_l0 = nn.Parameter(torch.randn(27, 9) / 3)
    model.linear.weight.data = torch.randn(31, 8)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(Model().state_dict()),
        lambda model: model.load_state_dict(Model().state_dict(), assign=True),
        lambda model: model.to(torch.bfloat16).float(),
        lambda model: model.share_memory(),
        scale_in_place,
        train_a_step,
        take_a_fused_step,
        write_data_while_training,
        replace_parameters,
    ],
)
def test_a_frozen_model_is_never_stale(frozen, change):
    change(frozen)
    assert_current(frozen)


def test_a_frozen_model_of_inference_tensors_is_never_stale():
    with torch.inference_mode():
        model = opforge.freeze(Model())
        scale_in_place(model)
        assert_current(model, packed=False)


def test_a_frozen_model_in_float64_runs_on_pytorch(frozen):
    assert_current(frozen.double(), packed=False)


def test_a_deep_copy_is_frozen_and_independent(frozen):
    twin = copy.deepcopy(frozen)
    scale_in_place(twin)
    assert_current(twin)
    assert_current(frozen)


def test_a_pickle_holds_the_stock_modules(frozen):
    assert b"opforge" not in pickle.dumps(frozen)
    torch.save(frozen, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert [type(each) for each in loaded.children()] == [nn.GRU, nn.GRUCell, nn.Linear]
    assert_current(opforge.freeze(loaded))


@pytest.mark.parametrize(
    "rewrite",
    [lambda linear: prune.random_unstructured(linear, "weight", 0.5), parametrizations.orthogonal],
)
def test_weights_that_hooks_compute_are_not_packed(frozen, rewrite):
    x = torch.randn(3, 8)
    rewrite(frozen.linear)
    with torch.no_grad(), opforge.backend("cpu"):
        assert_close(frozen.linear(x), F.linear(x, frozen.linear.weight, frozen.linear.bias))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 700, 901), (5, 3, 24), (600, 300, 333), (2, 9000, 7), (0, 4, 5)],
)
def test_frozen_linear_sizes(rows, depth, columns):
    model, x = opforge.freeze(nn.Linear(depth, columns)), torch.randn(2, rows, depth)
    with torch.no_grad(), opforge.backend("cpu"), opforge.explain() as calls:
        assert_close(model(x), F.linear(x.double(), model.weight.double(), model.bias.double()))
    assert ran(calls) == {"npu_linear"}


def test_a_frozen_layer_notices_other_views_of_the_same_memory():
    base, x = torch.randn(4000, 64), torch.randn(9, 64)
    model = opforge.freeze(nn.Linear(64, 64, bias=False))
    with torch.no_grad(), opforge.backend("cpu"):
        for weight in base[:64], base[:64].T, base:
            model.weight.data = weight
            assert_close(model(x), x @ weight.T)
        model.bias = nn.Parameter(torch.randn(4000))
        assert_close(model(x), x @ base.T + model.bias)


@pytest.mark.filterwarnings("ignore")
def test_module_tooling(frozen):
    x = torch.randn(4, 3, 6)
    assert_close(torch.jit.script(copy.deepcopy(frozen))(x), frozen(x))
    model = nn.Sequential(opforge.nn.Linear(6, 7), opforge.nn.LayerNorm(7))
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    assert_close(torch.jit.script(copy.deepcopy(model))(x), model(x))
    parametrizations.weight_norm(frozen.linear)
    assert_close(copy.deepcopy(frozen)(x), frozen(x))


def test_a_subclass_that_keeps_our_forward_can_be_scripted():
    class Named(opforge.nn.Linear):
        pass

    model, x = Named(3, 4), torch.randn(2, 3)
    assert_close(torch.jit.script(model)(x), model(x))
