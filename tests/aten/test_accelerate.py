"""Unmodified PyTorch code under `accelerate()`."""

import copy
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_close, ran, torchscript
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opforge
from opforge.dispatch import costs


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gru = nn.GRU(64, 64, batch_first=True)
        self.norm, self.drop, self.linear = nn.LayerNorm(64), nn.Dropout(dropout), nn.Linear(64, 70)

    def forward(self, x):
        x = self.norm(self.gru(x)[0])
        x = self.drop((x @ x.mT / 8).softmax(-1)) @ x
        return self.linear(x)


def step(model, x, call=None):
    logits = (call or model)(x).flatten(0, 1)
    loss = F.cross_entropy(logits, torch.arange(len(logits)) % 70)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.fixture
def x():
    return torch.randn(16, 72, 64)


def test_stock_layers_reach_the_kernels_both_ways():
    with opforge.accelerate(), opforge.explain() as calls:
        step(Model(0.1), torch.randn(16, 512, 64))
    assert ran(calls) == {
        *("gru", "gru_backward", "addmm", "mm", "bmm"),
        *("native_layer_norm", "native_layer_norm_backward"),
        *("native_dropout", "native_dropout_backward", "_softmax", "_softmax_backward_data"),
        *("npu_cross_entropy_loss", "npu_cross_entropy_loss_backward"),
    }
    assert {call.reason for call in calls} <= {"supported", costs.EVEN}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_same_answers(backend, dtype, x):
    model, x = Model().to(dtype), x.to(dtype)
    with opforge.accelerate():
        found = model(x)
    assert found.dtype is dtype
    assert_close(found, copy.deepcopy(model).double()(x.double()))


def test_the_same_gradients(backend, x):
    model = Model()
    with opforge.accelerate():
        found = step(model, x)
    assert_close(found, step(model.double(), x.double()))


def test_restore_gives_stock_bit_for_bit(x):
    model = Model(0.1)

    def run():
        torch.manual_seed(1)
        loss, grads = step(model, x)
        return loss, *grads

    before = run()
    opforge.accelerate()
    assert not all(map(torch.equal, run(), before))
    opforge.restore()
    with opforge.explain() as calls:
        assert all(map(torch.equal, run(), before))
    assert not calls


def test_contexts_nest(x):
    def is_on():
        with opforge.explain() as calls:
            x.softmax(-1)
        return bool(calls)

    with opforge.accelerate():
        with opforge.accelerate():
            assert is_on()
        assert is_on()
    assert not is_on()


def test_toggling_while_another_thread_computes(x):
    expected, results, done = x.softmax(-1), [], threading.Event()

    def compute():
        while not done.is_set() or not results:
            results.append(torch.allclose(x.softmax(-1), expected))

    opforge.accelerate()
    worker = threading.Thread(target=compute)
    worker.start()
    for _ in range(200):
        opforge.restore()
        opforge.accelerate()
    done.set()
    worker.join()
    assert all(results)


def test_explain_says_why_a_call_stayed_with_pytorch(x):
    with opforge.accelerate(), opforge.explain() as calls:
        x[0, 0].softmax(-1)
        x.double().softmax(-1)
        torch.addmm(*torch.randn(3, 400, 400), alpha=2)
    assert [(call.op, call.backend, call.reason) for call in calls] == [
        ("_softmax", "torch", "too small to gain"),
        ("_softmax", "torch", "no kernel for torch.float64"),
        (
            "addmm",
            "torch",
            "the addend is scaled, or is neither a bias nor a matrix like the result",
        ),
    ]
    assert str(calls).splitlines()[1].split()[:3] == ["_softmax", "torch", "1"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.mm(torch.ones(3, 4), torch.ones(5, 6)),
        lambda: torch.mm(torch.ones(3, 4), torch.ones(4, 6).half()),
        lambda: torch.bmm(torch.ones(2, 3, 4), torch.ones(3, 4, 6)),
        lambda: torch.ones(3, 4).softmax(2),
        lambda: F.layer_norm(torch.ones(3, 4), [5]),
        lambda: torch.dropout(torch.ones(3), 2.0, True),
        lambda: nn.GRU(3, 4)(torch.ones(0, 2, 3)),
        lambda: nn.GRU(3, 4)(torch.ones(1, 2, 3), torch.ones(1, 2, 4).double()),
        lambda: nn.GRUCell(3, 4)(torch.ones(2, 3), torch.ones(3, 4)),
    ],
)
def test_errors_are_stocks(call):
    with pytest.raises((RuntimeError, IndexError)) as stock:
        call()
    with opforge.accelerate(), opforge.backend("cpu"), pytest.raises(stock.type) as ours:
        call()
    assert str(ours.value) == str(stock.value)


def test_a_backward_with_mismatched_shapes_raises():
    with opforge.accelerate(), pytest.raises(RuntimeError, match="output must have shape"):
        torch._log_softmax_backward_data(torch.ones(2, 8), torch.ones(2, 1), 1, torch.float32)


def test_dropout_keeps_the_layout_and_uses_its_own_mask_backward():
    x = torch.rand(4, 9, 48, 48).add(1).to(memory_format=torch.channels_last).requires_grad_()
    with opforge.accelerate(), opforge.explain() as calls:
        y = F.dropout(x, 0.25)
        y.backward(grad := torch.randn(x.shape))
    assert ran(calls) == {"native_dropout", "native_dropout_backward"}
    assert y.stride() == x.stride()
    assert_close((y, x.grad), (x * (y != 0) / 0.75, grad * (y != 0) / 0.75))


def test_autocast_gives_stocks_dtypes(x):
    model = Model()
    with torch.autocast("cpu"):
        expected = model.gru(x)[0], model(x)
        with opforge.accelerate():
            found = model.gru(x)[0], model(x)
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert_close(found, expected, torch.bfloat16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant, x):
    model, grads = Model(0.3), []
    x.requires_grad_()
    for call in model, lambda x: checkpoint(model, x, use_reentrant=reentrant):
        torch.manual_seed(1)
        x.grad = None
        with opforge.accelerate():
            call(x).square().sum().backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


def penalty(model, x):
    (grad,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), model.gru.weight_hh_l0)


def dual(model, x):
    with torch.autograd.forward_ad.dual_level():
        y = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
        return torch.autograd.forward_ad.unpack_dual(y).tangent


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "use",
    [
        penalty,
        dual,
        lambda model, x: torch.autograd.functional.jacobian(
            lambda x: model(x)[0, :, 0], x, vectorize=True
        ),
        lambda model, x: torch.func.grad(lambda x: model(x).sin().sum())(x),
        lambda model, x: torch.inference_mode()(model)(x),
        lambda model, x: torchscript().trace(model, x)(2 * x),
        lambda model, x: torchscript().script(model)(x),
        lambda model, x: torch.export.export(model, (x,)).module()(2 * x),
        lambda model, x: torch.compile(model, backend="aot_eager")(x),
    ],
    ids=[
        "double backward",
        "dual",
        "batched",
        "func",
        "inference",
        "trace",
        "script",
        "export",
        "compile",
    ],
)
def test_pytorchs_features_keep_working(use):
    model, x, results = Model(), torch.randn(2, 5, 64), []
    for context in nullcontext, opforge.accelerate:
        with context(), opforge.backend("cpu"):
            results.append(use(model, x.clone()))
    assert_close(*results)


def test_a_checkpoint_draws_the_same_mask_under_a_dispatch_mode():
    x = torch.ones(9000, requires_grad=True)
    with opforge.accelerate():
        y = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=True)
        with FlopCounterMode(display=False):
            y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.filterwarnings("ignore")
def test_export_decomposes_as_stock_does():
    model, x, graphs = Model(0.5), torch.randn(2, 3, 64), []
    for context in nullcontext, opforge.accelerate:
        with context():
            graph = torch.export.export(model, (x,)).run_decompositions().graph
        graphs.append({str(node.target) for node in graph.nodes if node.op == "call_function"})
    assert not [name for name in graphs[1] if "gru" in name or name == "aten.dropout.default"]
    assert "aten.sigmoid.default" in graphs[0] & graphs[1]


def test_large_calls_left_to_pytorch_avoid_the_route_that_keeps_the_gil():
    a = torch.randn(600, 600, dtype=torch.float64)
    expected = a @ a
    with opforge.accelerate(), torch.profiler.profile() as profile:
        assert torch.equal(a @ a, expected)
    assert "aten::addmm_" in [event.name for event in profile.events()]
