"""Work that is split among as many threads as a large server has: results, balance and scratch."""

import heapq
import itertools
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran

import opforge
from opforge import jit
from opforge.backends import cpu
from opforge.backends.cpu.attention.plans import plan_backward, plan_forward
from opforge.backends.cpu.attention.tasks import AttentionShape
from opforge.bench import counting
from opforge.dispatch import planning
from opforge.runtime import recording, threads

MEGABYTE = 1 << 20
SERVERS = 64, 128


@contextmanager
def server(count):
    """Threads that wait for each other would otherwise be held to this machine's cores."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "usable_cores", lambda: count)
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(2)


def with_grads(function, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    grad = torch.arange(output.numel()).remainder(7).sub(3).view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, grad)


def on_a_server(count, function, inputs):
    with server(count), opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        found = with_grads(function, inputs)
    assert ran(calls) and not ran(calls, "reference")
    return found


def attend(query, key, value, hidden):
    """(heads, rows, width) each. A row that sees nothing is 0."""
    key, value = (each.repeat_interleave(len(query) // len(key), 0) for each in (key, value))
    weights = (0.25 * query @ key.mT).exp().masked_fill(hidden, 0)
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-300) @ value


def outside_band(queries, keys, before, after):
    distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    return (distance < -before) | (distance > after)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [3, 64])
@pytest.mark.parametrize(
    ("lengths", "before", "after"),
    [
        ([(400, 400)], 9999, 0),
        ([(300, 700)], 90, 20),
        ([(500, 210)], 9999, 0),
        ([(1, 9000)], 9999, 0),
        ([(2, 9000)], 700, 0),
        ([(330, 800), (3, 2), (0, 9), (5, 1), (330, 800), (70, 300), (300, 790)], 9999, 9999),
        ([(1, 5000), (2, 3), (1, 900)], 9999, 0),
    ],
    ids=["causal", "band", "blind rows", "decoding", "window", "packed", "packed decoding"],
)
def test_attention_is_right_and_does_not_depend_on_timing(lengths, before, after, count, dtype):
    queries, keys = zip(*lengths, strict=True)
    shapes = (sum(queries), 2, 16), (sum(keys), 1, 16), (sum(keys), 1, 24)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    options = {
        "actual_seq_qlen": list(itertools.accumulate(queries)),
        "actual_seq_kvlen": list(itertools.accumulate(keys)),
        "atten_mask": torch.ones(1, 1).bool(),
        "sparse_mode": 4,
        "pre_tockens": before,
        "next_tockens": after,
        "scale": 0.25,
    }

    def ours(*inputs):
        return opforge.ops.npu_fusion_attention(*inputs, 2, "TND", **options)[0]

    def plain(*inputs):
        parts = map(partial(torch.split, dim=1), (x.transpose(0, 1) for x in inputs), cuts)
        hidden = [outside_band(*each, before, after) for each in lengths]
        return torch.cat(list(map(attend, *parts, hidden)), 1).transpose(0, 1)

    cuts = queries, keys, keys
    found = on_a_server(count, ours, inputs)
    assert_close(found, with_grads(plain, [each.double() for each in inputs]))
    assert all(map(torch.equal, found, on_a_server(count, ours, inputs)))


def test_decoding_with_split_keys_keeps_its_sink_its_masks_and_its_dropout():
    query, (key, value) = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 2, 6000, 16)
    hidden = torch.arange(6000) >= torch.tensor([1000, 0]).view(2, 1, 1, 1)
    options = {"atten_mask": hidden, "sparse_mode": 1, "keep_prob": 0.7, "seed": 1, "offset": 4}

    def call(query, key, value, sink):
        return opforge.ops.npu_fusion_attention(query, key, value, 4, "BNSD", sink=sink, **options)

    inputs = query, key, value, 9 + torch.randn(4)
    with server(64), opforge.backend("cpu"):
        assert plan_forward(AttentionShape(2, 2, 2, 1, 6000, 16, 16), 1).grid.key_splits > 1
        found = call(*inputs)[:3]
    with opforge.backend("reference"):
        assert_close(found, call(*[each.double() for each in inputs])[:3])


TRAINING = [
    AttentionShape(1, 2, 4, 2048, 2048, 64, 64),
    AttentionShape(1, 1, 8, 4096, 4096, 128, 128),
    AttentionShape(1, 8, 4, 32768, 32768, 128, 128),
    AttentionShape(2, 12, 1, 1024, 1024, 64, 64),
    AttentionShape(65, 1, 1, 512, 512, 64, 64),
    AttentionShape(32, 12, 1, 128, 128, 32, 32),
]
DECODING = [
    AttentionShape(1, 1, 32, 1, 65536, 128, 128),
    AttentionShape(1, 8, 4, 1, 32768, 128, 128),
    AttentionShape(1, 12, 1, 1, 65536, 64, 64),
    AttentionShape(9, 8, 4, 1, 8192, 128, 128),
]


def scratch_floats(plan):
    return plan.threads * plan.thread_floats + plan.shared_floats


def busy_share(shape, plan, count, is_causal):
    """Of the threads' time, when each claims the next task and a score takes one unit."""
    grid = plan.grid
    rows = shape.group * shape.queries
    ends = [0.0] * plan.threads
    for first in range(0, shape.batch_heads, grid.interleaved_heads):
        for top in reversed(range(0, rows, grid.chunk_rows)):
            height = min(grid.chunk_rows, rows - top)
            keys = (top + height / 2) / shape.group if is_causal else shape.keys
            for _ in range(
                min(grid.interleaved_heads, shape.batch_heads - first) * grid.key_splits
            ):
                heapq.heapreplace(ends, ends[0] + height * keys / grid.key_splits)
    return sum(ends) / (count * max(ends))


@pytest.mark.parametrize("count", SERVERS)
@pytest.mark.parametrize("shape", TRAINING + DECODING, ids=lambda shape: str(tuple(shape)))
def test_attention_keeps_every_thread_busy(shape, count):
    with server(count):
        plans = [plan_forward(shape, shape.queries)]
        if shape in TRAINING:
            plans += [plan_backward(shape, shape.queries, wide) for wide in (True, False)]
    for plan, is_causal in itertools.product(plans, {False, shape in TRAINING}):
        assert busy_share(shape, plan, count, is_causal) > 2 / 3


@pytest.mark.parametrize("count", SERVERS)
@pytest.mark.parametrize("shape", TRAINING + DECODING, ids=lambda shape: str(tuple(shape)))
def test_a_thread_of_attention_has_no_scratch_that_grows_with_the_length(shape, count):
    with server(count):
        forward = plan_forward(shape, shape.queries)
        wide, narrow = (plan_backward(shape, shape.queries, each) for each in (True, False))
    for plan in forward, wide:
        assert 4 * scratch_floats(plan) < 1.5 * MEGABYTE * count
    key_grads = shape.batch_heads * shape.keys * (shape.head_dim + shape.value_dim)
    assert scratch_floats(narrow) <= scratch_floats(wide) + key_grads


def test_small_launches_leave_a_large_pool_asleep_unless_a_program_has_woken_it():
    def threads_of_a_norm():
        arguments = torch.empty(32, 1024), 1, None, None, 1e-5
        return recording.record(cpu.layer_norm_forward, *arguments).launches[0].threads

    assert threads_of_a_norm() == 2
    with server(64):
        assert threads_of_a_norm() == 1
        with threads.planning_for_pool(is_awake=True):
            assert threads_of_a_norm() == 16


class Perceptron(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(*(torch.nn.Linear(width, width) for _ in range(3)))


@pytest.mark.parametrize(("width", "region"), [(96, 0), (1024, 64)])
def test_a_program_opens_one_region_if_its_launches_repay_that(monkeypatch, width, region):
    regions, run = [], jit.StepList.run
    monkeypatch.setattr(jit.StepList, "run", lambda *given: regions.append(given[3]) or run(*given))
    model, x = Perceptron(width), torch.randn(16, width)
    with server(64):
        found = opforge.load(torch.export.export(model, (x,)))(x)
    assert_close(found, model.double()(x.double()))
    assert regions[-1] == region


LARGE = {
    "product": (lambda x, w: x @ w.T, (700, 500), (1100, 500)),
    "layer norm": (lambda x, w: F.layer_norm(x, w.shape, w, w), (3000, 400), (400,)),
    "softmax": (lambda x: x.softmax(1), (1001, 1001)),
    "convolution": (F.conv2d, (9, 40, 50, 50), (56, 40, 3, 3)),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_launches_claim_tasks_and_give_the_same_bits_whoever_runs_them(monkeypatch, name):
    function, *shapes = LARGE[name]
    inputs = [torch.randn(shape) for shape in shapes]
    splits, launch = [], recording.launch
    monkeypatch.setattr(
        recording, "launch", lambda *given: splits.append(given[1]) or launch(*given)
    )
    found = on_a_server(3, function, inputs)
    assert any(split.tasks >= 6 for split in splits)
    assert_close(found, with_grads(function, [x.double() for x in inputs]))
    planning.forget()
    monkeypatch.setattr(
        recording, "launch", lambda code, split, *rest: launch(code, alone(split), *rest)
    )
    assert all(map(torch.equal, found, on_a_server(3, function, inputs)))


def alone(split):
    return split._replace(threads=1) if split.tasks else split


@pytest.mark.parametrize("count", [16, 64])
def test_the_busiest_thread_of_a_bert_layer_has_little_more_than_the_mean(count):
    """`opforge bench balance` counts whole models in the same way."""
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True).eval()
    x = torch.randn(2, 128, 768)
    with counting.counting(count), torch.no_grad():
        program = opforge.load(torch.export.export(layer, (x,)))
        assert_close(program(x), layer.double()(x.double()))
        counting.log.clear()
        program(x)
    total = sum(sum(counted.instructions) for counted in counting.log)
    assert total > 256 * 7e6 / jit.target().lanes  # which is fewer than its multiply-adds alone
    assert 1 <= count * sum(counted.busiest for counted in counting.log) / total <= 1.15
