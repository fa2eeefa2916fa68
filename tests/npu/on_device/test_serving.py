"""Attention for serving, its caches, and the small operators, against formulas in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from calling import R, call, integers, on_cpu, on_npu, refuses
from helpers import assert_close, ran

import opforge

FUSED, HEADS = "npu_fused_infer_attention_score", {"num_heads": 4, "num_key_value_heads": 2}
CAUSAL = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
ARRANGED = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "NBSD": lambda x: x.transpose(0, 1),
}


def attended(query, key, value, queries, keys, hidden=None, bias=None, is_causal=False):
    """Of padded (B, N, S, D) tensors, at a scale of 0.3. Also returns the log-sum-exps."""
    output = torch.zeros(*query.shape[:3], value.shape[3] + 1, dtype=torch.float64)
    for at, (rows, columns) in enumerate(zip(queries, keys, strict=True)):
        own_key, own_value = (
            it[at, :, :columns].double().repeat_interleave(2, 0) for it in (key, value)
        )
        scores = 0.3 * query[at, :, :rows].double() @ own_key.mT
        scores += 0 if bias is None else bias[at, :, :rows, :columns]
        if hidden is not None:
            scores.masked_fill_(hidden[at, :, :rows, :columns], -math.inf)
        if is_causal:
            scores += torch.full((rows, columns), -math.inf).triu(1 + columns - rows)
        output[at, :, :rows] = torch.cat(
            [scores.softmax(2) @ own_value, scores.logsumexp(2, True)], 2
        )
    return output[..., :-1], output[..., -1:]


def packed(x, lengths):
    return torch.cat(
        [own[:, :length].transpose(0, 1) for own, length in zip(x, lengths, strict=True)]
    )


def paged(lengths, size, *tensors):
    """A table whose spare entries are wild, and (P, size, N, D) pools with NaN to spare."""
    count = -(-max(lengths) // size)
    table = torch.randperm(len(lengths) * count).view(-1, count).int()
    pools = [
        it.new_full(
            (table.numel(), size, it.shape[1], it.shape[3]),
            math.nan if it.is_floating_point() else 0,
        )
        for it in tensors
    ]
    for at, length in enumerate(lengths):
        for pool, each in zip(pools, tensors, strict=True):
            for row in range(length):
                pool[table[at, row // size], row % size] = each[at, :, row]
        table[at, -(-length // size) :] = -7 if at % 2 else 1 << 30
    return table, *pools


@pytest.mark.parametrize("layout", ["BSH", "BNSD", "BSND", "BNSD_BSND", "BSH_NBSD"])
def test_padded_batches(layout):
    tensors, queries, keys = (R(3, 4, 5, 8), R(3, 2, 9, 8), R(3, 2, 9, 6)), [5, 0, 3], [9, 4, 7]
    hidden, bias = R(3, 1, 5, 9) > 1, R(3, 4, 5, 9)
    hidden[..., 0] = False
    given, wanted = ARRANGED[layout.split("_")[0]], ARRANGED[layout.split("_")[-1]]
    options = HEADS | {
        "input_layout": layout,
        "actual_seq_lengths": queries,
        "actual_seq_lengths_kv": keys,
    }
    with opforge.explain() as calls:
        found = call(
            FUSED,
            *map(given, tensors),
            scale=0.3,
            atten_mask=hidden[:, 0],
            pse_shift=bias,
            softmax_lse_flag=True,
            **options,
        )
    output, logarithms = attended(*tensors, queries, keys, hidden, bias)
    assert_close(found, [wanted(output), logarithms])
    assert [each.backend for each in calls] == ["cpu"]
    found = call(
        FUSED, *map(given, tensors), scale=0.3, atten_mask=CAUSAL, sparse_mode=3, **options
    )
    assert_close(
        found, [wanted(attended(*tensors, queries, keys, is_causal=True)[0]), torch.empty(0)]
    )
    found = call(
        "npu_prompt_flash_attention",
        *map(given, tensors),
        scale_value=0.3,
        atten_mask=hidden,
        **options,
    )
    assert_close(
        found, wanted(attended(*tensors, queries, keys, hidden | CAUSAL[:5, :9].bool())[0])
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("pool", [None, lambda it: it.flatten(2), lambda it: it.transpose(1, 2)])
def test_packed_queries(pool, dtype):
    query, key, value = (
        each.to(dtype) for each in (R(3, 4, 40, 16), R(3, 2, 70, 16), R(3, 2, 70, 16))
    )
    queries, keys = [1, 40, 2], [33, 70, 16]
    options = HEADS | {
        "scale": 0.3,
        "atten_mask": CAUSAL,
        "sparse_mode": 3,
        "softmax_lse_flag": True,
    }
    options |= {"input_layout": "TND_NTD", "actual_seq_lengths": [1, 41, 43]}
    if pool:
        table, *others = paged(keys, 16, key, value)
        others = [pool(each) for each in others]
        options |= {"block_table": table, "block_size": 16, "actual_seq_lengths_kv": keys}
    else:
        others, options["actual_seq_lengths_kv"] = (
            [packed(key, keys), packed(value, keys)],
            [33, 103, 119],
        )
    expected = [
        packed(each, queries) for each in attended(query, key, value, queries, keys, is_causal=True)
    ]
    expected[0] = expected[0].transpose(0, 1)
    args = packed(query, queries), *others
    assert_close(found := call(FUSED, *args, **options), expected)
    args, options, out = on_npu((args, options, [torch.zeros_like(each) for each in found]))
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(*args, **options)
    torch_npu.npu_fused_infer_attention_score.out(*args, workspace=workspace, out=out, **options)
    assert_close(out, expected)


def test_one_query_with_int8_pages_and_with_rope():
    query, key, value, keys = R(2, 4, 1, 8), integers(2, 2, 20, 8), integers(2, 2, 20, 8), [20, 5]
    (scale, offset), ropes = R(2, 2, 1, 8) / 99, (R(2, 4, 1, 4), R(2, 2, 20, 4))
    table, *pools = paged(keys, 8, key, value, ropes[1])
    pools, hidden = (
        [each.transpose(1, 2) for each in pools],
        torch.arange(20) == torch.tensor([[3], [0]]),
    )
    options = HEADS | {"input_layout": "BNSD", "block_table": table, "block_size": 8}
    factors = {
        "key_antiquant_scale": scale,
        "key_antiquant_offset": offset,
        "value_antiquant_scale": scale,
    }
    found = call(
        FUSED,
        query,
        *pools[:2],
        query_rope=ropes[0],
        key_rope=pools[2],
        scale=0.3,
        actual_seq_lengths_kv=keys,
        **options,
        **factors,
    )
    key, value = (key + offset) * scale, value * scale
    assert_close(
        found[0],
        attended(
            torch.cat([query, ropes[0]], 3), torch.cat([key, ropes[1]], 3), value, [1, 1], keys
        )[0],
    )
    options["block_table"], *pools = paged(keys, 8, key, value)
    options |= {"scale_value": 0.3, "actual_seq_lengths": keys, "atten_mask": hidden}
    found = call(
        "npu_incre_flash_attention", query, *(each.flatten(2) for each in pools), **options
    )
    assert_close(found, attended(query, key, value, [1, 1], keys, hidden[:, None, None])[0])


def test_a_cache_is_written_and_read():
    query, key, value, keys = R(3, 4, 1, 8), R(3, 2, 11, 8), R(3, 2, 11, 4), [11, 4, 1]
    table, *expected = paged(keys, 4, key, value)
    slots = [table[at, row // 4] * 4 + row % 4 for at in range(3) for row in range(keys[at])]
    tokens = [F.pad(packed(each, keys), (0, 0, 0, 0, 0, 1)) for each in (key, value)]
    *tokens, slots = on_npu([*tokens, torch.tensor([*slots, -1])])
    pools = [torch.full_like(each, math.nan).npu() for each in expected]
    torch.ops.atb._npu_reshape_and_cache(*tokens, *pools, slots)
    assert_close(pools, expected)
    assert pools[0]._version == 1
    out = torch.empty(3, 4, 4).npu()
    with opforge.explain() as calls:
        torch_npu._npu_paged_attention(
            query[:, :, 0].npu(), *pools, 2, 4, 0.3, table.npu(), torch.tensor(keys).int(), out
        )
    assert ran(calls) == {"_npu_paged_attention"}
    assert_close(out, attended(query, key, value, [1] * 3, keys)[0][:, :, 0])
    in_runs = [each.flatten(2).unflatten(2, (-1, 2)).transpose(1, 2) for each in expected]
    for write, format in (
        (torch_npu.npu_scatter_pa_kv_cache, 2),
        (torch_npu._npu_reshape_and_cache, 29),
    ):
        pools = [
            torch_npu.npu_format_cast(torch.full(it.shape, math.nan).npu(), format)
            for it in in_runs
        ]
        write(*tokens, *pools, slots)
        assert_close(pools, in_runs)


def test_attention_within_packed_sequences():
    tensors, lengths, mask = (R(2, 4, 6, 8), R(2, 2, 6, 8), R(2, 2, 6, 8)), [6, 3], R(7, 7)
    tokens, out = [packed(each, lengths).npu() for each in tensors], torch.empty(9, 32).npu()
    torch_npu._npu_flash_attention(*tokens, mask.npu(), torch.tensor(lengths).int(), 0.3, 4, 2, out)
    assert_close(
        out,
        packed(
            attended(*tensors, lengths, lengths, bias=mask.expand(2, 1, 7, 7))[0], lengths
        ).flatten(1),
    )
    torch_npu._npu_flash_attention_unpad(
        *(it.flatten(1) for it in tokens), torch.tensor(lengths).npu(), 0.3, 4, 2, out
    )
    assert_close(out, packed(attended(*tensors, lengths, lengths)[0], lengths).flatten(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_mask_of_ones_hides_in_bfloat16_and_is_added_in_float16(dtype):
    tensors = [R(1, heads, 6, 8).to(dtype) for heads in (4, 2, 2)]
    tokens = [packed(tensor, [6]) for tensor in tensors]
    mask = torch.ones(8, 8, dtype=dtype).triu(1)
    others = torch.tensor([6]).int(), 0.3, 4, 2
    out = torch.empty_like(tokens[0]).npu()
    torch_npu._npu_flash_attention(*on_npu([*tokens, mask]), *others, out)
    effect = {"is_causal": True} if dtype is torch.bfloat16 else {"bias": mask[None, None]}
    assert_close(out, packed(attended(*tensors, [6], [6], **effect)[0], [6]))
    if dtype is torch.bfloat16:
        refuses("_npu_flash_attention", "mask", *tokens, (1 - mask).log(), *others, tokens[0])


@pytest.mark.parametrize("mode", [2, 3, 4])
@pytest.mark.parametrize("name", [FUSED, "npu_prompt_flash_attention"])
def test_several_queries_need_a_mask_in_a_causal_mode(name, mode):
    x = R(2, 3, 8)
    refuses(name, "atten_mask", x, x, x, sparse_mode=mode)
    totals = {"actual_seq_lengths": [2], "actual_seq_lengths_kv": [2]}
    refuses(
        name, "atten_mask", x, x, x, sparse_mode=mode, num_heads=3, input_layout="TND", **totals
    )
    assert_close(call(name, x[:, :1], x, x, sparse_mode=mode), call(name, x[:, :1], x, x))


def test_lengths_that_are_not_read():
    query, key, value = R(2, 4, 3, 8), R(2, 2, 9, 8), R(2, 2, 9, 8)
    options = HEADS | {"input_layout": "BNSD", "scale": 0.3, "actual_seq_lengths_kv": [9, 4, 99]}
    found = call(FUSED, query, key, value, actual_seq_lengths=[3, 2, 99], **options)
    assert_close(found[0], attended(query, key, value, [3, 2], [9, 4])[0])
    found = call(FUSED, query[:, :, :1], key, value, actual_seq_lengths=[0, 7], **options)
    assert_close(found[0], attended(query[:, :, :1], key, value, [1, 1], [9, 4])[0])
    x = R(3, 2, 8)
    refuses(FUSED, "actual_seq_lengths", x, x, x, actual_seq_lengths=[2, 2])


def test_attention_without_sequences():
    x, pool = R(0, 1, 8), R(3, 4, 8)
    no_lengths = {"actual_seq_lengths": [], "actual_seq_lengths_kv": []}
    pages = {"block_table": torch.zeros(0, 2).int(), "block_size": 4}
    totals = {"actual_seq_qlen": [], "actual_seq_kvlen": []}
    for found in (
        call(FUSED, x, x, x, atten_mask=torch.zeros(0, 1, 1).bool())[0],
        call(FUSED, x, x, x, input_layout="TND", **no_lengths)[0],
        call(FUSED, x, pool, pool, input_layout="TND", **no_lengths, **pages)[0],
        call("npu_incre_flash_attention", x, pool, pool, actual_seq_lengths=[], **pages),
        torch_npu.npu_fusion_attention(*on_npu([x] * 3), 1, "TND", **totals)[0],
    ):
        assert found.shape == x.shape


def test_pages_and_slots_out_of_range():
    pool, token, table, lengths = (
        R(3, 4, 2, 8),
        R(1, 2, 8),
        torch.tensor([[0, 3]]),
        torch.tensor([5]),
    )
    for argument, own, length in (
        ("block_table", table, 5),
        ("block_table", -table, 5),
        ("context_lens", table, 9),
    ):
        refuses(
            "_npu_paged_attention",
            argument,
            token,
            pool,
            pool,
            2,
            2,
            1.0,
            own,
            torch.tensor([length]),
            token,
        )
    options = {
        "num_heads": 2,
        "block_table": table,
        "block_size": 4,
        "input_layout": "TND",
        "actual_seq_lengths": [1],
    }
    for argument, bad in (
        ("block_table", {}),
        ("actual_seq_lengths_kv", {"actual_seq_lengths_kv": [9]}),
        ("actual_seq_lengths", {"actual_seq_lengths": [2]}),
        ("block_size", {"block_size": 8}),
        ("sparse_mode", {"sparse_mode": 9}),
        ("kv_padding_size", {"kv_padding_size": lengths}),
    ):
        refuses(
            FUSED,
            argument,
            token,
            *[pool.flatten(2)] * 2,
            **options | {"actual_seq_lengths_kv": [5]} | bad,
        )
    refuses("_npu_reshape_and_cache", "slot_indices", token, token, pool, pool, torch.tensor([12]))
    refuses(
        "_npu_reshape_and_cache", "value_cache", token, token, pool, pool.half(), torch.tensor([0])
    )
    refuses(
        "npu_scatter_pa_kv_cache",
        "slot_mapping",
        token,
        token,
        pool,
        pool,
        torch.tensor([12]),
        cache_mode="Norm",
    )
    refuses("_npu_flash_attention_unpad", "seq_len", token, token, token, lengths, 1.0, 2, 2, token)
    for index in -1, 4:
        refuses(
            "npu_scatter_nd_update_",
            "indices",
            pool,
            torch.tensor([[0, 0], [1, index]]),
            R(2, 2, 8),
        )


def test_scatter_nd():
    x, indices = (
        torch.zeros(2, 3, 2, dtype=torch.int8),
        torch.tensor([[1, 2], [0, 0]], dtype=torch.int32),
    )
    updates, own = torch.tensor([[1, 2], [3, 4]], dtype=torch.int8), x.npu()
    assert torch_npu.npu_scatter_nd_update_(own, indices.npu(), updates.npu()) is own
    for found in own, call("npu_scatter_nd_update", x, indices, updates):
        assert found.flatten().tolist() == [3, 4, *[0] * 8, 1, 2]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_gradient_of_one_block_of_a_ring(backend):
    leaves = [
        each.double().requires_grad_() for each in (R(2, 4, 5, 8), R(2, 2, 12, 8), R(2, 2, 12, 8))
    ]
    grad = R(2, 4, 5, 8)
    expected = torch.autograd.grad(attended(*leaves, [5] * 2, [12] * 2)[0], leaves, grad.double())
    query, key, value = (each.detach().float() for each in leaves)
    output, peak, total, *_ = on_cpu(
        torch_npu.npu_fusion_attention(*on_npu((query, key, value)), 4, "BNSD", scale=0.3)
    )
    options = {
        "softmax_max": peak,
        "softmax_sum": total,
        "attention_in": output,
        "scale_value": 0.3,
    }
    with opforge.backend(backend):
        parts = [
            call("npu_fusion_attention_grad", query, *block, grad, 4, "BNSD", **options)
            for block in zip(key.split(7, 2), value.split(7, 2), strict=True)
        ]
    by_query, *by_keys, by_pse, by_sink = zip(*parts, strict=True)
    assert_close([sum(by_query), *(torch.cat(each, 2) for each in by_keys)], expected)
    assert by_pse[0].shape == by_sink[0].shape == (0,)


@pytest.mark.parametrize(("layout", "softmax_layout"), [("BSND", ""), ("TND", ""), ("TND", "TND")])
def test_the_gradient_replays_dropout(layout, softmax_layout):
    shape, options = (
        (2, 5, 2, 8)[layout == "TND" :],
        {"keep_prob": 0.7, "softmax_layout": softmax_layout},
    )
    leaves = {name: R(shape) for name in ("query", "key", "value")} | {"sink": R(2)}
    if layout == "TND":
        options |= {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [3, 5]}
    else:
        leaves["pse"] = R(1, 2, 5, 5)
    leaves, grad = (
        {name: each.npu().requires_grad_() for name, each in leaves.items()},
        R(shape).npu(),
    )
    options |= leaves | {"head_num": 2, "input_layout": layout}
    output, peak, total, _, seed, offset, _ = torch_npu.npu_fusion_attention(scale=0.3, **options)
    results = {
        "softmax_max": peak,
        "softmax_sum": total,
        "attention_in": output,
        "seed": seed,
        "offset": offset,
    }
    found = torch_npu.npu_fusion_attention_grad(dy=grad, scale_value=0.3, **results, **options)
    expected = torch.autograd.grad(output, [*leaves.values()], grad)
    assert_close([*found[:3], found[4], found[3]][: len(expected)], expected)


def turned(x, cos, sin, is_interleaved):
    """`cos` and `sin` have a value for each pair."""
    x, count = x.double().clone(), cos.shape[-1]
    first, second = (
        (x[..., : 2 * count : 2], x[..., 1 : 2 * count : 2])
        if is_interleaved
        else (x[..., :count], x[..., count : 2 * count])
    )
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin
    return x


def test_rotary_variants():
    query, key, (cos, sin) = R(1, 3, 4, 8), R(1, 3, 2, 8), R(2, 1, 3, 1, 4)
    tables, given = [torch.cat([each, each], 3) for each in (cos, sin)], on_npu([query, key])
    results = torch_npu.npu_apply_rotary_pos_emb(*given, *on_npu(tables))
    assert_close([*results, *given], [turned(each, cos, sin, False) for each in (query, key)] * 2)
    expected = turned(query, cos, sin, True)
    assert_close(
        call("npu_interleave_rope", query, *tables),
        torch.cat([expected[..., ::2], expected[..., 1::2]], 3),
    )
    refuses("npu_apply_rotary_pos_emb", "key", query, key[..., :6], *tables)


@pytest.mark.parametrize("mode", ["half", "interleaved"])
def test_rotary_from_a_cache(mode):
    cache, positions, tensors = R(9, 12), torch.randint(9, (3, 5)), [R(5, 32), R(5, 16)]

    def expected(owners):
        cos, sin = (cache[positions[owners].T, torch.arange(6) + half][:, None] for half in (0, 6))
        return [
            turned(each.view(5, -1, 16), cos, sin, mode != "half").flatten(1) for each in tensors
        ]

    for cache_mode, owners in ("default", [0, 0, 0, 0, 1, 2]), ("interleave", [0, 1, 2, 0, 0, 0]):
        options = {"mrope_section": [4, 1, 1], "rotary_mode": mode, "cache_mode": cache_mode}
        assert_close(call("npu_mrope", positions, *tensors, cache, 16, **options), expected(owners))
    given = on_npu(tensors)
    torch_npu._npu_rotary_embedding(positions[0].npu(), *given, 16, cache.npu(), mode == "half")
    assert_close(given, expected([0] * 6))
    refuses("_npu_rotary_embedding", "positions", positions[0] + 9, *tensors, 16, cache, True)
    refuses(
        "npu_mrope",
        "cache_mode only support default or interleave",
        positions,
        *tensors,
        cache,
        16,
        cache_mode="x",
    )


def test_small_operators():
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]] * 3).log()
    found = call("npu_top_k_top_p", logits, torch.tensor([1.0, 0.75, 0.0]), torch.tensor([2, 4, 3]))
    assert torch.equal(
        found, logits.where(torch.tensor([[0, 1, 0, 1], [0, 1, 1, 1], [0, 1, 0, 0]]) > 0, -math.inf)
    )
    refuses("npu_top_k_top_p", "k", logits, None, torch.tensor([1, 5, 1]))
    x = 9 * R(4, 3)
    for interleaved, (a, b) in (True, (x[::2], x[1::2])), (False, x.chunk(2)):
        a = a.double().clamp(max=7)
        assert_close(
            call("npu_clipped_swiglu", x, dim=0, interleaved=interleaved),
            a * (1.702 * a).sigmoid() * (b.clamp(-7, 7) + 1),
        )
    assert_close([call("npu_silu", x), torch_npu.npu_silu_(x.npu())], [F.silu(x.double())] * 2)
    assert call("npu_prefetch", x.clone().requires_grad_(), None, 1 << 20) is None
    signs = call("npu_sign_bits_pack", torch.tensor([0.0, -1, 2, -3, -4, -5, -6, 7, -8, 9]), 2)
    assert signs.dtype is torch.uint8 and signs.tolist() == [[0b10000101], [0b10]]
    assert call("npu_sign_bits_unpack", signs[1], 2, torch.float16).tolist() == [
        [-1, 1, -1, -1],
        [-1] * 4,
    ]
    left, right = R(5, 2, 3), R(2, 3, 4)
    assert_close(
        call("npu_transpose_batchmatmul", left, right, perm_x1=[1, 0, 2], perm_y=[1, 0, 2]),
        torch.einsum("mbk,bkn->mbn", left.double(), right.double()),
    )


@pytest.mark.parametrize(("nesterov", "power"), itertools.product([False, True], [0.9, 1.0]))
def test_adam(nesterov, power):
    var, m, v, grad = (start := torch.rand(4, 5)).double()
    state = start[:3].npu()
    torch_npu.npu_apply_adam(
        power, 0.99, 0.1, 0.9, 0.99, 1e-8, start[3].npu(), False, nesterov, out=state.unbind()
    )
    m, v = 0.9 * m + 0.1 * grad, 0.99 * v + 0.01 * grad**2
    step = 0.1 * 0.1 * (0.9 * m + 0.1 * grad if nesterov else m) / (v.sqrt() + 1e-8) / (1 - power)
    assert_close(state, torch.stack([var - step, m, v]))


@pytest.mark.parametrize("keys", [[0, 0], [0, 3]])
def test_a_sequence_without_keys(keys):
    x = R(2, 3, 8)
    output, logarithms = call(FUSED, x, x, x, actual_seq_lengths_kv=keys, softmax_lse_flag=True)
    assert not output[0].any() and logarithms[0].isneginf().all()


def test_a_graph_never_guesses_the_format_of_a_pool():
    write = torch.compile(torch_npu._npu_reshape_and_cache, backend="aot_eager", fullgraph=True)
    for heads in 2, 16:
        token, slot = R(1, heads, 16).npu(), torch.tensor([1]).npu()
        pools = [torch_npu.npu_format_cast(torch.zeros(1, heads, 16, 16).npu(), 29) for _ in "kv"]
        if heads == 2:
            write(token, token, *pools, slot)
            assert torch.equal(pools[0][:, :, 1], token)
        else:
            with pytest.raises(RuntimeError, match="shows its format"):
                write(token, token, *pools, slot)
