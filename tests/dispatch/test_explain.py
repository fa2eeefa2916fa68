"""`explain()` answers why a model is not faster."""

import os
import re
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opforge

R = torch.randn


def explained(run, **options):
    with opforge.accelerate(), opforge.explain(**options) as calls:
        run()
    return calls


def test_it_says_when_accelerate_is_off_and_when_nothing_was_covered():
    with opforge.explain() as calls:
        R(300, 300).softmax(1)
    assert "accelerate() is off" in str(calls) and "Nothing ran" in str(calls)
    uncovered = str(explained(R(300, 300).cos))
    assert "is off" not in uncovered and "Nothing ran" in uncovered
    with opforge.explain() as calls, opforge.accelerate():
        R(300, 300).softmax(1)
    assert len(str(calls).splitlines()) == 3 and str(calls).endswith("Profile: AMD with AVX2")


def test_it_says_why_a_frozen_layer_ran_on_pytorch():
    model, x = opforge.freeze(nn.Linear(1024, 1024)), R(64, 1024)
    with opforge.explain() as calls:
        model(x)
    assert "frozen linear layer ran on PyTorch: it needs gradients" in str(calls)
    with opforge.explain() as calls, torch.no_grad():
        model(x)
    assert "frozen" not in str(calls) and calls == [("npu_linear", "cpu", "supported")]


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.scaled_dot_product_attention(*R(3, 1, 1, 2, 8)),
        lambda: F.scaled_dot_product_attention(*R(3, 1, 1, 2, 8), dropout_p=0.1),
        lambda: F.scaled_dot_product_attention(*R(3, 1, 4, 400, 8)),
        lambda: F.cross_entropy(R(2, 5), torch.tensor([1, 2])),
        lambda: F.dropout(R(5)),
        lambda: F.dropout(R(500, 500)),
        lambda: F.linear(R(600, 600).double(), R(600, 600).double()),
        lambda: nn.GRU(4, 4).double()(R(5, 1, 4).double()),
    ],
)
def test_one_call_is_one_record(call):
    assert len(explained(call)) == 1


def test_timing_shows_what_we_cover_and_what_we_do_not():
    model = nn.Sequential(nn.GroupNorm(4, 32), nn.GELU(), nn.Flatten(), nn.LogSoftmax(1))

    def run():
        model(R(4, 32, 60, 60)).sum().backward()
        time.sleep(0.01)

    plain, timed = explained(run), explained(run, timed=True)
    assert timed[: len(plain)] == plain
    assert {"group_norm", "native_group_norm_backward"} <= {call.op for call in timed[len(plain) :]}
    text = str(timed)
    assert re.search(r"^group_norm +torch +1 +\d+\.\d\d +\d+% +not covered$", text, re.MULTILINE)
    assert re.search(r"^gelu +cpu +1 +\d+\.\d\d +\d+% +supported$", text, re.MULTILINE)
    ours, outside = map(int, re.search(r"(\d+)% ran on opforge.* (\d+)% was spent", text).groups())
    shares = [
        (row.split()[1], int(re.search(r"(\d+)%", row)[1])) for row in text.splitlines()[1:-2]
    ]
    assert abs(ours - sum(share for backend, share in shares if backend == "cpu")) <= len(shares)
    assert abs(outside + sum(share for _, share in shares) - 100) <= len(shares)


def reasons(calls):
    return {call.op: call.reason for call in calls}


def test_a_frozen_model_is_told_what_accelerate_would_add():
    model = opforge.freeze(nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.Softplus()))
    x = R(64, 1024)
    with torch.no_grad(), opforge.explain() as plain, opforge.explain(timed=True) as timed:
        F.dropout(model(x).t(), training=False)
    assert "accelerate()" not in str(plain)
    expected = {
        "npu_linear": "supported",
        "layer_norm": "covered by accelerate()",
        "softplus": "not covered",
        "t": "no arithmetic",
        "dropout": "no arithmetic",
    }
    assert expected.items() <= reasons(timed).items()
    assert "is off" not in str(timed) and "where that gains." in str(timed)


def test_a_compiled_model_needs_no_advice_but_to_warm_up():
    function = torch.compile(lambda x: x.softmax(1).t(), backend="opforge")
    x = R(8, 8)
    with opforge.explain(timed=True) as first:
        function(x)
    with opforge.explain(timed=True) as second:
        function(x)
    assert "once before timing" in reasons(first)["(compiling)"]
    assert "softmax" not in reasons(first)  # which ran on fake tensors
    assert reasons(second)["_softmax"] == "compiled"
    assert not re.search("accelerate|compiling", str(second))
    uncovered = {call.op for call in second if call.reason == "not covered"}
    assert uncovered <= {"fill_"}  # with which the tests poison new memory


def test_timing_prints_nothing_and_hides_nothing(capfd):
    explained(lambda: os.write(2, b"a warning\n"), timed=True)
    assert capfd.readouterr() == ("", "a warning\n")


def test_timing_refuses_to_share_the_profiler():
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="already running"):
        explained(print, timed=True)
