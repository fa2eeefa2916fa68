"""The operators of a mixture of experts, against loops in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from calling import R, assert_rounded, call, int4, integers, on_npu, refuses
from helpers import assert_close, ran

import opforge

GMM, SIZES, K, N = "npu_grouped_matmul", [3, 0, 20, 1], 32, 24
OWNERS = torch.arange(4).repeat_interleave(torch.tensor(SIZES))
JOINED = {"group_list": torch.tensor(SIZES), "group_list_type": 1, "group_type": 0, "split_item": 2}


def by_rows(x, weight):
    return torch.einsum("mk,mkn->mn", x.double(), weight.double()[OWNERS])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("split_item", [0, 3])
@pytest.mark.parametrize(("splits_x", "splits_weight"), itertools.product([False, True], repeat=2))
def test_rows_in_every_form(splits_x, splits_weight, split_item, dtype):
    x, weight, bias = R(24, K).to(dtype), R(4, K, N).to(dtype), R(4, N)
    expected = by_rows(x, weight) + bias[OWNERS]
    lists = [*x.split(SIZES)] if splits_x else [x], [*weight] if splits_weight else [weight]
    options = {
        "bias": [*bias] if splits_weight else [bias],
        "group_type": 0,
        "split_item": split_item,
    }
    totals, pairs = [3, 3, 23, 24], [[0, 3], [2, 20], [3, 1], [1, 0]]
    forms = [(torch.tensor(totals), 0), (totals, 0), (torch.tensor(SIZES), 1)]
    for group_list, kind in [*forms, (None, 0) if splits_x else (torch.tensor(pairs), 2)]:
        is_traced = split_item == 3 or splits_x
        with opforge.explain() as calls:
            found = call(
                GMM,
                *lists,
                group_list=group_list,
                group_list_type=kind,
                is_traced=is_traced,
                **options,
            )
        assert ran(calls) == {"grouped_mm"} and (splits_weight or len(calls) == 1)
        assert found[0].dtype is dtype and len(found) == (1 if split_item else 4)
        assert_close(torch.cat(found), expected)
        assert split_item or kind == 2 or [len(each) for each in found] == SIZES


@pytest.mark.parametrize("group_list", [None, [2, 2, 7], torch.tensor([2, 2, 7])])
def test_rows_in_lists_of_different_depths(group_list):
    shapes = (2, 16), (0, 16), (5, 64)
    x = [integers(*shape) for shape in shapes]
    weight = [integers(depth, N) for _, depth in shapes]
    sums = torch.cat(
        [left.double() @ right.double() for left, right in zip(x, weight, strict=True)]
    )
    owners, bias, scale, by_token = [0, 0, 2, 2, 2, 2, 2], R(3, N), R(3, N) / 99, R(7)
    options = {"group_list": group_list, "group_type": 0, "split_item": 2, "bias": [bias]}
    floats = [[tensor.float() for tensor in tensors] for tensors in (x, weight)]
    assert_close(call(GMM, *floats, **options), [sums + bias[owners]])
    scales = {"scale": [*scale], "per_token_scale": [by_token], "output_dtype": torch.bfloat16}
    expected = sums * scale[owners] * by_token[:, None] + bias[owners]
    assert_close(call(GMM, x, weight, **options, **scales), [expected])
    floats[1][0] = floats[1][0][:, :3]
    found = call(GMM, *floats, group_list=group_list, group_type=0)
    assert_close(found, [sums[:2, :3], sums[:0], sums[2:]])
    refuses(GMM, "weight", *floats, group_list=group_list, group_type=0, split_item=2)


def test_no_groups():
    nothing = torch.zeros(0, dtype=torch.int64)
    (found,) = call(GMM, [R(0, K)], [R(0, K, N)], **JOINED | {"group_list": nothing})
    assert found.shape == (0, N)
    pairs = {"group_list": nothing.view(0, 2), "group_list_type": 2}
    (found,) = call(GMM, [R(2, K)], [R(K, N)] * 3, **JOINED | pairs)
    assert torch.equal(found, torch.zeros(2, N))


def test_groups_in_any_order_and_spare_rows():
    x, weight, bias = R(7, K), R(3, K, N), R(3, N)
    options = JOINED | {"group_list": torch.tensor([[2, 4], [0, 1], [0, 0]]), "group_list_type": 2}
    (found,) = call(GMM, [x], [weight], bias=[bias], **options)
    expected = x[:4] @ weight[2] + bias[2], x[4:5] @ weight[0] + bias[0], torch.zeros(2, N)
    assert_close(found, torch.cat(expected))
    (found,) = call(
        GMM, [x], [weight], bias=[bias], **JOINED | {"group_list": torch.tensor([1, 0, 4])}
    )
    assert found[:5].all() and not found[5:].any()


@pytest.mark.parametrize(
    ("act_type", "function"),
    [
        (1, F.relu),
        (2, lambda x: F.gelu(x, approximate="tanh")),
        (4, lambda x: x * (1.702 * x).sigmoid()),
        (5, F.silu),
    ],
)
def test_pairs_of_lists(act_type, function):
    x, weight, bias = [R(2, 3, 5), R(4, 9)], [R(5, 7), R(9, 2)], [R(7), R(2)]
    found = call(GMM, x, weight, bias=bias, group_type=-1, act_type=act_type)
    assert_close(
        found,
        [function(a.double() @ b.double() + c) for a, b, c in zip(x, weight, bias, strict=True)],
    )


def test_a_layer_trains_as_projects_write_it():
    class Experts(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return torch_npu.npu_grouped_matmul([x], [weight], **on_npu(JOINED))[0]

        @staticmethod
        def backward(ctx, grad):
            (x, weight), options = ctx.saved_tensors, on_npu(JOINED)
            (grad_x,) = torch_npu.npu_grouped_matmul([grad], [weight.mT], **options)
            return grad_x, *torch_npu.npu_grouped_matmul(
                [x.T], [grad], **options | {"group_type": 2}
            )

    experts, leaves = OWNERS[torch.randperm(24)].view(12, 2), [R(12, K), R(4, K, N), R(12, 2)]
    x, weight, probs = ours = [each.npu().requires_grad_() for each in leaves]
    with opforge.explain() as calls:
        rows, places = torch_npu.npu_moe_token_permute(x, experts.npu())
        found = torch_npu.npu_moe_token_unpermute(Experts.apply(rows, weight), places, probs)
        grads = torch.autograd.grad(found.square().sum(), ours)
    assert not ran(calls, "reference") and "npu_moe_token_unpermute_backward" in ran(calls)
    x, weight, probs = exact = [each.double().requires_grad_() for each in leaves]
    expected = torch.einsum("th,tkhn,tk->tn", x, weight[experts], probs)
    assert_close([found, *grads], [expected, *torch.autograd.grad(expected.square().sum(), exact)])
    with pytest.raises(NotImplementedError, match="no derivative"):
        torch_npu.npu_grouped_matmul([rows], [ours[1]], **on_npu(JOINED))[0].sum().backward()


def test_quantised_groups():
    x, weight, scale, by_token = integers(24, K), integers(4, K, N), R(4, N) / 99, R(24)
    bias = torch.randint(-999, 999, (4, N), dtype=torch.int32)
    sums = by_rows(x, weight) + bias[OWNERS]
    options = JOINED | {"bias": [bias], "scale": [scale]}
    assert torch.equal(call(GMM, [x], [weight], output_dtype=torch.int32, **options)[0], sums.int())
    assert_rounded(call(GMM, [x], [weight], **options)[0], sums * scale[OWNERS])
    found = call(
        GMM, [x], [weight], per_token_scale=[by_token], output_dtype=torch.bfloat16, **options
    )
    assert_close(found[0], sums * scale[OWNERS] * by_token[:, None])
    x, small = R(24, K).half(), integers(4, K, N, bits=4)
    for shape, given in ((4, N), small), ((4, 2, N), int4(small)), ((4, N), int4(small.mT).mT):
        scale, offset = R(2, *shape).half()
        wide = [
            it.double().view(4, -1, N).repeat_interleave(K * N // it[0].numel(), 1)
            for it in (scale, offset)
        ]
        found = call(
            GMM, [x], [given], antiquant_scale=[scale], antiquant_offset=[offset], **JOINED
        )
        assert_close(found[0], by_rows(x, (small + wide[1]) * wide[0]))


@pytest.mark.parametrize(
    ("argument", "bad"),
    [
        ("group_list", {"group_list": torch.tensor([3, 0, 20, 2])}),
        ("group_list", {"group_list": torch.tensor([3, -1, 20, 1])}),
        ("group_list", {"group_list": torch.tensor([3, 2, 23, 24]), "group_list_type": 0}),
        ("group_list", {"group_list": torch.tensor([[4, 24]]), "group_list_type": 2}),
        ("group_list", {"group_list": torch.tensor([3, 21])}),
        ("group_list", {"group_list": torch.tensor(SIZES).int()}),
        ("group_list", {"group_list": None}),
        ("Requires manual passing group_type", {"group_type": None}),
        ("The group type must be", {"group_type": 1}),
        ("x", {"x": []}),
        ("weight", {"weight": [R(4, K + 1, N)]}),
        ("weight", {"weight": [R(4, K, N).half()]}),
        ("bias", {"bias": [R(3, N)]}),
        ("scale", {"scale": [R(4, N)]}),
        ("antiquant_scale", {"weight": [integers(4, K, N)]}),
        ("act_type", {"act_type": 3}),
        ("activation_input", {"activation_input": [R(1)]}),
        ("x_dtype", {"x_dtype": torch_npu.hifloat8}),
    ],
)
def test_grouped_mistakes(argument, bad):
    refuses(GMM, argument, **{"x": [R(24, K)], "weight": [R(4, K, N)]} | JOINED | bad)


@pytest.mark.parametrize(
    ("limit", "kept"), [(None, 10), (0, 10), (4, 4), (99, 10), (-3, 7), (-99, 0)]
)
@pytest.mark.parametrize("shift", [0, -2, 1 << 20])
def test_permute(limit, kept, shift):
    x, experts = R(5, 3).half(), torch.randint(4, (5, 2), dtype=torch.int32) + shift
    order = sorted(range(10), key=experts.flatten().tolist().__getitem__)
    rows, places = call("npu_moe_token_permute", x, experts, limit)
    assert torch.equal(rows, x[[at // 2 for at in order[:kept]]])
    assert places.dtype is torch.int32 and places.tolist() == [order.index(at) for at in range(10)]
    probs = R(5, 2)
    expected = x.double() * (probs * (places.view(5, 2) < kept)).sum(1, keepdim=True)
    assert_close(
        call("npu_moe_token_unpermute", rows, places, probs, restore_shape=[5, 3]), expected
    )


def test_unpermute_takes_repeated_rows_and_has_every_derivative():
    rows, probs = (each.double().npu().requires_grad_() for each in (R(4, 3), R(3, 2)))
    places = torch.tensor([1, 1, 0, 9, 3, 1]).npu()

    def function(rows, probs):
        return torch_npu.npu_moe_token_unpermute(rows, places, probs)

    assert torch.autograd.gradcheck(function, (rows, probs))
    assert torch.autograd.gradgradcheck(function, (rows, probs))
    narrow = rows.detach().float().requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        torch_npu.npu_moe_token_unpermute(narrow, places).sum().backward()
    assert narrow.grad[:, 0].tolist() == [1, 3, 0, 1] and not any(
        it.is_floating_point() for it in saved
    )
    refuses("npu_moe_token_unpermute", "sorted_indices", R(2, 3), torch.tensor([0, -1]))
    refuses("npu_moe_token_unpermute", "probs", R(2, 3), torch.tensor([0, 1]), R(3, 1))
    refuses("npu_moe_token_permute", "padded_mode", R(2, 3), torch.tensor([0, 1]), padded_mode=True)


def test_a_layer_compiles():
    def layer(x, weight, experts):
        rows, places = torch_npu.npu_moe_token_permute(x, experts)
        sizes = torch.histc(experts, 4, 0, 3)
        (rows,) = torch_npu.npu_grouped_matmul([rows], [weight], **JOINED | {"group_list": sizes})
        return torch_npu.npu_moe_token_unpermute(rows, places)

    args = on_npu((R(24, K), R(4, K, N), OWNERS))
    assert_close(torch.compile(layer, fullgraph=True)(*args), by_rows(args[0].cpu(), args[1].cpu()))


V2, IDS = (
    "npu_moe_init_routing_v2",
    torch.tensor([[3, 0], [1, 3], [4, 1], [3, 5]], dtype=torch.int32),
)


def test_routing_over_a_range():
    x, scale, order = R(4, 6), R(4), [2, 5, 0, 3, 6]
    options = {"expert_num": 6, "active_expert_range": [1, 4], "expert_tokens_num_flag": True}
    for kind, counted in enumerate([[2, 2, 5], [2, 0, 3], [[1, 2], [3, 3], *[[0, 0]] * 4]]):
        rows, places, counts, scales = call(
            V2, x, IDS, scale=scale, expert_tokens_num_type=kind, **options
        )
        assert counts.dtype is torch.int64 and counts.tolist() == counted
    tokens = [at // 2 for at in order]
    assert torch.equal(rows, F.pad(x[tokens], (0, 0, 0, 3))) and torch.equal(
        scales[:5], scale[tokens]
    )
    assert places.dtype is torch.int32 and places.tolist() == [2, -1, 0, 3, -1, 1, 4, -1]
    rows, places, *_ = call(V2, x, IDS, row_idx_type=1, active_num=3, **options)
    assert torch.equal(rows, x[tokens[:3]]) and places.tolist() == [*order, 4, 7, 1]
    rows = call(
        V2, x, IDS, quant_mode=0, scale=torch.tensor([70.0]), offset=torch.ones(1), **options
    )[0]
    assert_rounded(rows[:5], x[tokens].double() * 70 + 1)
    rows, _, _, scales = call(V2, x, IDS, quant_mode=1, scale=(smooth := R(3, 6)), **options)
    values = x[tokens].double() * smooth[[0, 0, 2, 2, 2]]
    assert_close(scales[:5], values.abs().amax(1) / 127)
    assert_rounded(rows[:5], values / scales[:5, None])
    refuses(V2, "active_expert_range", x, IDS, **options | {"expert_num": 3})


@pytest.mark.parametrize("quant_mode", [-1, 0, 1])
def test_routing_without_tokens(quant_mode):
    options = {"expert_num": 3, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, places, counts, scales = call(
        V2, R(0, 6), IDS[:0], scale=R(0), quant_mode=quant_mode, **options
    )
    assert (rows.shape, places.shape, scales.shape) == ((0, 6), (0,), (0,))
    assert rows.dtype is (torch.float32 if quant_mode < 0 else torch.int8)
    assert counts.tolist() == [0, 0, 0]


def test_routing_with_a_capacity():
    x = R(4, 6)
    rows, places, counts, scales = call(
        V2, x, IDS, expert_num=6, drop_pad_mode=1, expert_capacity=2
    )
    padded = F.pad(x, (0, 0, 0, 1))
    assert torch.equal(rows, padded[torch.tensor([[0, 4], [1, 2], [4, 4], [0, 1], [2, 4], [3, 4]])])
    assert places.tolist() == [6, 0, 2, 7, 8, 3, -1, 10] and counts.tolist() == [1, 2, 0, 3, 1, 1]
    assert scales.shape == (12,)
    weights, skip = R(4, 2), R(4, 6)
    found = call("npu_moe_finalize_routing", rows, skip, None, None, weights, places, None, 3)
    assert_close(
        found, skip + x.double() * (weights * (places.view(4, 2) >= 0)).sum(1, keepdim=True)
    )


def test_the_older_routing():
    logits, x, bias = R(5, 4).round(), R(5, 6), R(4, 6)
    shares, ids, row_idx = call("npu_moe_gating_top_k_softmax", logits, None, 2)
    assert ids.tolist() == [
        sorted(range(4), key=lambda at: -row[at])[:2] for row in logits.tolist()
    ]
    assert_close(shares, logits.double().softmax(1).gather(1, ids.long()))
    assert row_idx.tolist() == [[at, 5 + at] for at in range(5)]
    marked = call("npu_moe_gating_top_k_softmax", logits[None], torch.arange(5)[None] == 1, 2)[1]
    assert marked[0, 1].tolist() == [4, 4] and torch.equal(marked[0, 2:], ids[2:])
    rows, places, experts = call("npu_moe_init_routing", x, row_idx, ids, 5)
    assert experts.tolist() == sorted(ids.flatten().tolist())
    totals = call("npu_moe_compute_expert_tokens", experts, 4)
    assert totals.dtype is torch.int32 and totals.tolist() == [(ids <= at).sum() for at in range(4)]
    args = [rows * experts[:, None], x, x, bias, shares, places, ids]
    terms = shares[..., None].double() * (x[:, None] * ids[..., None] + bias[ids])
    assert_close(call("npu_moe_finalize_routing", *args), 2 * x + terms.sum(1))
    refuses("npu_moe_finalize_routing", "expanded_src_to_dst_row", *args[:5], places + 1, ids)
    refuses("npu_moe_finalize_routing", "export_for_source_row", *args[:6], ids + 4)
    refuses("npu_moe_init_routing", "row_idx", x, row_idx + 1, ids, 5)


@pytest.mark.parametrize(("norm_type", "mode"), itertools.product([0, 1], repeat=2))
def test_gating_by_groups(norm_type, mode):
    x, bias = R(9, 12), R(12) / 9
    options = {"k_group": 2, "group_count": 3, "group_select_mode": mode, "norm_type": norm_type}
    options |= {"bias": bias, "routed_scaling_factor": 2.5, "out_flag": True}
    weights, ids, scores = call("npu_moe_gating_top_k", x, 3, **options)
    leaf = x.double().requires_grad_()
    exact = leaf.sigmoid() if norm_type else leaf.softmax(1)
    for row, found in zip((exact + bias).tolist(), ids.tolist(), strict=True):
        worst = min(range(3), key=lambda at: sum(sorted(row[4 * at : 4 * at + 4])[-1 - mode :]))
        assert (
            found
            == sorted((at for at in range(12) if at // 4 != worst), key=lambda at: -row[at])[:3]
        )
    chosen = exact.gather(1, ids.long())
    expected = 2.5 * (chosen / chosen.sum(1, keepdim=True) if norm_type else chosen)
    x = x.npu().requires_grad_()
    (grad,) = torch.autograd.grad(
        torch_npu.npu_moe_gating_top_k(x, 3, **on_npu(options))[0].square().sum(), x
    )
    assert_close(
        [weights, scores, grad],
        [expected, exact, *torch.autograd.grad(expected.square().sum(), leaf)],
    )


def test_a_spare_rows_scale_may_be_anything():
    scales = {"scale": [torch.ones(1, 2)], "per_token_scale": [torch.tensor([1, torch.nan])]}
    options = JOINED | scales | {"group_list": torch.tensor([1]), "output_dtype": torch.float16}
    (found,) = call(GMM, [torch.ones(2, 2).char()], [torch.ones(1, 2, 2).char()], **options)
    assert found.tolist() == [[2, 2], [0, 0]]


def test_one_graph_serves_any_number_of_tokens():
    def layer(x, logits, weight, codes, scale):
        shares, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, None, 2)
        sizes = torch_npu.npu_moe_init_routing_v2(
            x, experts, expert_num=4, expert_tokens_num_type=1
        )[2]
        rows, places = torch_npu.npu_moe_token_permute(x, experts)
        (rows,) = torch_npu.npu_grouped_matmul([rows], [weight], **JOINED | {"group_list": sizes})
        x = torch_npu.npu_moe_token_unpermute(rows, places, shares)
        x, by_token = torch_npu.npu_dynamic_quant(
            torch_npu.npu_weight_quant_batchmatmul(x, codes, scale)
        )
        return torch_npu.npu_quant_matmul(
            x, codes, scale, pertoken_scale=by_token, output_dtype=torch.bfloat16
        )

    graphs = []
    run = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    for tokens in 5, 6, 7:
        args = on_npu((R(tokens, K), R(tokens, 4), R(4, K, N), integers(N, N), R(N)))
        assert torch.equal(run(*args), layer(*args))
    assert len(graphs) == 1
