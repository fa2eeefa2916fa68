"""What a release stored still opens and gives the same values, and what it named still exists."""

import copy
from pathlib import Path

import pytest
import quantised
import safetensors.torch
import stacks
import surface
import torch
from helpers import assert_close, ran

import opforge
from opforge.testing.tolerance import INT8_INPUT_ERROR, relative_error

RELEASE = Path(__file__).parent / "0.1.0"
_KERNELS = {
    "GRU": "gru",
    "GRUCell": "gru",
    "LayerNorm": "native_layer_norm",
    "Linear": "npu_linear",
}


def listed(name):
    return (RELEASE / f"{name}.txt").read_text().splitlines()


def test_every_schema_is_as_released():
    assert not set(listed("schemas")) - set(surface.schemas())


def test_the_public_names_and_signatures_are_as_released():
    gained = {"opforge.explain()": "opforge.explain(*, timed=False)"}
    gained["opforge.freeze(model)"] = (
        "opforge.freeze(model, weights=None, skip=(), calibration=None)"
    )
    added = ["opforge.compile_blocks(model)", "opforge.load(program)"]
    assert surface.names() == sorted([*added, *(gained.get(it, it) for it in listed("names"))])


@pytest.mark.parametrize("name", _KERNELS)
@pytest.mark.parametrize("origin", ["opforge.nn", "frozen opforge.nn", "frozen torch.nn"])
def test_pickled_modules(origin, name):
    module, x, answer = torch.load(RELEASE / "modules.pt", weights_only=False)[f"{origin}.{name}"]
    is_ours = "opforge" in origin
    assert type(module) is getattr(opforge.nn if is_ours else torch.nn, name)
    with opforge.backend("cpu"), opforge.explain() as calls:
        assert_close(module(x), answer)
    assert ran(calls) == ({_KERNELS[name]} if is_ours else set())
    with torch.no_grad():
        assert_close(opforge.freeze(module)(x), answer)


@pytest.mark.parametrize("name", ["modules", "decomposed", "frozen", "operators"])
def test_exported_programs(name):
    program = torch.export.load(RELEASE / f"{name}.pt2").module()
    inputs, answer = torch.load(RELEASE / "answers.pt")[name]
    for backend in "cpu", "reference":
        torch.manual_seed(0)
        with opforge.backend(backend), opforge.explain() as calls:
            found = program(*copy.deepcopy(inputs))
        assert {call.backend for call in calls} == {backend}
        if name != "operators":
            assert_close(found, answer)
            continue
        for op, results in answer.items():
            for result, expected in zip(found[op], results, strict=True):
                assert result.dtype is expected.dtype, op
                assert_close(result, expected, torch.float32)


def unpickled(name):
    return torch.load(quantised.FOLDER / f"{name}.pt", weights_only=False)


def stored_state(name):
    return safetensors.torch.load_file(quantised.FOLDER / f"{name}.safetensors")


def assert_answers(model, answer, operators):
    with opforge.explain() as calls:
        found = model(quantised.TOKENS)
    products = sum(call.op != "embedding_int8" for call in calls)  # each of which rounds its input
    assert relative_error(found, answer) < INT8_INPUT_ERROR * products**0.5
    assert ran(calls) == operators


def quantised_operators(prefix, weights):
    convolutions = {"convolution_int8"} if prefix == "convolutional-" else set()
    return {"embedding_int8", "linear_int8", f"linear_{weights}"} | convolutions


@torch.no_grad()
@pytest.mark.parametrize(("prefix", "weights"), quantised.NAMES)
def test_quantised_models(prefix, weights):
    """The weights stand for the same values, however this machine would have packed them."""
    model = opforge.freeze(quantised.MODELS[prefix](), weights)
    model.load_state_dict(stored_state(prefix + weights))
    pickled, values, answer = unpickled(prefix + weights)
    for loaded in model, pickled:
        assert_close([weight.clone() for weight in loaded.parameters()], values)
        assert_answers(loaded, answer, quantised_operators(prefix, weights))
    pickled.load_state_dict(model.state_dict())


@torch.no_grad()
@pytest.mark.parametrize("order", [iter, reversed])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_takes_whichever_version_of_int4_it_is_given(device, order):
    with torch.device(device):
        model = opforge.freeze(quantised.model(), "int4")
    for name in "int4", "levels-int4", "int4":
        state = stored_state(name)
        for key in order(state):  # each in a shard of its own
            model.load_state_dict({key: state[key]}, strict=False, assign=device == "meta")
        assert_close([weight.clone() for weight in model.parameters()], unpickled(name)[1])
    weight = opforge.freeze(model, "int4")[2].weight
    weight.copy_(values := torch.randn(weight.shape))
    assert weight.form.format.number == 4 and relative_error(weight, values) < 0.1
    weight.packed[weight.form.balance_bytes + 64] = 255  # a step
    with pytest.raises(RuntimeError, match="codes do not fit in a byte"):
        model.load_state_dict(model.state_dict())


@torch.no_grad()
@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("suffix", ["", "-decomposed"])
def test_exported_quantised_programs(suffix, weights):
    name = f"convolutional-{weights}"
    program = torch.export.load(quantised.FOLDER / f"{name}{suffix}.pt2").module()
    assert_answers(program, unpickled(name)[-1], quantised_operators("convolutional-", weights))


def test_pickled_views_of_a_quantised_weight():
    views, values = unpickled("views")
    assert_close([view.clone() for view in views], values)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantised_stacks(weights):
    pickled, values = torch.load(stacks.FOLDER / f"{weights}.pt", weights_only=False)
    layer = stacks.layer(weights)
    layer.load_state_dict(safetensors.torch.load_file(stacks.FOLDER / f"{weights}.safetensors"))
    for stack in pickled, layer.down_proj:
        assert stack.stack_size == 2
        assert_close(stack.clone(), values)
