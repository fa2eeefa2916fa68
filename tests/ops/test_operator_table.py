"""The table in docs/operators.md says what each operator does when it is tried."""

import re

import pytest
import torch
from helpers import DTYPES, ROOT
from samples import VALID, filled
from torch.utils._pytree import tree_leaves

import opforge
from opforge import ops

WORDS = {"cpu": "kernel", "triton": "Triton", "reference": "reference"}
# The Triton back end's products are cuBLAS's. `test_fusion_attention.py` tries the other path.
SYNONYMS = {"cuBLAS": "Triton", "PyTorch or reference": "reference"}


def table():
    page = (ROOT / "docs/operators.md").read_text()
    section = page.partition("## All operators")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", section, re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in rows}


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def arguments_for(op, dtype):
    arguments = filled(op, dtype)
    arguments.pop("out", None)
    return arguments | ({"input_dtype": dtype} if "input_dtype" in arguments else {})


def runner(call):
    with opforge.explain() as calls:
        call()
    return " and ".join(sorted({WORDS[each.backend] for each in calls})) or "PyTorch"


def on_cpu(op, dtype):
    return runner(lambda: getattr(ops, op)(**arguments_for(op, dtype)))


def on_cuda(op):
    """Forced without a GPU, the Triton back end says what it lacks."""
    try:
        with opforge.backend("triton"):
            return on_cpu(op, torch.float32)
    except RuntimeError as error:
        assert "cannot run on the triton back end" in str(error)
        return "reference" if "no kernel for this operator" in str(error) else "Triton"


def may_be_wide(op):
    arguments, names = arguments_for(op, torch.bfloat16), []
    floats = [name for name, value in arguments.items() if is_float(value) and name != "seq_mask"]
    for name in floats if len(floats) > 1 else ():
        try:
            getattr(ops, op)(**arguments | {name: arguments[name].float()})
            names.append(f"`{name}`")
        except RuntimeError:
            pass
    return ", ".join(names)


def gradient(op):
    arguments = arguments_for(op, torch.float32)
    leaf = next(filter(is_float, arguments.values())).requires_grad_()
    try:
        results = tree_leaves(getattr(ops, op)(**arguments))
    except RuntimeError as error:
        assert "does not support autograd" in str(error)
        return "none"
    live = [each for each in results if is_float(each) and each.requires_grad]
    return runner(lambda: torch.autograd.grad(live[0].sum(), leaf)) if live else "none"


def observed(op):
    return [on_cpu(op, torch.float32), on_cuda(op), may_be_wide(op), gradient(op)]


def test_every_operator_has_a_row():
    assert set(table()) == set(ops.__all__)


@pytest.mark.parametrize("op", VALID)
def test_the_row_is_true(op):
    assert [SYNONYMS.get(cell, cell) for cell in table()[op]] == observed(op)


@pytest.mark.parametrize("op", VALID)
def test_three_dtypes_run_alike_and_float64_on_the_reference(op):
    usual = table()[op][0]
    assert {on_cpu(op, dtype) for dtype in DTYPES} == {usual}
    has_formula = usual == "kernel" and op != "_npu_dropout_gen_mask"
    assert on_cpu(op, torch.float64) == ("reference" if has_formula else usual)
