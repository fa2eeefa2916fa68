"""`scaled_dot_product_attention` under `accelerate()`, and the masks of the fused kernel."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_close, ran
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import opforge
from opforge.backends.cpu.rows.biases import compact_bias
from opforge.runtime import memory, recording

R = torch.randn
HEADS, QUERIES, KEYS = 4, 37, 45
BOTH_PASSES = {"scaled_dot_product_attention", "scaled_dot_product_attention_backward"}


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

    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        kept, found = attend(identity) != 0, attend(value)
        grads = torch.autograd.grad(found, leaves, grad := R(found.shape).to(dtype))
    assert ran(calls) == BOTH_PASSES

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
def test_what_stock_does_not_keep_may_be_changed_before_backward():
    def grads():
        query, key = leaves[0] * 1, leaves[1] * 1
        mask = torch.eye(128)
        query += F.scaled_dot_product_attention(query, key, leaves[1], mask, scale=-0.5).mul_(2)
        key.zero_()
        mask.zero_()
        return torch.autograd.grad(query.sin().sum(), leaves)

    leaves = [R(4, 128, 16, requires_grad=True) for _ in range(2)]
    expected = grads()
    with opforge.accelerate(), opforge.explain() as calls:
        assert_close(grads(), expected)
    assert ran(calls) == BOTH_PASSES


@sdpa_kernel(SDPBackend.MATH)
def test_scores_overflow_no_sooner_than_stocks():
    query, value = R(2, 4, 64, 64)
    query[0, 0] = 3e18
    expected = F.scaled_dot_product_attention(query, query, value)
    with opforge.accelerate():
        assert_close(F.scaled_dot_product_attention(query, query, value), expected)


LAYOUTS = {
    "heads first": lambda *shape: R(shape),
    "projected": lambda batch, heads, rows, width: R(batch, rows, heads, 3 * width)[
        ..., :width
    ].transpose(1, 2),
    "time first": lambda batch, heads, rows, width: R(rows, batch, heads, width).permute(
        1, 2, 0, 3
    ),
}


@pytest.mark.parametrize(("dtype", "layout"), list(zip(DTYPES, LAYOUTS, strict=True)), ids=str)
@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "learnt bias"])
def test_attention_without_dropout_gives_stocks_results_and_strides(name, dtype, layout):
    options, shared = OPTIONS[name](dtype), HEADS // 2 if name == "grouped" else HEADS
    shapes = (2, HEADS, QUERIES, 8), (2, shared, KEYS, 8), (2, shared, KEYS, 8)
    leaves = [LAYOUTS[layout](*shape).to(dtype).requires_grad_() for shape in shapes]
    grad = R(shapes[0]).to(dtype)

    def run(leaves, options=options):
        output = F.scaled_dot_product_attention(*leaves, **options)
        return output, *torch.autograd.grad(output, leaves, grad.to(output))

    stock = run(leaves)
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        found = run(leaves)
    assert ran(calls) == BOTH_PASSES
    assert [each.stride() for each in found] == [each.stride() for each in stock]
    if name == "additive":
        options = {"attn_mask": options["attn_mask"].double()}
    assert_close(found, run([each.detach().double().requires_grad_() for each in leaves], options))


@pytest.mark.parametrize("shape", [(2, HEADS, QUERIES, 8), (1, 1, QUERIES, 8), (2, HEADS, 1, 8)])
def test_either_pass_of_the_fused_kernel_can_pair_with_stocks(shape):
    query, (key, value) = R(shape), R(2, *shape[:2], KEYS, 8)
    mask = with_hidden_rows()[-shape[0] :, :, -shape[2] :].float().log()
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

    def run():
        results = forward(query, key, value, attn_mask=mask)
        return *results, *backward(query, query, key, value, *results, 0.0, False, attn_mask=mask)

    expected = run()
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        found = run()
    assert ran(calls) == BOTH_PASSES
    assert [each.stride() for each in found] == [each.stride() for each in expected]
    assert_close(found, expected)


@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 4), (7, 4), (7, 5)],
        [(3, 9, 4), (7, 4), (7, 5)],
        [(2, 3, 9, 4), (3, 7, 4), (1, 3, 7, 5)],
        [(2, 3, 9, 4), (2, 1, 7, 4), (2, 1, 7, 5)],
        [(1, 3, 9, 4), (2, 3, 7, 4), (2, 3, 7, 5)],
        [(2, 1, 9, 4), (2, 3, 7, 4), (2, 1, 7, 5)],
        [(2, 2, 3, 9, 4), (2, 2, 3, 7, 4), (2, 2, 3, 7, 5)],
        [(2, 3, 9, 4), (2, 3, 0, 4), (2, 3, 0, 5)],
    ],
    ids=str,
)
def test_any_rank_and_broadcasting(shapes):
    leaves = [R(shape, requires_grad=True) for shape in shapes]

    def run():
        output = F.scaled_dot_product_attention(*leaves, is_causal=True)
        return output, torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)

    expected = run()
    with opforge.accelerate(), opforge.backend("cpu"):
        assert_close(run(), expected)


@pytest.mark.parametrize("p", [0.0, 0.5])
@pytest.mark.parametrize(
    "bad",
    [
        {"key": R(2, 3, 7, 4)},
        {"key": R(2, 2, 7, 4), "value": R(2, 2, 7, 4)},
        {"value": R(2, 4, 7, 4).half()},
        {"attn_mask": R(9, 8)},
        {"attn_mask": R(9, 7).half()},
        {"attn_mask": R(9, 7).long()},
    ],
)
def test_bad_arguments_get_stocks_errors(bad, p):
    arguments = {"query": R(2, 4, 9, 4), "key": R(2, 4, 7, 4), "value": R(2, 4, 7, 4)} | bad
    with pytest.raises(RuntimeError) as stock:
        F.scaled_dot_product_attention(**arguments, dropout_p=p)
    with opforge.accelerate(), opforge.backend("cpu"), pytest.raises(RuntimeError) as ours:
        F.scaled_dot_product_attention(**arguments, dropout_p=p)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask(reentrant):
    def gradient(call):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        call(F.scaled_dot_product_attention, leaf, leaf, leaf, None, 0.3).sin().sum().backward()
        return leaf.grad, torch.get_rng_state()

    x = R(2, HEADS, 128, 8)
    with opforge.accelerate(), opforge.explain() as calls:
        expected = gradient(lambda function, *args: function(*args))
        assert_close(gradient(partial(checkpoint, use_reentrant=reentrant)), expected, x.dtype)
    assert ran(calls) == BOTH_PASSES


@sdpa_kernel(SDPBackend.MATH)
def test_the_result_is_no_view():
    x = R(HEADS, 128, 8)
    with opforge.accelerate(), opforge.explain() as calls:
        assert not F.scaled_dot_product_attention(x, x, x)._is_view()
    assert ran(calls)


@sdpa_kernel(SDPBackend.MATH)
def test_a_trace_holds_no_memory_of_the_pool():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    first, second = (R(HEADS, 128, 8, requires_grad=True) for _ in range(2))
    with opforge.accelerate():
        traced = make_fx(attend)(first)
    assert "opforge._attention" in traced.code and "sdp_choice" not in traced.code
    assert_close([traced(first), traced(second)], [attend(first), attend(second)])


def test_small_calls_stay_with_pytorch_and_large_ones_do_not():
    for length, backend in (2, "torch"), (512, "cpu"):
        x = R(2, HEADS, length, 8)
        with opforge.accelerate(), opforge.explain() as calls, torch.inference_mode():
            F.scaled_dot_product_attention(x, x, x)
        assert {call.backend for call in calls} == {backend}


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("shape", [(2, 1, 1, 7), (2, 1, 6, 1), (6, 7), (3, 1, 1), (), (2, 1, 6, 7)])
def test_a_broadcast_mask_is_not_expanded(shape, dim):
    def expect(bias, full):
        assert compact_bias(bias, full, dim)[0].values.numel() == math.prod(shape)

    full = torch.Size((2, 3, 6, 7))
    for bias in R(shape), R(shape).expand(full):
        assert recording.record(expect, bias, full).launches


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
