"""What a release stored still opens and gives the same values, and what it named still exists."""

import copy
from pathlib import Path

import pytest
import surface
import torch
from helpers import assert_close, ran

import opforge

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
    assert surface.names() == sorted(gained.get(each, each) for each in listed("names"))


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
