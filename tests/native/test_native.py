"""Repeated calls that the dispatcher serves without entering Python."""

import os
import sys
import threading
import time
import weakref
from contextlib import contextmanager
from functools import partial

import machines
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran, run_python
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opforge
from opforge import native
from opforge.aten import _switch
from opforge.dispatch import planning, routing
from opforge.native import publishing
from opforge.runtime import machine, recording
from opforge.testing.entries import ENTRIES, STOCK_ENTRIES
from opforge.testing.trials import LAYOUTS, Trial

pytestmark = pytest.mark.skipif(not native.IS_SUPPORTED, reason="only Python kernels here")
R = torch.randn


@pytest.fixture(autouse=True)
def _accelerated(monkeypatch):
    for journal in _switch._journals.values():  # or an earlier test's forced draws would count
        monkeypatch.setattr(journal, "took_small", False)
    native.load()
    assert native.server
    opforge.accelerate()


@contextmanager
def entered():
    """Yields the names of our functions that run meanwhile."""
    names, folder = [], os.path.dirname(opforge.__file__)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def enters_python(call):
    with entered() as names:
        call()
    return bool(names)


def recurrent(kind, *leading):
    module = kind(24, 20, *[2] * (len(leading) - 1)).requires_grad_(False)
    return lambda x: module.to(x.dtype)(x), (*leading, 24)


def add_rms_norm(x):
    if x.dtype is torch.float64:
        return x + x, (x + x) * ((x + x).square().mean(-1, keepdim=True) + 1e-6).rsqrt() * x[0]
    y, _, summed = torch.ops.opforge.npu_add_rms_norm(x, x, x[0])
    return summed, y


CALLS = {
    "linear": (lambda x: F.linear(x, x, x[0]), (120, 120)),
    "bmm": (lambda x: x @ x.mT, (5, 120, 110)),
    "softmax": (lambda x: x.softmax(1), (70, 300)),
    "gelu": (partial(F.gelu, approximate="tanh"), (70, 300)),
    "layer_norm": (lambda x: F.layer_norm(x, (300,), x[0]), (200, 300)),
    "rms_norm": (lambda x: F.rms_norm(x, (300,), x[0], 1e-3), (70, 300)),
    "absent results": (
        lambda x: torch.ops.aten.native_layer_norm_backward(
            x, x, [300], x[:, :1], x[:, 1:2], x[0], x[1], [False, False, True]
        ),
        (200, 300),
    ),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (2, 4, 100, 32)),
    "GRU": recurrent(nn.GRU, 3, 2),
    "LSTM": recurrent(nn.LSTM, 3, 2),
    "GRUCell": recurrent(nn.GRUCell, 2),
    "LSTMCell": recurrent(nn.LSTMCell, 2),
    "our own": (add_rms_norm, (5, 40)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_runs_our_plan_on_its_own_tensors(name, mode):
    call, shape = CALLS[name]
    x, other = R(shape), R(shape)
    exact = call(other.double())
    with mode():
        call(x)
        with entered() as names:
            found = call(other)
        with opforge.explain() as calls:
            in_python = call(other)
    assert not names and ran(calls)
    assert_close(found, exact)
    torch.testing.assert_close(found, in_python, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("name", [*ENTRIES, *(f"stock {name}" for name in STOCK_ENTRIES)])
def test_the_contract_holds_with_nothing_watching(name, layout):
    entry = ENTRIES.get(name) or STOCK_ENTRIES[name.removeprefix("stock ")]
    trial = Trial(torch.float32, LAYOUTS[layout])
    for case in entry.cases_for("cpu", large=False)[:4] * 2:
        entry.run(trial, *case)
    assert trial.errors and not trial.misses()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_call_that_we_decline_is_stocks_with_no_python(mode):
    x, wide = R(2, 3), R(300, 300).double()
    calls = lambda: (x.softmax(0), F.dropout(x, 0.5), wide @ wide, F.gelu(wide))  # noqa: E731
    with mode():
        calls()
        torch.manual_seed(1)
        with entered() as names:
            found = calls()
        opforge.restore()
        torch.manual_seed(1)
        assert not names and all(map(torch.equal, found, calls()))


def test_stocks_errors_pass_through():
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.mm(R(2, 3), R(2, 3))


def test_everything_that_a_plan_depends_on_is_in_the_key():
    x = R(128, 128)
    calls = [
        *(
            partial(torch.softmax, each, 1)
            for each in (x, x.T, x.half(), x[:, :99], x[:99], x[None])
        ),
        partial(torch.softmax, x, 0),
        *(partial(F.gelu, x, approximate=each) for each in ("none", "tanh")),
        *(partial(F.layer_norm, x, [128], *each) for each in ((x[0], None), (None, x[0]))),
        partial(F.layer_norm, x, [128], x[0], None, 0.5),
        partial(F.layer_norm, x, [128, 128]),
        *(partial(torch.addmm, x[0], x, x, alpha=each) for each in (1, 2, 1.5)),
        partial(torch.softmax, x._neg_view(), 1),
    ]
    found = [[call() for call in calls] for _ in range(2)][1]
    opforge.restore()
    assert_close(found, [call() for call in calls])


@contextmanager
def threads(count):
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(2)


@contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    yield
    torch.set_float32_matmul_precision("highest")


CHANGES = {
    "explain": opforge.explain,
    "backend": partial(opforge.backend, "reference"),
    "machine": partial(machine.use, machines.APPLE_M2),
    "threads": partial(threads, 1),
    "precision": partial(precision, "medium"),
    "oneDNN": partial(torch.backends.mkldnn.flags, enabled=False, allow_tf32=None),
    "autocast": partial(torch.autocast, "cpu"),
    "dispatch mode": partial(FlopCounterMode, display=False),
    "profiler": torch.profiler.profile,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_state_goes_to_python(change):
    call = partial(nn.GRUCell(8, 8).requires_grad_(False), R(1, 8))
    assert enters_python(call) and not enters_python(call)
    with CHANGES[change]():
        assert enters_python(call)


def test_gradients_and_tangents_are_never_lost():
    cell, x = nn.GRUCell(8, 8).requires_grad_(False), R(1, 8)
    cell(x), cell(x)
    assert cell(x.clone().requires_grad_()).grad_fn
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(cell(forward_ad.make_dual(x, x))).tangent is not None


def test_freed_storage_is_never_read():
    x = R(200, 200)
    x.softmax(1), x.softmax(1)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        x.softmax(1)


def test_a_subclass_decides_nothing_for_plain_tensors():
    class Mine(torch.Tensor):
        pass

    x = R(200, 200)
    x.as_subclass(Mine).softmax(1)
    assert enters_python(partial(x.softmax, 1))


def test_arguments_and_results_are_released():
    cell = nn.LSTMCell(8, 8).requires_grad_(False)
    for _ in range(3):
        tensors = [R(1, 8) for _ in range(3)]
        tensors += cell(tensors[0], tensors[1:])
        assert [each._use_count() for each in tensors] == [1] * 5
    references = list(map(weakref.ref, tensors))
    del tensors
    assert not any(each() for each in references)


def test_restore_gives_stock_even_where_our_kernels_stay_registered():
    x, done = R(200, 200), threading.Event()
    ours = [F.gelu(x) for _ in range(2)][1]
    (other := threading.Thread(target=done.wait)).start()
    opforge.restore()
    found = [F.gelu(x) for _ in range(2)]
    done.set()
    other.join()
    opforge.restore()
    assert all(torch.equal(each, F.gelu(x)) for each in found) and not torch.equal(ours, found[0])


def test_a_later_registration_wins_and_can_be_undone():
    x = R(200, 200)
    x.tanh(), x.tanh()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh", torch.zeros_like, "CPU")
        assert not x.tanh().any()
    assert_close(x.tanh(), x.double().tanh())
    assert not enters_python(x.tanh)


def test_a_small_draw_that_was_forced_is_recomputed_alike():
    x = torch.ones(50, requires_grad=True)
    for _ in range(2):
        F.dropout(x, 0.5)
    with opforge.backend("cpu"):
        y = checkpoint(F.dropout, x, 0.5, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach())


def test_a_full_table_evicts_its_least_recently_used_call(monkeypatch):
    monkeypatch.setattr(publishing, "_CAPACITY", 4)
    favourite, *others = (partial(torch.softmax, R(200 + rows, 200), 1) for rows in range(9))
    favourite()
    for call in others:
        call()
        assert not enters_python(favourite)
    assert not any(map(enters_python, others[-3:]))
    assert enters_python(others[-4])


def test_a_full_guarded_cache_evicts_its_least_recently_used_plan():
    planned = []
    copy = planning.Planned("copy", lambda cpu, x: planned.append(len(x)) or cpu.zeros_like(x))
    for size in 1, 2:
        copy(R(size))
    for filler in range(planning._CAPACITY - 2):
        planning._entry_for(filler)
    for size in 1, 3, 1, 2:
        copy(R(size))
    assert planned == [1, 2, 3, 2]


def test_many_threads_while_the_table_overflows(monkeypatch):
    monkeypatch.setattr(publishing, "_CAPACITY", 4)
    wrong = []

    def work(seed):
        for step in range(150):
            x = R(100 + (seed + step) % 9, 230)
            if not torch.allclose(x @ x.T, (x.double() @ x.double().T).float(), atol=1e-3):
                wrong.append(step)

    workers = [threading.Thread(target=work, args=[seed]) for seed in range(20)]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers):
        planning.forget()
        time.sleep(0.01)
    native.clear()
    assert not wrong and not native.server._retired


def test_a_probe_that_fails_leaves_the_python_kernels():
    code = """
        import torch, opforge
        from opforge import native
        from opforge.native import abi
        abi.SYMBOLS["tangent"] = "no_such_symbol"
        x = torch.randn(200, 200)
        expected = x.softmax(1)
        with opforge.accelerate():
            assert all(torch.allclose(x.softmax(1), expected) for _ in range(100))
        assert native.server is None and not native._calls_left
    """
    assert not run_python(code=code)


def test_the_scratch_of_many_threads_keeps_a_layer_native_until_the_cache_is_emptied():
    torch.set_num_threads(64)
    x, weight = R(64, 4096), R(4096, 1024)
    assert recording.record(routing.cpu().matmul, x, weight, None).scratch_bytes > 4 << 20
    multiply = partial(torch.mm, x, weight)
    multiply()
    assert not enters_python(multiply)
    assert_close(multiply(), x.double() @ weight.double())
    opforge.empty_cache()
    assert not native.server.table.scratch
