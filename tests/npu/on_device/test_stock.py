"""PyTorch's operators that the device adds to the CPU's, those it lacks, and the optimizers."""

import copy
import re
from fnmatch import fnmatch

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from calling import R, on_npu
from helpers import ROOT, assert_close
from torch import nn

from opforge.npu.bindings import _internals
from opforge.npu.catalog.declaring import catalog
from opforge.npu.kernels._fallback import is_lacking


def test_the_page_of_operators_is_the_catalog():
    rows = re.findall(r"^\| `.*", (ROOT / "docs/npu-operators.md").read_text(), re.MULTILINE)
    expected = [formula.row() for formula in catalog()]
    assert rows == expected, "\n".join(expected)


def test_the_docs_name_every_operator_that_the_device_lacks():
    section = (
        (ROOT / "docs/npu.md").read_text().partition("## What it lacks")[2].partition("\n## ")[0]
    )
    patterns = re.findall(r"`([\w*]+)`", "".join(re.findall(r"^\|.*", section, re.MULTILINE)))
    names = _internals.operator_names("aten")
    lacking = {name[6:].partition(".")[0] for name in names if is_lacking(name)}
    assert not sorted(name for name in lacking if not any(fnmatch(name, each) for each in patterns))
    if torch.__version__.startswith("2.13."):  # operators come and go
        assert not [each for each in patterns if not any(fnmatch(name, each) for name in lacking)]
    with pytest.raises(
        NotImplementedError, match="npu device does not provide aten::cudnn_grid_sampler"
    ):
        torch.ops.aten.cudnn_grid_sampler(*on_npu([R(1, 1, 2, 2), R(1, 2, 2, 2)]))


def test_dtypes_that_the_cpu_lacks():
    for dtype in torch.int32, torch.int64:
        counts = torch.histc(torch.tensor([0, 3, 3, 1, 9], dtype=dtype).npu(), 4, 0, 3)
        assert counts.dtype is dtype and counts.tolist() == [1, 1, 0, 2]
    assert torch.zeros(3).npu().put_(
        torch.tensor([2]).int().npu(), torch.ones(1).npu()
    ).tolist() == [0, 0, 1]
    for function, *shapes in (
        (torch.cdist, (3, 4), (5, 4)),
        (torch.cdist, (30, 4), (40, 4)),
        (lambda *args: F.grid_sample(*args, align_corners=True), (1, 2, 4, 4), (1, 3, 3, 2)),
    ):
        halves = [(R(each) + 20 * (len(each) == 2)).half() for each in shapes]  # far, to cancel
        found = []
        for move in torch.Tensor.npu, torch.Tensor.double:
            result = function(*(leaves := [move(each).requires_grad_() for each in halves]))
            found.append([result, *torch.autograd.grad(result.sum(), leaves)])
        assert found[0][0].dtype is torch.float16
        assert_close(*found)


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_products_with_a_float32_result(name):
    args = [R(2, 9, 9)[0 if name[0] != "b" else ...].bfloat16() for _ in range(2 + ("add" in name))]
    options = {"beta": 2, "alpha": 3} if "add" in name else {}
    found = getattr(torch, name)(*on_npu(args), out_dtype=torch.float32, **options)
    assert found.dtype is torch.float32
    assert_close(found, getattr(torch, name)(*(each.double() for each in args), **options))


def test_dropout_in_place_draws_the_same_mask():
    results = []
    for inplace in False, True:
        torch.manual_seed(3)
        x = torch.ones(99).npu().requires_grad_()
        results.append(
            [y := F.dropout(x * 1, 0.5, inplace=inplace), *torch.autograd.grad(y.sum(), x)]
        )
    assert all(map(torch.equal, *results)) and results[0][0].unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("Adam", {"amsgrad": True, "weight_decay": 0.1}), ("SGD", {"momentum": 0.9})],
)
def test_fused_optimizers(name, options):
    stock, x = nn.Linear(3, 2), R(4, 3)
    ours, kind = copy.deepcopy(stock).npu(), getattr(torch_npu.optim, f"NpuFused{name}")
    theirs, fused = (
        getattr(torch.optim, name)(stock.parameters(), 0.1, **options),
        kind(ours.parameters(), 0.1, **options),
    )
    for _ in range(3):
        for model, optimizer in (stock, theirs), (ours, fused):
            optimizer.zero_grad()
            model(x.to(model.weight.device)).square().sum().backward()
        assert_close(
            fused.clip_grad_norm_fused_(0.5), nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
        )
        theirs.step(), fused.step()
        fused.load_state_dict(fused.state_dict())
    assert_close([*ours.parameters()], [*stock.parameters()])
    assert name == "SGD" or repr(fused.state[ours.weight]["step"]) == "3"
    with pytest.raises(ValueError, match="set_to_none"):
        fused.zero_grad(set_to_none=True)


def test_small_names():
    npu = torch.npu
    assert (npu.ipc_collect(), npu.is_current_stream_capturing(), npu.utilization()) == (
        None,
        False,
        0,
    )
    npu.mstx.mark("here"), npu.mstx.range_end(number := npu.mstx.range_start("from here"))
    assert type(number) is int and npu.mstx.mstx_range("around")(abs)(-1) == 1
    with npu.amp.autocast(enabled=False):
        npu.set_autocast_enabled(True), npu.set_autocast_dtype(torch.bfloat16)
        assert (
            npu.is_autocast_enabled()
            and (R(2, 2).npu() @ R(2, 2).npu()).dtype is npu.get_autocast_dtype() is torch.bfloat16
        )
    assert not npu.is_autocast_enabled()
