"""Every operator, back end, dtype and layout against float64."""

import copy
import ctypes
import dataclasses
import math
import mmap
from pathlib import Path

import pytest
import torch
from helpers import DTYPES, assert_close, ran, run_python

import opforge
from opforge import jit
from opforge.backends import cpu
from opforge.backends.cpu.rnn.forward import rnn_forward_kernel
from opforge.runtime import internals, memory
from opforge.testing.entries import ENTRIES, STOCK_ENTRIES
from opforge.testing.trials import LAYOUTS, Trial

every_entry = pytest.mark.parametrize("name", ENTRIES)


def misses(name, backend="cpu", dtype=torch.float32, layout=torch.clone):
    entry = ENTRIES[name]
    trials = {case: entry.attempt(Trial(dtype, layout), case, backend) for case in entry.cases}
    assert all(trial.errors for trial in trials.values())
    return {case: trial.misses() for case, trial in trials.items() if trial.misses()}


def test_every_public_operator_has_an_entry():
    assert set(opforge.ops.__all__) <= {op for each in ENTRIES.values() for op in each.operators}


@every_entry
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_dtypes(name, backend, dtype):
    assert not misses(name, backend, dtype)


@every_entry
def test_float64_on_the_reference(name):
    assert not misses(name, "reference", torch.float64)


@every_entry
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "contiguous"])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.float16), ("reference", torch.float32)],
    ids=str,
)
def test_layouts(name, backend, dtype, layout):
    assert not misses(name, backend, dtype, LAYOUTS[layout])


@every_entry
@pytest.mark.parametrize("threads", [1, 5])
def test_thread_counts(name, threads):
    torch.set_num_threads(threads)
    assert not misses(name)


@every_entry
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_default_routing_and_repeated_calls(name, layout):
    entry = ENTRIES[name]
    for case in entry.cases_for("cpu", large=False):
        trial = entry.attempt(Trial(torch.float32, LAYOUTS[layout]), case, "auto")
        assert trial.errors and not trial.misses(), case
        assert ran(trial.calls)


@pytest.mark.parametrize("name", STOCK_ENTRIES)
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, "contiguous"), (torch.float32, "padded"), (torch.bfloat16, "contiguous")],
    ids=str,
)
def test_stock_calls_on_either_side_of_the_threshold(name, dtype, layout):
    entry = STOCK_ENTRIES[name]
    small, *_, large = trials = [
        entry.attempt(Trial(dtype, LAYOUTS[layout]), case, "auto") for case in entry.cases
    ]
    assert all(trial.errors and not trial.misses() for trial in trials)
    assert ran(large.calls) >= set(entry.operators)
    if not name.startswith(("gru", "lstm")):  # which gain at any size
        assert not ran(small.calls)


@pytest.mark.parametrize("name", ["linear", "layer_norm", "gelu", "gru", "lstm", "gru_cell"])
def test_the_suite_catches_a_fault_in_a_repeated_call(name, monkeypatch):
    """The likeness test passes only for a repeated call, and this one then spoils the input."""

    def spoiling(tensors):
        is_like = likeness_test(tensors)
        return lambda *others: is_like(*others) and others[0].data.mul_(1.01) is not None

    likeness_test, entry = internals.likeness_test, STOCK_ENTRIES[name]
    monkeypatch.setattr(internals, "likeness_test", spoiling)
    torch.set_num_threads(7)  # part of every cache's key, so that no other test shares these calls
    assert entry.attempt(Trial(torch.float32), entry.cases[-1], "auto").misses()


def test_check_launches_every_kernel():
    """In a new process, since cached plans hold their launches."""
    assert "Every kernel passed" in run_python(Path(__file__).with_name("watch_check.py"))


def other_targets():
    """The host's other instruction sets, and the missing ones' shapes on its own instructions."""
    host = jit.host_targets()
    stand_in = host.get("avx2") or next(iter(host.values()))
    for name, target in jit.TARGETS.items():
        if name not in host:
            shaped = dataclasses.replace(
                stand_in,
                name=name,
                lanes=target.lanes,
                registers=target.registers,
                has_fast_pairs=False,
            )
            yield pytest.param(shaped, id=f"{name}-shaped")
        elif host[name] is not jit.target():
            yield pytest.param(host[name], id=name)


@every_entry
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("target", list(other_targets()))
def test_targets(name, target, dtype):
    with jit.use_target(target):
        assert not misses(name, dtype=dtype)


@pytest.mark.parametrize("layout", ["padded", "transposed", "guarded"])
def test_bfloat16_products_in_pairs(layout, monkeypatch):
    monkeypatch.setattr(memory, "workspace", lambda size: guarded([size], torch.float32, True))
    arrange = LAYOUTS.get(layout) or (lambda x: guarded(x.shape, x.dtype, True).copy_(x))
    with jit.use_target(dataclasses.replace(jit.target(), has_fast_pairs=True)):
        assert not misses("npu_linear", dtype=torch.bfloat16, layout=arrange)


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_bfloat16_recurrent_layers_in_pairs(name, monkeypatch):
    """Without the instruction, `fma_pairs` is two multiply-adds on the same layout."""
    monkeypatch.setattr(memory, "empty", lambda shape, dtype: guarded(shape, dtype, True))
    monkeypatch.setattr(memory, "workspace", lambda size: guarded([size], torch.float32, True))
    with jit.use_target(dataclasses.replace(jit.target(), has_fast_pairs=True)):
        assert not misses(
            name, dtype=torch.bfloat16, layout=lambda x: guarded(x.shape, x.dtype, True).copy_(x)
        )
    variants = [dict(constants) for _, constants in rnn_forward_kernel.specialisations]
    assert any(each["pairs"] and each["cell"].name == name for each in variants)


def test_a_frozen_bfloat16_gru_in_pairs(monkeypatch):
    monkeypatch.setattr(memory, "workspace", lambda size: guarded([size], torch.float32, True))
    model = torch.nn.GRU(6, 10, 2, bidirectional=True).bfloat16()
    x = torch.randn(5, 7, 6).bfloat16()
    expected = copy.deepcopy(model).double()(x.double())
    in_pairs = jit.use_target(dataclasses.replace(jit.target(), has_fast_pairs=True))
    with in_pairs, torch.no_grad(), opforge.backend("cpu"):
        assert_close(opforge.freeze(model)(x), expected)


def guarded(shape, dtype, at_end):
    """A tensor that touches an unreadable page, at its end or at its start."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    page = mmap.PAGESIZE
    inside = -(-size // page) * page
    region = mmap.mmap(-1, inside + 2 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(region))
    for guard in address, address + page + inside:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    start = page + (inside - size if at_end else 0)
    flat = torch.frombuffer(region, dtype=dtype, count=math.prod(shape), offset=start)
    return flat.view(shape).detach()


@every_entry
@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_guard_pages(name, dtype, at_end, monkeypatch):
    monkeypatch.setattr(memory, "empty", lambda shape, dtype: guarded(shape, dtype, at_end))
    monkeypatch.setattr(memory, "workspace", lambda size: guarded([size], torch.float32, at_end))
    assert not misses(
        name, dtype=dtype, layout=lambda x: guarded(x.shape, x.dtype, at_end).copy_(x)
    )


def swap_gates(forward):
    def faulty(layer, *others):
        first, second, *rest = layer.params[1].chunk(layer.cell.gates)
        params = [layer.params[0], torch.cat([second, first, *rest]), *layer.params[2:]]
        return forward(layer._replace(params=params), *others)

    return faulty


def drop_tail(forward):
    return lambda x, weight, bias: forward(x[..., :-1], weight[:, :-1], bias)


def zero_gradient(backward):
    def faulty(*args):
        grad_scores, grad_bias = backward(*args)
        return grad_scores.zero_(), grad_bias

    return faulty


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "function", "fault"),
    [
        ("gru", "rnn_forward", swap_gates),
        ("lstm", "rnn_forward", swap_gates),
        ("npu_linear", "linear_forward", drop_tail),
        ("npu_dropout_with_add_softmax", "add_softmax_dropout_backward", zero_gradient),
    ],
)
def test_the_suite_catches_a_fault(name, function, fault, dtype, monkeypatch):
    monkeypatch.setattr(cpu, function, fault(getattr(cpu, function)))
    entry = ENTRIES[name]
    assert entry.attempt(Trial(dtype), entry.cases[0], "cpu").misses()
