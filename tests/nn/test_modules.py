"""`opforge.nn` and `opforge.functional`."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, torchscript
from torch import nn

import opforge
from opforge import functional
from opforge.backends import cpu, reference


def test_back_ends_have_the_same_signatures():
    functions = [name for name, each in vars(reference).items() if inspect.isfunction(each)]
    assert len(functions) > 10
    for name in functions:
        ours, theirs = (inspect.signature(getattr(each, name)) for each in (cpu, reference))
        assert ours.parameters == theirs.parameters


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


@pytest.mark.filterwarnings("ignore")
def test_module_tooling():
    x = torch.randn(4, 3, 6)
    model = nn.Sequential(opforge.nn.Linear(6, 7), opforge.nn.LayerNorm(7))
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    assert_close(torchscript().script(copy.deepcopy(model))(x), model(x))


def test_a_subclass_that_keeps_our_forward_can_be_scripted():
    class Named(opforge.nn.Linear):
        pass

    model, x = Named(3, 4), torch.randn(2, 3)
    assert_close(torchscript().script(model)(x), model(x))
