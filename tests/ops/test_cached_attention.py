"""Attention that reads its lengths at run time. The contract suite has its masks and dtypes."""

import itertools

import pytest
import torch
from helpers import assert_close

from opforge.backends.cpu.attention.plans import plan_for_any_length, plan_forward
from opforge.backends.cpu.attention.tasks import AttentionShape
from opforge.dispatch import planning
from opforge.ops.attention import _cached_attention
from opforge.runtime import recording
from opforge.spec.attention import Operands, Options

R = torch.randn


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


@pytest.mark.parametrize(("queries", "kernel"), [(1, "decoding"), (2, "attention_forward")])
def test_one_plan_serves_every_token_of_a_paged_cache(queries, kernel, plans):
    torch.set_num_threads(7)
    query = R(2, 2, queries, 32)
    packed = query.transpose(0, 1).flatten(1, 2)[None]
    pools = R(2, 400, 1, 16, 32)
    table = torch.randperm(400).view(2, -1)
    key, value = (pool[table].transpose(1, 2).flatten(2, 3) for pool in pools)
    for lengths in (1, 0), (17, 5), (30, 64), (800, 801), (0, 1601), (3200, 3199):
        key_ends = [*itertools.accumulate(lengths)]
        options = Options(0.25, query_ends=[queries, 2 * queries], key_ends=key_ends)
        found, _ = _cached_attention.attend("paged", Operands(packed, *pools), options, table)
        assert_close(found[0], exact(query, key, value, lengths).transpose(0, 1).flatten(1, 2))
    (plan,) = plans
    assert f"{kernel}_kernel<7" in str(plan)
    assert f"{kernel}_kernel<1>" in str(plan)


def test_threads_follow_the_length_and_not_the_capacity():
    torch.set_num_threads(64)
    shape = AttentionShape(1, 2, 4, 1, 1 << 17, 128, 128)
    plans = plan_for_any_length(shape, 1)
    for length in 1, 50, 300, 5000, 1 << 17:
        chosen = [plan for plan in plans if plan.grid.shape.keys >= length][-1]
        least, most = (plan_forward(shape._replace(keys=keys), 1) for keys in (length, 2 * length))
        assert least.threads <= chosen.threads <= most.threads
        assert chosen.grid.key_splits <= most.grid.key_splits
