"""Attention that reads its lengths at run time. The contract suite has its masks and dtypes."""

import itertools

import pytest
import torch
from helpers import assert_close, assert_refused, guarded, launch

import opforge
from opforge.backends import cpu
from opforge.backends.cpu.attention.plans import plan_for_any_length, plan_forward
from opforge.backends.cpu.attention.tasks import AttentionShape
from opforge.dispatch import planning
from opforge.ops.attention import _cached_attention
from opforge.runtime import recording
from opforge.spec.attention import KeyValueCache, Operands, Options

R = torch.randn
attend = torch.ops.opforge._cached_attention


def exact(query, key, value, lengths):
    """Returns attention in float64, over each sequence's first keys."""
    lengths = torch.as_tensor(lengths).expand(len(query)).tolist()
    outputs = []
    for q, k, v, length in zip(query.double(), key.double(), value.double(), lengths, strict=True):
        k, v = (rows[:, :length].repeat_interleave(len(q) // len(rows), 0) for rows in (k, v))
        outputs.append((0.25 * q @ k.mT).softmax(-1) @ v)
    return torch.stack(outputs)


@pytest.fixture
def plans(monkeypatch):
    """Lists the plans that are made."""
    made = []
    record = recording.record

    def watched(*args):
        made.append(record(*args))
        return made[-1]

    planning.forget()
    monkeypatch.setattr(recording, "record", watched)
    return made


@pytest.mark.parametrize("threads", [2, 7])
def test_one_plan_serves_every_token(threads, plans):
    torch.set_num_threads(threads)
    tokens = R(2, 1, 1, 6000, 32)
    key, value = cache = torch.full_like(tokens, torch.nan)
    for length in *range(20), *range(20, 6000, 187), 1500, 1501, 3000, 3001, 6000:
        cache.fill_(torch.nan)[..., :length, :] = tokens[..., :length, :]
        query = R(1, 4, 1, 32)
        found = attend(query, key, value, torch.tensor(length), 0.25)
        assert_close(found, exact(query, key, value, length))
    (plan,) = plans
    assert f"attention_forward_kernel<{threads}>" in str(plan)
    assert "attention_forward_kernel<1>" in str(plan)


def test_one_plan_serves_every_token_of_a_paged_cache(plans):
    query = R(1, 2, 2, 16)
    pools = R(2, 8, 1, 16, 16)
    table = torch.randperm(8).view(2, 4)
    key, value = (pool[table].transpose(1, 2).flatten(2, 3) for pool in pools)
    for lengths in (1, 0), (17, 5), (30, 64):
        options = Options(0.25, query_ends=[1, 2], key_ends=[*itertools.accumulate(lengths)])
        found, _ = _cached_attention.attend("paged", Operands(query, *pools), options, table)
        assert_close(found.transpose(0, 2), exact(query.transpose(0, 2), key, value, lengths))
    assert len(plans) == 1


@pytest.mark.parametrize("queries", [1, 40])
def test_no_key_past_the_length_is_read(queries):
    """All the spare capacity lies in an unreadable page, or beyond it."""
    query = R(1, 1, queries, 16)
    key, value = (guarded((1, 1, 37, 16), torch.float32).normal_() for _ in range(2))

    def with_spare_rows(query, key, value, lengths):
        key, value = (rows.as_strided((1, 1, 90, 16), rows.stride()) for rows in (key, value))
        operands = Operands(query, key, value)
        return cpu.attention_forward(operands, Options(0.25), True, KeyValueCache(lengths))

    found = launch(with_spare_rows, query, key, value, torch.tensor(37))[0]
    assert_close(found, exact(query, key, value, 37))


def test_threads_follow_the_length_and_not_the_capacity():
    torch.set_num_threads(64)
    shape = AttentionShape(1, 2, 4, 1, 1 << 17, 128, 128)
    plans = plan_for_any_length(shape, 1)
    for length in 1, 50, 300, 5000, 1 << 17:
        chosen = [plan for plan in plans if plan.grid.shape.keys >= length][-1]
        least, most = (plan_forward(shape._replace(keys=keys), 1) for keys in (length, 2 * length))
        assert least.threads <= chosen.threads <= most.threads
        assert chosen.grid.key_splits <= most.grid.key_splits


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, -1], r"lengths must be in \[0, 10\), but holds -1"),
        ([10, 3], r"lengths must be in \[0, 10\), but holds 10"),
        ([1, 2, 3], "one for each of 2 sequences"),
        ([1.0, 2.0], "lengths must be int32 or int64"),
    ],
)
def test_wrong_lengths_are_refused(lengths, message, backend):
    with opforge.backend(backend):
        tensors = R(2, 1, 1, 4), *R(2, 2, 1, 9, 4), torch.tensor(lengths)
        assert_refused(attend, message, *tensors, 0.25)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_compiled_step_appends_and_attends_and_checks_its_lengths(dtype, plans):
    def step(token, key, value, position, lengths):
        key.index_copy_(2, position, token)
        value.index_copy_(2, position, -token)
        return attend(token, key, value, lengths, 0.25, after=0)

    compiled = torch.compile(step, backend="opforge", fullgraph=True, dynamic=False)
    key, value = (guarded((2, 1, 40, 16), torch.float32).fill_(torch.nan) for _ in range(2))
    for position in range(40):
        token = R(2, 1, 1, 16)
        lengths = torch.tensor([position + 1, position // 2], dtype=dtype)
        with opforge.explain() as calls:
            found = compiled(token, key, value, torch.tensor([position]), lengths)
        assert ("cached_attention", "compiled") in [(call.op, call.reason) for call in calls]
        assert_close(found, exact(token, key, value, lengths))
    assert sum("attention_forward_kernel" in str(plan) for plan in plans) == 1
    for wrong in -1, 41, torch.iinfo(dtype).max, torch.iinfo(dtype).min:
        lengths = torch.tensor([5, wrong], dtype=dtype)
        with pytest.raises(RuntimeError, match=f"lengths must be in .* but holds {wrong}"):
            compiled(token, key, value, torch.tensor([0]), lengths)


def test_gradients_are_the_references():
    inputs = [R(2, 1, rows, 4, dtype=torch.float64, requires_grad=True) for rows in (2, 6, 6)]
    assert torch.autograd.gradcheck(lambda *x: attend(*x, torch.tensor([4, 0]), 0.25), inputs)
