"""Every operator's Triton kernels against float64."""

import inspect
from itertools import cycle

import pytest
import torch
from helpers import DTYPES, slow

from opforge.backends import TritonBackend, gpu, reference
from opforge.testing.entries import ENTRIES, entries_for
from opforge.testing.trials import LAYOUTS, Large, Trial

every_entry = pytest.mark.parametrize("name", entries_for("triton"))


def misses(name, device, cases, dtypes, layouts):
    """The cases take the dtypes and the layouts in turn."""
    found = {}
    for case, dtype, layout in zip(cases, cycle(dtypes), cycle(layouts)):
        trial = ENTRIES[name].attempt(Trial(dtype, LAYOUTS[layout], device), case, "triton")
        assert trial.errors
        if trial.misses():
            found[case, dtype, layout] = trial.misses()
    return found


def small_cases(name):
    return ENTRIES[name].cases_for("triton", large=False)


def test_every_function_is_in_the_protocol_and_has_the_references_defaults():
    functions = {name for name, _ in inspect.getmembers(gpu, inspect.isfunction)} - {"refusal"}
    assert functions == {name for name in dir(TritonBackend) if not name.startswith("_")}
    for name in functions:
        assert inspect.signature(getattr(gpu, name)) == inspect.signature(getattr(reference, name))


@every_entry
@pytest.mark.parametrize("quarter", [0, *map(slow, (1, 2, 3))])
def test_float32(name, quarter, device):
    assert not misses(name, device, small_cases(name)[quarter::4], [torch.float32], LAYOUTS)


@every_entry
def test_a_sample_in_16_bits_with_another_default_device(name, device):
    """A tensor that is made without a device lands on "meta", and so raises."""
    with torch.device("meta"):
        assert not misses(name, device, small_cases(name)[2::8], DTYPES[1:], ["contiguous"])


@pytest.mark.slow
@every_entry
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_16_bits(name, dtype, device):
    assert not misses(name, device, small_cases(name), [dtype], list(LAYOUTS)[::-1])


@pytest.mark.slow
@every_entry
def test_large_cases(name, device):
    cases = [case for case in ENTRIES[name].cases_for("triton") if isinstance(case, Large)]
    if device == "cpu":  # a GRU's later cases are there to fill a GPU, and would take many minutes
        cases = cases[:5]
    assert not misses(name, device, cases, DTYPES, ["contiguous"])
