"""Choosing experts, and taking tokens to them and back."""

import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ...ops.rows import _experts
from . import codes
from .declaring import FLOAT, INDEX, INT8, check_tensor, device_operator, require

_BEYOND = 1 << 62  # larger than the index of any expert


@device_operator(
    """npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,
    bool padded_mode=False) -> (Tensor, Tensor)""",
    is_composite=True,
)
def token_permute(
    tokens: Annotated[Tensor, (*FLOAT, *INT8), "T H"],
    indices: Annotated[Tensor, INDEX, "T K", "T"],
    num_out_tokens: int | None,
) -> tuple[Tensor, Tensor]:
    """Copies each token for each of its experts, sorted by expert, and gives the row at which each
    copy landed. It is differentiable.
    """
    count = indices.numel()
    limit = num_out_tokens or count
    kept = torch.sym_min(limit, count) if limit >= 0 else torch.sym_max(count + limit, 0)
    return _experts.permute(tokens, indices if indices.dim() == 2 else indices[:, None], kept)


@device_operator(
    """npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,
    bool padded_mode=False, int[]? restore_shape=None) -> Tensor""",
    is_composite=True,
    ignored="restore_shape",
)
def token_unpermute(
    permuted_tokens: Annotated[Tensor, FLOAT, "R H"],
    sorted_indices: Annotated[Tensor, INDEX, "C"],
    probs: Annotated[Tensor | None, FLOAT, "T K"],
) -> Tensor:
    """Sums each token's rows, weighted by `probs`, and is differentiable in both. An index past the
    last row adds nothing, and a negative one raises.
    """
    count = sorted_indices.shape[0]
    require(probs is None or probs.numel() == count, "probs", f"have {count} elements", probs)
    if sorted_indices.dtype is torch.int64:
        sorted_indices = sorted_indices.clamp(-(1 << 31), (1 << 31) - 1).int()
    places = sorted_indices.reshape((count, 1) if probs is None else probs.shape)
    return _experts.unpermute(permuted_tokens, places, probs)


def _counted(totals: Tensor, kind: int, low: int, experts: int) -> Tensor:
    """Returns the experts' rows as running totals (0), counts (1) or (expert, count) pairs (2)."""
    counts = totals.diff(prepend=totals.new_zeros(1))
    if kind < 2:
        return counts if kind else totals
    order = (counts == 0).argsort(stable=True)
    pairs = torch.stack((order + low, counts[order]), 1) * (counts[order, None] > 0)
    return F.pad(pairs, (0, 0, 0, experts - len(pairs)))


def _quantised(
    rows: Tensor,
    tokens: Tensor,
    owners: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    mode: int,
    sizes: dict[str, int],
) -> tuple[Tensor, Tensor]:
    """Returns the rows and their scales. `tokens` and `owners` have each row's token and expert."""
    require(mode < 0 or rows.is_floating_point(), "x", "hold floats to be quantised", rows.dtype)
    blank = rows.new_zeros(rows.shape[0], dtype=torch.float32)
    if scale is not None and scale.shape == (0,) and sizes["T"] == 0:  # it suits every mode
        return rows if mode < 0 else rows.to(torch.int8), blank
    require((offset is not None) == (mode == 0), "offset", "be given in quant_mode 0 alone", offset)
    check.shape((1,), **check.present(offset=offset))
    if scale is not None:
        check_tensor("scale", scale, sizes, FLOAT, *{-1: ["T"], 0: ["1"], 1: ["1 H", "E H"]}[mode])
    if mode == 1:
        factor = 1 if scale is None or not len(scale) else scale[owners.clamp(0, len(scale) - 1)]
        return codes.by_rows(widened(rows) * factor)
    if mode < 0:
        return rows, blank if scale is None else scale[tokens].float()
    require(scale is not None, "scale", "be given in quant_mode 0", scale)
    return codes.cast(widened(rows) * scale + offset, torch.int8), blank  # type: ignore[operator]


@device_operator("""npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None,
    Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,
    int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,
    int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor)""")
def init_routing_v2(
    x: Annotated[Tensor, (*FLOAT, *INT8), "T H"],
    expert_idx: Annotated[Tensor, INDEX, "T K"],
    scale: Tensor | None,
    offset: Annotated[Tensor | None, FLOAT],
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: Literal[0, 1],
    expert_tokens_num_type: Literal[0, 1, 2],
    expert_tokens_num_flag: bool,
    quant_mode: Literal[-1, 0, 1],
    active_expert_range: list[int],
    row_idx_type: Literal[0, 1],
) -> tuple[Tensor, ...]:
    """Sorts the copies of the tokens by expert, and may quantise them. It returns them, their
    places or their order, the experts' counts, and the scales. Rows of experts outside the range
    are zeros.
    """
    require(
        len(active_expert_range) in (0, 2),
        "active_expert_range",
        "be [low, high]",
        active_expert_range,
    )
    low, high = active_expert_range or (0, max(expert_num, 0))
    is_valid = 0 <= low <= high and (expert_num <= 0 or high <= expert_num)
    require(is_valid, "active_expert_range", "lie within expert_num", active_expert_range)
    needs_all = drop_pad_mode or expert_tokens_num_type == 2
    is_known = expert_num > 0 or not (needs_all or (expert_tokens_num_flag and not high))
    require(is_known, "expert_num", "be positive", expert_num)
    ids = expert_idx.flatten().long()
    keys, order = ids.where(ids >= low, _BEYOND).sort(stable=True)
    stop = high if active_expert_range or high else _BEYOND
    is_active = keys < stop
    tokens = order // max(expert_idx.shape[1], 1)
    totals = torch.searchsorted(keys, torch.arange(low, high, device=x.device), right=True)
    sizes = {"T": x.shape[0], "H": x.shape[1], "E": high - low}
    rows, scales = _quantised(x[tokens], tokens, keys - low, scale, offset, quant_mode, sizes)
    places = torch.arange(keys.shape[0], device=x.device)
    count = min(active_num, keys.shape[0]) if active_num > 0 else keys.shape[0]
    if not drop_pad_mode:
        rows, scales = rows.where(is_active[:, None], 0)[:count], scales.where(is_active, 0)[:count]
    else:
        require(
            expert_capacity > 0 or expert_capacity == x.shape[0] == 0,
            "expert_capacity",
            "be positive in drop_pad_mode 1",
            expert_capacity,
        )
        require(not row_idx_type, "row_idx_type", "be 0 in drop_pad_mode 1", row_idx_type)
        require(
            count == keys.shape[0], "active_num", "keep all rows in drop_pad_mode 1", active_num
        )
        ranks = places - torch.searchsorted(keys, keys)
        count = expert_num * expert_capacity
        is_active &= ranks < expert_capacity
        places = (keys.clamp(max=high) * expert_capacity + ranks).where(is_active, count)
        rows, scales = (
            tensor.new_zeros(count + 1, *tensor.shape[1:]).index_copy(0, places, tensor)[:count]
            for tensor in (rows, scales)
        )
        rows = rows.view(expert_num, expert_capacity, x.shape[1])
        expert_tokens_num_type = 1
    indices = order if row_idx_type else places.where(is_active, -1)[order.argsort()]
    return rows, indices.int(), _counted(totals, expert_tokens_num_type, low, expert_num), scales


def _largest(scores: Tensor, count: int) -> Tensor:
    """Returns the indices of the `count` largest scores, with ties going to the lower."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


@device_operator(
    """npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1)
    -> (Tensor, Tensor, Tensor)"""
)
def gating_top_k_softmax(
    x: Annotated[Tensor, FLOAT, "T E", "B T E"],
    finished: Annotated[Tensor | None, (torch.bool,)],
    k: int,
) -> tuple[Tensor, ...]:
    """Returns the `k` largest probabilities of each row's softmax, their experts, and a `row_idx`
    for `npu_moe_init_routing`. A `finished` row gets the expert after the last.
    """
    require(0 < k <= x.shape[-1], "k", f"be from 1 to {x.shape[-1]}", k)
    check.shape(x.shape[:-1], **check.present(finished=finished))
    shares = widened(x).softmax(-1).to(x.dtype)
    tokens = math.prod(x.shape[:-1])
    ids = _largest(shares, k)
    rows = torch.arange(k * tokens, device=x.device).view(k, tokens).T.reshape(ids.shape)
    marked = ids if finished is None else ids.masked_fill(finished[..., None], x.shape[-1])
    return shares.gather(-1, ids), marked.int(), rows.int()


@device_operator(
    """npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None,
    Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0,
    int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, float eps=1e-20)
    -> (Tensor, Tensor, Tensor)""",
    is_composite=True,
    ignored="out_flag",
)
def gating_top_k(
    x: Annotated[Tensor, FLOAT, "T E"],
    k: int,
    bias: Annotated[Tensor | None, FLOAT, "E"],
    k_group: int,
    group_count: int,
    group_select_mode: Literal[0, 1],
    norm_type: Literal[0, 1],
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Scores the experts by softmax or sigmoid, and takes the best `k` within the best groups.
    `bias` counts only in the choice. It returns differentiable weights, the experts, and all the
    scores.
    """
    experts = x.shape[1]
    require(
        group_count > 0 and experts % group_count == 0,
        "group_count",
        f"divide {experts}",
        group_count,
    )
    require(0 < k_group <= group_count, "k_group", f"be from 1 to {group_count}", k_group)
    size = experts // group_count
    require(0 < k <= k_group * size, "k", f"be from 1 to {k_group * size}", k)
    scores = widened(x).sigmoid() if norm_type else widened(x).softmax(1)
    groups = (scores if bias is None else scores + bias).detach().unflatten(1, (group_count, size))
    ratings = groups.topk(min(1 + group_select_mode, size)).values.sum(2)
    kept = _largest(ratings, k_group).sort().values[..., None]
    candidates = (kept * size + torch.arange(size, device=x.device)).flatten(1)
    ids = candidates.gather(1, _largest(groups.flatten(1).gather(1, candidates), k))
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), scores


@device_operator(
    """npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num)
    -> (Tensor, Tensor, Tensor)"""
)
def init_routing(
    x: Annotated[Tensor, FLOAT, "T H"],
    row_idx: Annotated[Tensor, INDEX, "T K"],
    expert_idx: Annotated[Tensor, INDEX, "T K"],
    active_num: int,
) -> tuple[Tensor, ...]:
    """Routes in the older way. It returns the sorted copies, the place of each `row_idx`, and the
    experts.
    """
    require(active_num >= 0, "active_num", "not be negative", active_num)
    check.within("row_idx", row_idx, 0, row_idx.numel())
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order].long()
    count = min(active_num, x.shape[0]) * row_idx.shape[1]
    places = torch.zeros_like(order).index_copy(
        0, sources, torch.arange(order.shape[0], device=x.device)
    )
    return x[sources[:count] % max(x.shape[0], 1)], places.int(), experts.int()


@device_operator(
    "npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor"
)
def compute_expert_tokens(
    sorted_expert_for_source_row: Annotated[Tensor, INDEX, "C"], num_expert: int
) -> Tensor:
    """Returns the running totals of the experts' rows."""
    require(num_expert > 0, "num_expert", "be positive", num_expert)
    ids = sorted_expert_for_source_row.sort().values
    return torch.searchsorted(ids, torch.arange(num_expert, device=ids.device), right=True).to(
        ids.dtype
    )


@device_operator("""npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1,
    Tensor? skip2, Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row,
    Tensor? export_for_source_row, int? drop_pad_mode=0, int? k=1) -> Tensor""")
def finalize_routing(
    expanded_permuted_rows: Annotated[Tensor, FLOAT, "R H", "E C H"],
    skip1: Annotated[Tensor | None, FLOAT, "T H"],
    skip2: Annotated[Tensor | None, FLOAT, "T H"],
    bias: Annotated[Tensor | None, FLOAT, "E H"],
    scales: Annotated[Tensor | None, FLOAT, "T K"],
    expanded_src_to_dst_row: Annotated[Tensor, INDEX, "A"],
    export_for_source_row: Annotated[Tensor | None, INDEX, "T K"],
    drop_pad_mode: Literal[0, 1, 2, 3, None],
) -> Tensor:
    """Returns the two skips, plus each token's rows and their experts' biases, weighted by
    `scales`. The places go by copy first in modes 0 and 1. In modes 1 and 3, a place of -1 is a row
    of zeros.
    """
    mode = drop_pad_mode or 0
    places = expanded_src_to_dst_row
    rows = expanded_permuted_rows
    check.rank(2 + mode % 2, expanded_permuted_rows=rows)
    rows = widened(rows.flatten(0, -2))
    tokens, copies = (places.shape[0], 1) if scales is None else scales.shape
    check.shape((tokens * copies,), expanded_src_to_dst_row=places)
    check.shape((tokens, rows.shape[1]), **(skips := check.present(skip1=skip1, skip2=skip2)))
    check.within("expanded_src_to_dst_row", places, -(mode % 2), rows.shape[0])
    places = places.reshape(copies, tokens).T if mode < 2 else places.reshape(tokens, copies)
    total = _experts.combine_rows.run(
        rows, places.where(places >= 0, rows.shape[0]).int(), scales, "npu_moe_finalize_routing"
    )
    if bias is not None:
        if export_for_source_row is None:
            raise check.ArgumentError("export_for_source_row must be given beside bias")
        check.shape((tokens, copies), export_for_source_row=export_for_source_row)
        check.within("export_for_source_row", export_for_source_row, 0, len(bias))
        total = total + _experts.combine_rows.run(
            widened(bias), export_for_source_row.int(), scales, "npu_moe_finalize_routing"
        )
    return sum(skips.values(), total).to(expanded_permuted_rows.dtype)
