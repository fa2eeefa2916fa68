"""Every operator, back end, dtype and layout against float64."""

import copy
import dataclasses
import zlib
from functools import partial
from pathlib import Path

import machines
import pytest
import torch
from helpers import DTYPES, assert_close, guarded, ran, run_python, slow
from torch import Tensor
from torch.utils._pytree import tree_map_only

import opforge
from opforge import jit
from opforge.backends import cpu
from opforge.backends.cpu import copies, tuning
from opforge.backends.cpu.rnn.forward import rnn_forward_kernel
from opforge.dispatch import planning
from opforge.runtime import memory, recording
from opforge.testing.entries import ENTRIES, STOCK_ENTRIES
from opforge.testing.trials import LAYOUTS, Trial

every_entry = pytest.mark.parametrize("name", ENTRIES)


@pytest.fixture(params=["some", slow("all")])
def cases(request):
    """Every third case, from a start that differs between tests, or else all of them."""
    if request.param == "all":
        return list
    seed = zlib.crc32(request.node.name.encode())
    return lambda every: every[seed % min(3, len(every)) :: 3]


def misses(name, backend="cpu", dtype=torch.float32, layout=torch.clone, cases=list):
    entry = ENTRIES[name]
    trials = {
        case: entry.attempt(Trial(dtype, layout), case, backend) for case in cases(entry.cases)
    }
    assert all(trial.errors for trial in trials.values())
    return {case: trial.misses() for case, trial in trials.items() if trial.misses()}


def test_every_public_operator_has_an_entry():
    assert set(opforge.ops.__all__) <= {op for each in ENTRIES.values() for op in each.operators}


@every_entry
@pytest.mark.parametrize("dtype", [slow(torch.float32), *DTYPES[1:]], ids=str)
def test_dtypes(name, dtype):
    """`test_check_launches_every_kernel` runs the same cases in float32."""
    assert not misses(name, dtype=dtype)


@every_entry
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_the_reference(name, dtype, cases):
    assert not misses(name, "reference", dtype, cases=cases)


@every_entry
@pytest.mark.parametrize(
    ("backend", "dtype", "layout"),
    [
        pytest.param(backend, dtype, layout, marks=() if layout in usual else pytest.mark.slow)
        for backend, dtype, usual in (
            ("cpu", torch.float32, LAYOUTS),
            ("cpu", torch.float16, ["transposed"]),
            ("reference", torch.float32, ["stepped"]),
        )
        for layout in list(LAYOUTS)[1:]
    ],
    ids=str,
)
def test_layouts(name, backend, dtype, layout, cases):
    assert not misses(name, backend, dtype, LAYOUTS[layout], cases)


@every_entry
def test_one_thread(name, cases):
    torch.set_num_threads(1)
    assert not misses(name, cases=cases)


@every_entry
def test_five_threads(name):
    torch.set_num_threads(5)
    assert not misses(name)


@every_entry
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_default_routing_and_repeated_calls(name, layout, cases):
    entry = ENTRIES[name]
    for case in cases(entry.cases_for("cpu", large=False)):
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
    is_stocks = name == "embedding" and dtype is not torch.float32
    assert ran(large.calls) >= set(entry.operators) or is_stocks
    if not name.startswith(("gru", "lstm", "gelu", "rms_norm")):  # which gain at the least sizes
        assert not ran(small.calls)


@pytest.mark.parametrize("name", ["linear", "layer_norm", "gelu", "gru", "lstm", "gru_cell"])
def test_the_suite_catches_a_fault_in_a_repeated_call(name, monkeypatch):
    entry_for = planning._entry_for

    def spoiling(*key):
        """Makes a plan that is found again negate its results."""
        match found := entry_for(*key):
            case [planning.Ready(op, run)] if run.plan.launches:
                return [
                    planning.Ready(op, lambda given: tree_map_only(Tensor, torch.neg, run(given)))
                ]
        return found

    spoiling.cache_clear = entry_for.cache_clear
    entry = STOCK_ENTRIES[name]
    monkeypatch.setattr(planning, "_entry_for", spoiling)
    assert entry.attempt(Trial(torch.float32), entry.cases[-1], "auto").misses()


def test_check_launches_every_kernel():
    """In a new process, since cached plans hold their launches."""
    assert "Every kernel passed" in run_python(Path(__file__).with_name("watch_check.py"))


def other_targets(slow_names=()):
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
                tuning=target.tuning,
            )
            yield pytest.param(shaped, id=f"{name}-shaped")
        elif host[name] is not jit.target():
            yield pytest.param(host[name], id=name, marks=[pytest.mark.slow] * (name in slow_names))


@every_entry
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize(
    "target", list(other_targets(slow_names=["generic"]))
)  # it has NEON's width
def test_targets(name, target, dtype, cases):
    with jit.use_target(target):
        assert not misses(name, dtype=dtype, cases=cases)


@pytest.mark.parametrize("name", ["npu_linear", "softmax", "layer_norm"])
@pytest.mark.parametrize("target", list(other_targets()))
def test_float16_on_other_targets(name, target):
    """Each converts it in its own way."""
    with jit.use_target(target):
        assert not misses(name, dtype=torch.float16)


STREAMED = {
    "softmax": lambda shape: (shape, 1),
    "log_softmax": lambda shape: (shape, 1),
    "add_softmax_dropout": lambda shape: (shape, shape[1:], 1, 0.3),
    "layer_norm": lambda shape: (shape, 1, "wb"),
    "npu_add_layer_norm": lambda shape: (shape, 1),
}


@pytest.mark.parametrize("name", STREAMED)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_results_that_bypass_the_caches(name, dtype, monkeypatch):
    """Rows begin at every alignment, and each result ends at an unreadable page."""
    asked = []
    monkeypatch.setattr(tuning, "streams", lambda size: asked.append(size) or True)
    monkeypatch.setattr(memory, "empty", lambda *layout: guarded(*layout).fill_(99))
    shapes = (33, 257), (5, 320), (3, 1001), (4, 40)
    assert not misses(name, dtype=dtype, cases=lambda _: map(STREAMED[name], shapes)) and asked


@pytest.mark.parametrize("layout", ["padded", "transposed", "guarded"])
def test_bfloat16_products_on_their_own_micro_kernel(layout, monkeypatch):
    monkeypatch.setattr(memory, "workspace", lambda size: guarded([size], torch.float32))
    arrange = LAYOUTS.get(layout) or (lambda x: guarded(x.shape, x.dtype).copy_(x))
    with machines.forcing(bf16=True):
        assert not misses("npu_linear", dtype=torch.bfloat16, layout=arrange)


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_bfloat16_recurrent_layers_on_their_own_micro_kernel(name, monkeypatch):
    """Without the instruction, the dot product is two multiply-adds on the same layout."""
    monkeypatch.setattr(memory, "empty", guarded)
    monkeypatch.setattr(memory, "workspace", lambda size: guarded([size], torch.float32))
    with machines.forcing(bf16=True):
        assert not misses(
            name, dtype=torch.bfloat16, layout=lambda x: guarded(x.shape, x.dtype).copy_(x)
        )
    variants = [dict(constants) for _, constants in rnn_forward_kernel.specialisations]
    assert any((own["micro_kernel"].kind, own["cell"].name) == ("bf16", name) for own in variants)


def test_a_frozen_bfloat16_gru_on_its_own_micro_kernel(monkeypatch):
    monkeypatch.setattr(memory, "workspace", lambda size: guarded([size], torch.float32))
    model = torch.nn.GRU(6, 10, 2, bidirectional=True).bfloat16()
    x = torch.randn(5, 7, 6).bfloat16()
    expected = copy.deepcopy(model).double()(x.double())
    with machines.forcing(bf16=True), torch.no_grad(), opforge.backend("cpu"):
        assert_close(opforge.freeze(model)(x), expected)


@every_entry
@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_guard_pages(name, dtype, at_end, cases, monkeypatch):
    """Overruns are the usual fault, so those of float32 are sought in every case."""
    cases = list if at_end and dtype is torch.float32 else cases
    monkeypatch.setattr(memory, "empty", partial(guarded, at_end=at_end))
    monkeypatch.setattr(
        memory, "workspace", lambda size: guarded([size], torch.float32, at_end=at_end)
    )
    assert not misses(
        name, "cpu", dtype, lambda x: guarded(x.shape, x.dtype, at_end=at_end).copy_(x), cases
    )


def swap_gates(forward):
    def faulty(layer, *others):
        first, second, *rest = layer.params[1].chunk(layer.cell.gates)
        swapped = recording.empty(layer.params[1].shape, first.dtype)
        for place, block in zip(
            swapped.chunk(layer.cell.gates), [second, first, *rest], strict=True
        ):
            copies.copy_into(place, block)
        params = [layer.params[0], swapped, *layer.params[2:]]
        return forward(layer._replace(params=params), *others)

    return faulty


def drop_tail(forward):
    return lambda x, weight, bias: forward(x[..., :-1], weight[:, :-1], bias)


def zero_gradient(backward):
    def faulty(*args):
        grad_scores, grad_bias = backward(*args)
        return copies.fill(grad_scores), grad_bias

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
