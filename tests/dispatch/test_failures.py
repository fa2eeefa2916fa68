"""When a kernel or a private name of torch's fails us, there is one warning and PyTorch runs."""

import dataclasses
import itertools
import os
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran, run_python, search_path
from torch import nn
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import functional, jit, ops
from opforge.aten import _journal, _kernels, _switch
from opforge.dispatch import planning, routing
from opforge.runtime import internals
from opforge.runtime.errors import KernelError


def forget_history():
    _switch.switch(False, others_are_idle=True)
    for name, journal in _switch._journals.items():
        _switch._journals[name] = _journal.Journal(journal._take_over)
    routing.failure = None


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    forget_history()
    yield
    forget_history()


@contextmanager
def failing(spared=0):
    """All kernels but the first few that are asked for cannot be built. Yields those refused."""
    built, refused, link = set(), [], jit.kernel._link

    def link_or_fail(kernel, *variant):
        if (kernel, variant) not in built and len(built) >= spared:
            refused.append(kernel)
            raise KernelError("no executable memory")
        built.add((kernel, variant))
        return link(kernel, *variant)

    planning.forget()
    # For an equal target, every kernel is asked for again but none has to be compiled.
    with pytest.MonkeyPatch.context() as patch, jit.use_target(dataclasses.replace(jit.target())):
        patch.setattr(jit.kernel, "_link", link_or_fail)
        yield refused


@contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if "opforge" in str(each.message)]


class Model(nn.Module):
    """Each part is large enough to be taken over."""

    def __init__(self, parts=nn, p=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.gru, self.lstm = parts.GRU(64, 64, 2, dropout=p), nn.LSTM(64, 64)
        self.cell, self.linear = parts.GRUCell(64, 64), parts.Linear(64, 128)
        self.norm, self.rms, self.p = parts.LayerNorm(64), nn.RMSNorm(64), p

    def forward(self, x):
        x = x + self.lstm(self.gru(x)[0])[0] + self.cell(x[0])
        x = x + F.dropout(self.rms(F.gelu(self.norm(x))), self.p)
        bias = self.linear.bias * torch.ones(128, 1)
        x = x + F.scaled_dot_product_attention(*[x[None, :4]] * 3, bias, self.p).mean(1)
        return F.cross_entropy(self.linear(x).flatten(0, 1), torch.arange(4096) % 128)


def batch():
    return torch.randn(32, 128, 64, generator=torch.Generator().manual_seed(1))


def train(model, wrap=lambda model, x: model(x)):
    x = batch().requires_grad_()
    torch.manual_seed(2)
    loss = wrap(model, x)
    return loss, torch.autograd.grad(loss, [x, *model.parameters()]), x, torch.rand(8)


def infer(model):
    with torch.inference_mode():
        return [model(batch()) for _ in range(2)]


def in_two_checkpoints(model, x):
    """The first is recomputed after the second's backward pass has failed."""
    return sum(checkpoint(model, x, use_reentrant=False) for _ in range(2)) / 2


WAYS = {
    "accelerate": (opforge.accelerate, Model),
    "modules": (nullcontext, partial(Model, opforge.nn)),
    "frozen": (nullcontext, lambda: opforge.freeze(Model())),
}
USES = {"train": train, "infer": infer, "checkpoint": partial(train, wrap=in_two_checkpoints)}


@cache
def exact(use):
    return USES[use](Model())


def assert_survives(way, use, spared, backend="auto"):
    """Returns whether any kernel was left to fail."""
    expected, (context, build) = exact(use), WAYS[way]
    forget_history()
    with failing(spared) as refused, our_warnings() as messages, context():
        found = opforge.backend(backend)(USES[use])(build())
    assert_close(found, expected)
    assert len(messages) == bool(refused)
    assert all("no executable memory" in message for message in messages)
    return bool(refused)


# With a forced back end, only stock calls are promised a result.
CASES = [(way, use, "auto") for way in WAYS for use in USES]
CASES += [("accelerate", use, "cpu") for use in USES]
QUICK = [("frozen", "infer", "auto")]


@pytest.mark.parametrize(("way", "use", "backend"), CASES)
def test_when_no_kernel_can_be_built(way, use, backend):
    assert assert_survives(way, use, 0, backend)


@pytest.mark.parametrize(
    ("way", "use", "backend"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES],
)
def test_when_each_kernel_in_turn_is_the_first_to_fail(way, use, backend):
    spared = 1
    while assert_survives(way, use, spared, backend):
        spared += 1
    assert spared > 2 or way != "accelerate"


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "native dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "gru": lambda x: nn.GRU(64, 64, 2, dropout=0.5)(x)[0],
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_that_fails_is_stocks(name):
    def run():
        torch.manual_seed(0)
        return DRAWS[name](batch().requires_grad_()), torch.get_rng_state()

    expected = run()
    with failing(), opforge.accelerate(), pytest.warns(RuntimeWarning, match="PyTorch will run"):
        assert all(map(torch.equal, run(), expected))


FIRST_CALLS = {
    "Linear": lambda parts: parts.Linear(64, 512),
    "LayerNorm": lambda parts: parts.LayerNorm(64),
    "GRU": lambda parts: parts.GRU(64, 64),
    "GRUCell": lambda parts: nn.Sequential(nn.Flatten(0, 1), parts.GRUCell(64, 64)),
}


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FIRST_CALLS)
def test_when_the_back_end_cannot_be_imported(name, way, autocasts, monkeypatch):
    stock, x = FIRST_CALLS[name](nn), batch()[:2]
    ours = FIRST_CALLS[name](opforge.nn if way == "modules" else nn)
    ours.load_state_dict(stock.state_dict())
    monkeypatch.setattr(routing, "cpu", partial(routing._imported, "absent"))
    planning.forget()
    with torch.no_grad(), torch.autocast("cpu", enabled=autocasts):
        expected = stock(x)
        with our_warnings() as messages, WAYS[way][0]():
            found = (opforge.freeze(ours) if way == "frozen" else ours)(x)
    assert_close(found, expected, torch.bfloat16 if autocasts else None)
    assert len(messages) == (routing.failure is not None)
    assert messages or way != "modules"


def test_later_calls_go_straight_to_pytorch():
    with failing() as refused, opforge.accelerate(), pytest.warns(RuntimeWarning):
        batch().softmax(-1)
        with opforge.explain() as calls:
            train(Model(opforge.nn, p=0.1))
    assert len(refused) == 1
    assert {call.backend for call in calls} == {"torch"}


def test_operators_run_on_the_reference():
    x = batch()
    with failing(), opforge.explain() as calls, pytest.warns(RuntimeWarning):
        out = ops._log_softmax_backward_data(x, -x.abs(), 2, x.dtype, out=torch.empty_like(x))
        y = functional.add_softmax_dropout(x)
    wide = x.double()
    assert_close((out, y), (wide - (-wide.abs()).exp() * wide.sum(2, True), wide.softmax(-1)))
    assert len(ran(calls, "reference")) == 2


def gru_operator(x):
    return ops.gru(x, x[:1], list(nn.GRU(64, 64).parameters()), True, 1, 0.0, False, False, False)[
        0
    ]


@pytest.mark.parametrize("operator", [ops.npu_gelu, gru_operator])
def test_a_forced_operator_raises_in_either_pass(operator):
    x = batch().requires_grad_()
    with opforge.backend("cpu"):
        y = operator(x)
        for run in partial(operator, x), y.sum().backward:
            with failing(), pytest.raises(KernelError):
                run()
    assert routing.failure is None


def test_an_override_that_torch_refuses(monkeypatch):
    register, count = _kernels.register, itertools.count()
    monkeypatch.setattr(
        _kernels, "register", lambda *args: register(*args[: 3 + (next(count) < 9)])
    )
    with our_warnings() as messages, opforge.accelerate(), opforge.explain() as calls:
        found = train(Model())
    assert_close(found, exact("train"))
    assert len(messages) == 1 and not ran(calls)


def test_a_name_that_went_missing_after_the_import(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    with our_warnings() as messages, opforge.accelerate(), opforge.explain() as calls:
        batch().softmax(-1)
    assert len(messages) == 1 and "torch._C._storage_Use_Count" in messages[0] and not calls


IN_CHILDREN = """
import operator, os, sys, traceback, warnings
import torch, torch.nn.functional as F

def use_everything():
    warnings.simplefilter("always")
    with warnings.catch_warnings(record=True) as caught:
        import opforge
        assert not caught, caught
        x, stock = torch.randn(4, 512, 64), torch.nn.GRU(64, 64)
        ours = opforge.nn.GRU(64, 64)
        ours.load_state_dict(stock.state_dict())
        expected = [stock(x)[0]] * 3 + [x.softmax(-1)] * 2 + [F.gelu(x), x @ x[0].t()]
        with opforge.accelerate(), opforge.explain() as calls:
            found = [stock(x)[0], ours(x)[0], torch.no_grad()(opforge.freeze(ours))(x)[0]]
            found += [x.softmax(-1), opforge.functional.softmax(x, -1), opforge.ops.npu_gelu(x)]
            found += [opforge.ops.npu_linear(x.requires_grad_(), x[0])]
            sum(each.sum() for each in found).backward()
        assert all(torch.allclose(*pair, atol=1e-3) for pair in zip(found, expected))
        assert not [call for call in calls if call.backend == "cpu"], calls
        try:
            with opforge.backend("cpu"):
                opforge.ops.npu_gelu(x)
        except RuntimeError:
            (message,) = [str(each.message) for each in caught if "opforge" in str(each.message)]
            return message

def remove(name):
    owner, _, last = f"torch.{name}".rpartition(".")
    delattr(eval(owner), last)

torch.set_num_threads(1)
for damage, cause in zip(sys.argv[1::2], sys.argv[2::2]):
    if not os.fork():
        try:
            exec(damage)
            assert cause in use_everything()
            os._exit(0)
        except BaseException:
            print(damage, traceback.format_exc(), flush=True)
            os._exit(1)
    assert os.wait()[1] == 0
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def removals(names):
    return [each for name in names for each in (f"remove({name!r})", f"torch.{name}")]


@needs_fork
def test_a_broken_installation():
    run_python(
        *("os.environ['OPFORGE_ISA'] = 'mmx'", "OPFORGE_ISA=mmx"),
        *("sys.modules['llvmlite'] = None", "llvmlite"),
        *removals(["_C._dynamo.guards._empty_strided_cpu", "_C._dynamo.eval_frame._FrameAction"]),
        *removals(["_C._any_requires_grad", "_C._has_storage", "_C._after_autograd_keyset"]),
        code=IN_CHILDREN,
    )


@needs_fork
@pytest.mark.slow
def test_each_private_name_may_be_missing():
    # Torch's own Python code needs these, or they belong to types that cannot be changed.
    kept = (
        "Tensor.",
        "UntypedStorage.",
        "_FunctionBase",
        "nn.RNNBase",
        "ops.aten",
        "_C.DispatchKey",
    )
    kept += ("_are_functorch", "_is_profiler_enabled", "_current_level")
    names = [name for name in internals._names if not any(each in name for each in kept)]
    run_python(*removals(names), code=IN_CHILDREN, PYTHONPATH=search_path())


def test_a_cache_folder_that_cannot_be_found():
    code = """
        import torch, opforge
        x = torch.randn(512, 512)
        expected = x.softmax(-1), x.tanh()
        with opforge.accelerate(), opforge.explain() as calls:
            torch.testing.assert_close((x.softmax(-1), x.tanh()), expected)
        assert [call.backend for call in calls] == ["cpu"] * 2
    """
    output = run_python(code=code, OPFORGE_CACHE_DIR="~nosuchuser/x", PYTHONWARNINGS="always")
    assert output.count("Warning: ") == 1 and "OPFORGE_CACHE_DIR" in output


@needs_fork
def test_a_fork_during_another_threads_first_call():
    code = """
        import os, signal, sys, threading, time, torch, opforge
        torch.set_num_threads(1)
        x, importing = torch.randn(512, 512), threading.Event()
        expected = x.softmax(-1)

        class Slow:
            def find_spec(self, name, *_):
                if name == "opforge.jit" and not importing.is_set():
                    importing.set()
                    time.sleep(0.3)

        sys.meta_path.insert(0, Slow())
        opforge.accelerate()
        threading.Thread(target=x.softmax, args=[-1]).start()
        assert importing.wait(60)
        if not os.fork():
            signal.alarm(60)
            os._exit(not torch.allclose(x.softmax(-1), expected))
        assert os.wait()[1] == 0
    """
    run_python(code=code)
