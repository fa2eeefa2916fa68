"""A checkpoint gives the gradients of its first pass, whatever changes before the second."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import machines
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import opforge
from opforge import functional, ops
from opforge.aten import _journal, _switch
from opforge.dispatch import routing
from opforge.runtime import machine

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH = 32


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    """No override is registered, so a first pass without `accelerate()` goes unseen."""
    _switch.switch(False, others_are_idle=True)
    journals = {name: _journal.Journal(each._take_over) for name, each in _switch._journals.items()}
    monkeypatch.setattr(_switch, "_journals", journals)
    monkeypatch.setattr(routing, "failure", None)
    yield
    _switch.switch(False, others_are_idle=True)


def batch():
    return torch.randn(8, 128, WIDTH, generator=torch.Generator().manual_seed(2)).requires_grad_()


# Layers, from a batch to a tensor like it. Each is given with an operator that must be ours.


def recurrent(kind, lengths=None, **options):
    module = kind(WIDTH, WIDTH, 2, dropout=0.5, **options)

    def run(x):
        if lengths is None:
            y = module(x)[0]
            return F.pad(y, (0, WIDTH - y.shape[-1]))
        y = module(pack_padded_sequence(x[:, : len(lengths)], lengths))[0].data
        return x + F.pad(y.flatten(), (0, x.numel() - y.numel())).view(x.shape)

    return run


def attention(p, is_learnt=False):
    bias = torch.randn(128, 128, requires_grad=is_learnt)
    return lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, bias, p)[0]


def own_modules():
    linear, norm = opforge.nn.Linear(WIDTH, WIDTH), opforge.nn.LayerNorm(WIDTH)
    return lambda x: functional.softmax(norm(linear(x.flatten(0, 1))), -1).view(x.shape) * 9


def own_draws(x):
    return ops._npu_dropout(functional.add_softmax_dropout(x, p=0.3) * 9, 0.3)[0]


def loss(x):
    logits = x.flatten(0, 1).repeat(1, 16)
    return x * F.cross_entropy(logits, torch.arange(len(logits)) % 512)


LAYERS = {
    "dropout": (lambda: partial(F.dropout, p=0.5), "native_dropout"),
    "small dropout": (lambda: lambda x: x * F.dropout(x[0, 0], 0.5), None),
    "native dropout": (lambda: lambda x: torch.native_dropout(x, 0.5, True)[0], "native_dropout"),
    "attention": (partial(attention, 0.3), "scaled_dot_product_attention"),
    "learnt mask": (partial(attention, 0.0, True), "scaled_dot_product_attention"),
    "gru": (partial(recurrent, nn.GRU), "gru"),
    "lstm": (partial(recurrent, nn.LSTM), "lstm"),
    "projected lstm": (partial(recurrent, nn.LSTM, proj_size=WIDTH - 1), None),
    "short packed lstm": (partial(recurrent, nn.LSTM, [5, 3, 2]), "lstm"),
    "evenly packed lstm": (partial(recurrent, nn.LSTM, [8] * 32), "lstm"),
    "rms norm": (partial(nn.RMSNorm, WIDTH), "npu_rms_norm"),
    "cross-entropy": (lambda: loss, "npu_cross_entropy_loss"),
    "opforge.nn.GRU": (partial(recurrent, opforge.nn.GRU), "gru"),
    "opforge.nn": (own_modules, "npu_linear"),
    "opforge.ops": (lambda: own_draws, "_npu_dropout"),
}


def block(*names):
    """Its last step saves a tensor, so that a recomputation cannot stop early."""
    torch.manual_seed(0)
    layers = [LAYERS[name][0]() for name in names]

    def run(x):
        for layer in layers:
            x = x + layer(x).sin() / 8  # or a long block would magnify rounding
        return x

    return run


# Checkpoints


def recomputed_gradient(run, state, x, grad):
    with torch.random.fork_rng(), torch.enable_grad():
        torch.set_rng_state(state)
        run(x := x.detach().requires_grad_()).backward(grad)
    return x.grad


class HandWritten(torch.autograd.Function):
    """As DeepSpeed's, which also gives the second pass a contiguous copy of the input."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, run, x):
        ctx.recompute = partial(recomputed_gradient, run, torch.get_rng_state(), x.contiguous())
        return run(x)

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.recompute(grad)


class WithSetupContext(torch.autograd.Function):
    @staticmethod
    def forward(run, state, x):
        return run(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.recompute = partial(recomputed_gradient, *inputs)

    @staticmethod
    def backward(ctx, grad):
        return None, None, ctx.recompute(grad)


class Attached(torch.autograd.Function):
    """Gives a result that was computed beforehand its derivative, as pipelines do."""

    @staticmethod
    def forward(ctx, recompute, x, y):
        ctx.recompute = recompute
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.recompute(grad), None


def attached(first_pass, run, x):
    recompute = partial(recomputed_gradient, run, torch.get_rng_state(), x)
    with first_pass():
        y = run(x).detach()
    return Attached.apply(recompute, x, y)


def by_hook(run, x):
    """As a cache of gradients does, for batches that are too large."""
    state = torch.get_rng_state()
    with torch.no_grad():
        y = run(x)
    y.requires_grad_().register_hook(
        lambda grad: x.backward(recomputed_gradient(run, state, x, grad))
    )
    return y


def by_saving_hooks(run, x):
    state, count, recomputed = torch.get_rng_state(), iter(range(1 << 30)), []

    def unpack(place):
        if not recomputed:
            keep = torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: recomputed.append(tensor.detach()), lambda _: None
            )
            with torch.random.fork_rng(), torch.enable_grad(), keep:
                torch.set_rng_state(state)
                run(x)
        return recomputed[place]

    with torch.autograd.graph.saved_tensors_hooks(lambda _: next(count), unpack):
        return run(x)


def selective(kept, run, x):
    contexts = partial(create_selective_checkpoint_contexts, kept)
    return checkpoint(run, x, use_reentrant=False, context_fn=contexts)


def nested(outer, inner):
    return lambda run, x: outer(lambda x: inner(run, x * 1) * torch.ones(()), x)


reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "selective": partial(selective, [torch.ops.aten.bmm.default]),
    "hand-written": HandWritten.apply,
    "setup_context": lambda run, x: WithSetupContext.apply(run, torch.get_rng_state(), x),
    "attached": partial(attached, torch.no_grad),
    "attached to a dropped graph": partial(attached, nullcontext),
    "attached to inference": partial(attached, torch.inference_mode),
    "by a hook": by_hook,
    "by saving hooks": by_saving_hooks,
    "reentrant twice": nested(reentrant, reentrant),
    "non-reentrant twice": nested(non_reentrant, non_reentrant),
    "reentrant outside": nested(reentrant, non_reentrant),
    "reentrant inside": nested(non_reentrant, reentrant),
}


# What may differ between the passes


@contextmanager
def one_thread():
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(2)


@contextmanager
def after_a_failure():
    routing.give_up("a test")
    try:
        yield
    finally:
        routing.failure = None


def state(*contexts):
    @contextmanager
    def entered():
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            yield

    return entered


on = opforge.accelerate
STATES = {
    "off": state(),
    "on": state(on),
    "forced": state(on, partial(opforge.backend, "cpu")),
    "reference": state(on, partial(opforge.backend, "reference")),
    "counting": state(on, partial(FlopCounterMode, display=False)),
    "dual": state(on, forward_ad.dual_level),
    "one thread": state(on, one_thread),
    "failed": state(on, after_a_failure),
    "apple": state(on, partial(machine.use, machines.APPLE_M2)),
}
CHANGES = [("on", "on")]
CHANGES += [pair for name in STATES if name != "on" for pair in (("on", name), (name, "on"))]
CHANGES += [("forced", "off"), ("off", "forced")]


def step(wrap, run, first, second):
    x = batch()
    torch.manual_seed(1)
    with STATES[first]():
        y = wrap(run, x)
    with STATES[second]():
        y.backward(x.detach().cos())
    return y, x.grad, torch.rand(8)


def assert_unchanged_by(wrap, run, first, second):
    """The checkpoint goes first, so that nothing was noted about these draws before."""
    found = step(wrap, run, first, second)
    assert_close(found, step(lambda run, x: run(x), run, first, first))


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_is_ours(name):
    with on(), opforge.explain() as calls:
        block(name)(batch())
    assert LAYERS[name][1] in ran(calls) if LAYERS[name][1] else "lstm" not in ran(calls)


@pytest.mark.parametrize("wrap", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("change", [("on", "on"), ("on", "off"), ("off", "on")], ids="-".join)
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(name, change, wrap):
    assert_unchanged_by(CHECKPOINTS[wrap], block(name), *change)


MIXED = "dropout", "small dropout", "attention", "short packed lstm", "rms norm", "opforge.nn"


@pytest.mark.parametrize("wrap", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("change", CHANGES, ids="-".join)
def test_each_change(change, wrap):
    assert_unchanged_by(CHECKPOINTS[wrap], block(*MIXED), *change)


@pytest.mark.parametrize("wrap", CHECKPOINTS)
@pytest.mark.parametrize("change", [("on", "on"), ("forced", "off"), ("off", "on")], ids="-".join)
def test_each_checkpoint(change, wrap):
    assert_unchanged_by(CHECKPOINTS[wrap], block(*MIXED), *change)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", CHECKPOINTS)
@pytest.mark.parametrize("change", CHANGES, ids="-".join)
@pytest.mark.parametrize("name", LAYERS)
def test_the_whole_matrix(name, change, wrap):
    assert_unchanged_by(CHECKPOINTS[wrap], block(name), *change)


def transposed(x):
    return x.mT.contiguous().mT


@contextmanager
def medium_precision():
    with machine.use(machines.SAPPHIRE_RAPIDS):
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        try:
            yield
        finally:
            torch.backends.mkldnn.matmul.fp32_precision = "none"


SETTINGS = {
    "no_grad": torch.no_grad,
    "inference mode": torch.inference_mode,
    "a dispatch mode": partial(FlopCounterMode, display=False),
    "forward AD": forward_ad.dual_level,
    "saving hooks": torch.autograd.graph.save_on_cpu,
    "one thread": one_thread,
    "medium precision on AMX": medium_precision,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_seed_gives_the_same_masks_in_every_setting(name):
    """A program may also repeat a pass by itself, outside autograd."""
    run, x = block(name), batch()

    def draws(x, setting=nullcontext):
        torch.manual_seed(1)
        with on(), setting():
            return run(x), torch.rand(8)

    expected = draws(x)
    for label, setting in SETTINGS.items():  # on a real AMX, "medium" rounds to bfloat16
        assert_close(draws(x, setting), expected, torch.bfloat16 if "medium" in label else None)
    for other in x.detach(), transposed(x), x.transpose(0, 1).contiguous().transpose(0, 1):
        assert_close(draws(other), expected)


def test_a_failure_between_two_passes_outside_autograd():
    run, x, results = block("dropout", "attention"), batch(), []
    for name in "on", "failed":
        torch.manual_seed(1)
        with STATES[name]():
            results.append(run(x))
    assert_close(*results)


@pytest.mark.parametrize("wrap", ["reentrant", "non-reentrant", "hand-written"])
@pytest.mark.parametrize("order", [("off", "on"), ("on", "off")], ids="-".join)
@pytest.mark.parametrize("other_is_checkpointed", [False, True])
def test_two_graphs_from_one_seed(wrap, order, other_is_checkpointed):
    run, wraps, graphs = block(*MIXED), [CHECKPOINTS[wrap]] * 2, []
    wraps[1] = wraps[1] if other_is_checkpointed else lambda run, x: run(x)
    for name, each in zip(order, wraps, strict=True):
        torch.manual_seed(1)
        with STATES[name]():
            graphs.append((x := batch(), each(run, x)))
    for x, y in graphs:
        y.backward(x.detach().cos())
    for name, (x, _) in zip(order, graphs, strict=True):
        assert_close(x.grad, step(lambda run, x: run(x), run, name, name)[1])


@pytest.mark.parametrize("wrap", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("inner", ["on", "forced"])
@pytest.mark.parametrize("second", ["off", "on"])
def test_a_switch_inside_the_checkpoint(wrap, inner, second):
    half = block(*MIXED)
    assert_unchanged_by(
        CHECKPOINTS[wrap], lambda x: half(STATES[inner]()(half)(half(x))), "off", second
    )


@pytest.mark.parametrize("wrap", ["reentrant", "non-reentrant", "attached"])
def test_the_passes_on_different_threads(wrap):
    def on_a_worker(run, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(CHECKPOINTS[wrap], run, x).result()

    assert_unchanged_by(on_a_worker, block(*MIXED), "on", "off")


@pytest.mark.parametrize("wrap", ["reentrant", "non-reentrant"])
def test_two_backward_passes(wrap):
    x = batch()
    with on():
        y = CHECKPOINTS[wrap](partial(F.dropout, p=0.5), x)
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert torch.equal(x.grad, 4 * (y != 0).float())


def test_a_selective_checkpoint_that_keeps_its_masks():
    wrap = partial(selective, [torch.ops.aten.native_dropout.default])
    assert_unchanged_by(wrap, block("dropout", "dropout"), "on", "off")


@pytest.mark.parametrize("name", ["dropout", "attention"])
def test_a_recomputation_by_torch_func(name):
    def wrap(run, x):
        state = torch.get_rng_state()

        def recompute(grad):
            with torch.random.fork_rng():
                torch.set_rng_state(state)
                return torch.func.vjp(run, x.detach())[1](grad)[0]

        return Attached.apply(recompute, x, torch.no_grad()(run)(x))

    assert_unchanged_by(wrap, block(name), "on", "on")


def test_tangents_pass_through_a_checkpoint():
    run, x = block("dropout", "opforge.nn"), batch()

    def tangent(wrap):
        torch.manual_seed(1)
        with on(), forward_ad.dual_level():
            y = wrap(run, forward_ad.make_dual(x, x.detach().cos()))
            (grad,) = torch.autograd.grad(y.square().sum(), x)
            return [tuple(forward_ad.unpack_dual(each)) for each in (y, grad)]

    assert_close(tangent(non_reentrant), tangent(lambda run, x: run(x)))


def test_tangents_in_the_first_pass_alone():
    """The weight is square, so its transpose could be taken for it."""
    linear, x = opforge.nn.Linear(WIDTH, WIDTH).requires_grad_(False), batch()
    with forward_ad.dual_level():
        y = non_reentrant(linear, forward_ad.make_dual(x, torch.ones_like(x)))
    y.backward(grad := x.detach().cos())
    assert_close(x.grad, grad.double() @ linear.weight.double())


def test_more_draws_than_there_are_notes(monkeypatch):
    monkeypatch.setattr(_journal, "_GENERATION", 2)
    assert_unchanged_by(by_hook, block(*["dropout"] * 9), "on", "off")
    assert len(_switch._journals["dropout"]._recent) <= 2


def test_a_call_that_cannot_be_repeated_raises():
    dtypes = iter([torch.float32, torch.complex64])
    with on():
        y = reentrant(lambda x: F.rms_norm(F.dropout(x, 0.5), [WIDTH]), batch())
        z = non_reentrant(lambda x: F.rms_norm(x.to(next(dtypes)), [WIDTH]), y)
    with pytest.raises(RuntimeError, match="cannot take the arguments"):
        z.sum().backward()


def test_an_override_stays_only_while_a_graph_needs_it(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    with on():
        y = non_reentrant(block("rms norm"), batch())
    assert list(_switch._registered) == ["rms_norm"]
    del y
    gc.collect()
    opforge.restore()
    assert not _switch._registered
