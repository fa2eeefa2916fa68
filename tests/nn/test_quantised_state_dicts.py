"""A quantised model is saved, loaded and copied whole, or the load is refused."""

import copy

import pytest
import safetensors.torch
import torch
from quantised_models import (
    TOKENS,
    Model,
    R,
    assert_near,
    both,
    is_quantised,
    reloaded,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.pytorch_utils import Conv1D

import opforge
from opforge.testing.tolerance import WEIGHT_ERROR, relative_error


@both
@torch.no_grad()
def test_state_dicts(weights):
    stock = Model()
    source, target = opforge.freeze(copy.deepcopy(stock), weights), opforge.freeze(Model(), weights)
    state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    assert "head.weight" not in state and "weight" in source.head.state_dict()
    with torch.device("meta"):
        empty = opforge.freeze(Model(), weights)
    empty.load_state_dict(state, assign=True)
    target.load_state_dict(state)
    (again := opforge.freeze(Model(), weights)).load_state_dict(stock.state_dict())
    for each in empty, target, again:
        assert torch.equal(each(TOKENS), source(TOKENS))
    del state["embedding.weight"], state["embedding.weight_format"]
    missing = target.load_state_dict(state, strict=False).missing_keys
    assert missing == ["embedding.weight", "head.weight"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["weight_format"][0].add_(1), "version 2, for which"),
        (lambda state: state["weight_format"][0].fill_(99), "version 99, and this opforge reads"),
        (lambda state: state["weight_format"][1].fill_(4), "int4 of shape .* has int8"),
        (lambda state: state.update(weight=state["weight"].float()), "elements of torch.uint8"),
        (lambda state: state["weight"].view(torch.float32)[3].fill_(torch.inf), "damaged"),
        (lambda state: state["weight"].view(torch.float32)[64].fill_(torch.nan), "damaged"),
        (lambda state: state.update(weight=state["weight"][1:]), "elements of torch.uint8"),
        (lambda state: state.update(weight_format=torch.tensor([])), "format"),
    ],
)
def test_a_wrong_state_dict_is_refused(change, message):
    layer, other = (opforge.freeze(nn.Linear(64, 64), "int8") for _ in range(2))
    before = layer.weight.clone()
    change(state := other.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert torch.equal(layer.weight, before)


@both
def test_damage_is_found_in_every_line_that_can_show_it(weights):
    """A depth of 192 makes a whole group and then half of one."""
    layer = opforge.freeze(nn.Linear(192, 32), weights)
    form = layer.weight.form
    lines = {"int8": [0, 33], "int4": [0, 17]}[weights]
    for line in lines:
        state = copy.deepcopy(layer.state_dict())
        state["weight"][form.nbytes - form.panel_bytes + 64 * line + 60 :][:4] = 255
        with pytest.raises(RuntimeError, match="damaged"):
            layer.load_state_dict(state)


def shards(state):
    return [{key: value} for key, value in state.items()]


@torch.no_grad()
@pytest.mark.parametrize("order", [iter, reversed])
def test_every_key_may_be_in_a_shard_of_its_own(order):
    source, target = (opforge.freeze(Model(), "int4") for _ in range(2))
    for shard in order(shards(source.state_dict())):
        assert not target.load_state_dict(shard, strict=False).unexpected_keys
    assert torch.equal(target(TOKENS), source(TOKENS))


def test_a_format_is_checked_alone_and_missed_when_absent():
    layer = opforge.freeze(nn.Linear(64, 64), "int8")
    state = opforge.freeze(Conv1D(64, 64), "int8").state_dict()
    with pytest.raises(RuntimeError, match="cannot be loaded"):
        layer.load_state_dict({"weight_format": state.pop("weight_format")}, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_format"):
        layer.load_state_dict(state)


def language_model(is_tied):
    model = nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 40, bias=False))
    if is_tied:
        model[1].weight = model[0].weight
    return model


@both
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_two_entries_for_a_tied_weight_have_to_agree(is_frozen, device, weights):
    with torch.device(device):
        model = opforge.freeze(language_model(True), weights)
    source = language_model(False)
    state = (opforge.freeze(source, weights) if is_frozen else source).state_dict()
    with pytest.raises(RuntimeError, match=r'"1.weight" cannot .* ties it to "0.weight"'):
        model.load_state_dict(state, assign=device == "meta")
    state |= {"1" + key[1:]: value.clone() for key, value in state.items() if key[0] == "0"}
    model.load_state_dict(state)
    assert model[1].weight is model[0].weight
    assert relative_error(model[0].weight, source[0].weight) < WEIGHT_ERROR["int8"]


@pytest.mark.parametrize("order", [iter, reversed])
def test_they_have_to_agree_across_shards(order):
    model = opforge.freeze(language_model(True), "int8")
    state = opforge.freeze(language_model(False), "int8").state_dict()
    with pytest.raises(RuntimeError, match="ties it to"):
        for shard in order(shards(state)):
            model.load_state_dict(shard, strict=False)
    for layer in model:  # a layer by itself is tied to nothing
        other = opforge.freeze(nn.Embedding(40, 64), "int8")
        layer.load_state_dict(other.state_dict())
        assert torch.equal(layer.weight, other.weight)


def test_shared_data_and_views_are_saved_whole():
    model = opforge.freeze(language_model(False).append(nn.Linear(64, 40, bias=False)), "int8")
    target = copy.deepcopy(model)
    model[1].weight.data = model[0].weight.data
    longer = opforge.freeze(nn.Linear(64, 80), "int8").weight
    model[2].weight = nn.Parameter(longer[40:], requires_grad=False)
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert torch.equal(target[1].weight, model[0].weight)
    assert relative_error(target[2].weight, longer[40:]) < WEIGHT_ERROR["int8"]


def test_freezing_again_finds_a_layer_that_was_tied_since():
    model = opforge.freeze(language_model(True), "int8")
    model[1] = language_model(False)[1]
    model[1].weight = model[0].weight
    assert list(opforge.freeze(model, "int8").state_dict()) == ["0.weight", "0.weight_format"]


def test_assigning_takes_the_dtype_of_the_floats():
    with torch.device("meta"):
        layer = opforge.freeze(nn.Linear(64, 64), "int8")
    stock, x = nn.Linear(64, 64).bfloat16(), R(3, 64).bfloat16()
    layer.load_state_dict(stock.state_dict(), assign=True)
    assert is_quantised(layer.weight)
    assert_near(layer(x), stock(x))


def test_saving_does_not_search_the_entries():
    class Counting(dict):
        searches = 0

        def values(self):
            self.searches += 1
            return super().values()

    model = opforge.freeze(nn.ModuleList(language_model(True) for _ in range(3)), "int8")
    for prefix in "", "other.":
        state = model.state_dict(destination=Counting(), prefix=prefix)
        assert len(state) == 6 and not state.searches


def test_a_tied_weight_is_saved_once_when_a_wrapper_renames_it():
    model = opforge.freeze(language_model(True), "int8")
    model[0] = checkpoint_wrapper(model[0])
    assert list(model.state_dict()) == ["0.weight", "0.weight_format"]


@torch.no_grad()
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_quantised_and_independent(duplicate):
    model = opforge.freeze(Model(), "int4")
    twin, expected = duplicate(model), model(TOKENS)
    assert_near(twin(TOKENS), expected)
    assert twin.head.weight is twin.embedding.weight
    twin.load_state_dict(opforge.freeze(Model(), "int4").state_dict())
    assert torch.equal(model(TOKENS), expected) and relative_error(twin(TOKENS), expected) > 0.5
