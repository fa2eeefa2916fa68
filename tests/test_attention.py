"""`scaled_dot_product_attention` under `accelerate()`, and the masks of the fused kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_close, ran
from torch.nn.attention import SDPBackend, sdpa_kernel

import opforge
from opforge import memory
from opforge.cpu.biases import distinct_slabs

R = torch.randn
HEADS, QUERIES, KEYS = 4, 37, 45


def padding(dtype=torch.bool):
    visible = (torch.arange(KEYS) < torch.tensor([[KEYS], [20]]))[:, None, None]
    return visible if dtype is torch.bool else visible.to(dtype).log()


def with_hidden_rows():
    visible = torch.rand(2, 1, QUERIES, KEYS) < 0.7
    visible[1, :, 3:6] = False
    return visible


OPTIONS = {
    "plain": lambda dtype: {},
    "scaled and causal": lambda dtype: {"scale": 0.3, "is_causal": True},
    "padded": lambda dtype: {"attn_mask": padding()},
    "additive": lambda dtype: {"attn_mask": padding(dtype).expand(2, HEADS, QUERIES, KEYS)},
    "hidden rows": lambda dtype: {"attn_mask": with_hidden_rows()},
    "learnt bias": lambda dtype: {"attn_mask": R(HEADS, QUERIES, KEYS).to(dtype).requires_grad_()},
    "grouped": lambda dtype: {"enable_gqa": True},
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_attention_with_dropout_runs_on_the_fused_kernel(name, dtype):
    options, shared = OPTIONS[name](dtype), 2 if name == "grouped" else 1
    query = R(2, QUERIES, HEADS, 8).to(dtype).transpose(1, 2).requires_grad_()
    key, value = (R(2, HEADS // shared, KEYS, 8).to(dtype).requires_grad_() for _ in range(2))
    identity = torch.eye(KEYS, dtype=dtype).expand(2, HEADS // shared, -1, -1)
    leaves = [query, key, value, *([options["attn_mask"]] if name == "learnt bias" else [])]

    def attend(value):
        torch.manual_seed(1)
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.25, **options)

    with opforge.accelerate(), opforge.explain() as calls:
        kept, found = attend(identity) != 0, attend(value)
        grads = torch.autograd.grad(found, leaves, grad := R(found.shape).to(dtype))
    assert {"add_softmax_dropout", "add_softmax_dropout_backward"} <= ran(calls)

    wide = [each.detach().double().requires_grad_() for each in leaves]
    if torch.is_tensor(mask := options.get("attn_mask")) and mask.is_floating_point():
        options["attn_mask"] = wide[3] if name == "learnt bias" else mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        weights = F.scaled_dot_product_attention(*wide[:2], identity.double(), **options)
    expected = (weights * kept / 0.75) @ wide[2].repeat_interleave(shared, 1)
    assert found.dtype is dtype
    assert_close((found, grads), (expected, torch.autograd.grad(expected, wide, grad.double())))
    visible = weights != 0
    assert abs(kept[visible].double().mean() - 0.75) < 5 * math.sqrt(0.19 / visible.sum())


@sdpa_kernel(SDPBackend.MATH)
def test_the_query_and_the_key_may_be_changed_before_backward():
    def grads():
        query, key = leaves[0] * 1, leaves[1] * 1
        query += F.scaled_dot_product_attention(query, key, leaves[1], scale=-0.5)
        key.zero_()
        return torch.autograd.grad(query.sin().sum(), leaves)

    leaves = [R(4, 64, 16, requires_grad=True) for _ in range(2)]
    expected = grads()
    with opforge.accelerate(), opforge.explain() as calls:
        assert_close(grads(), expected)
    assert "add_softmax_dropout" in ran(calls)


@sdpa_kernel(SDPBackend.MATH)
def test_scores_overflow_no_sooner_than_stocks():
    query, value = R(2, 4, 64, 64)
    query[0, 0] = 3e18
    expected = F.scaled_dot_product_attention(query, query, value)
    with opforge.accelerate():
        assert_close(F.scaled_dot_product_attention(query, query, value), expected)


def test_attention_without_dropout_keeps_pytorchs_fused_kernel():
    query = R(2, HEADS, 64, 8)
    expected = F.scaled_dot_product_attention(query, query, query)
    with opforge.accelerate(), opforge.explain() as calls:
        assert torch.equal(F.scaled_dot_product_attention(query, query, query), expected)
    assert not calls


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("shape", [(2, 1, 1, 7), (2, 1, 6, 1), (6, 7), (3, 1, 1), (), (2, 1, 6, 7)])
def test_a_broadcast_mask_is_not_expanded(shape, dim):
    full = torch.Size((2, 3, 6, 7))
    for bias in R(shape), R(shape).expand(full):
        assert distinct_slabs(bias, full, dim)[0].numel() == math.prod(shape)


def test_the_fused_kernel_allocates_its_results_and_nothing_of_their_size(monkeypatch):
    scores, sizes, empty = R(4, 8, 64, 64), [], memory.empty
    monkeypatch.setattr(
        memory, "empty", lambda *args: sizes.append(math.prod(args[0])) or empty(*args)
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        opforge.functional.add_softmax_dropout(scores, R(4, 1, 1, 64), p=0.1)
    assert sizes.count(scores.numel()) == 2 and len(sizes) == 3
    assert not {"aten::clone", "aten::add"} & {
        event.name for event in profile.events() if event.cpu_memory_usage > scores.numel()
    }
