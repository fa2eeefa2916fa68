"""Attention for inference in the layouts of `npu_fusion_attention`."""

from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ...ops.attention import _attention, _fusion_attention
from ...ops.attention._cached_attention import used_pages
from ...ops.attention._head_layouts import heads_first, in_layout
from ...spec.attention import UNLIMITED, Operands, Options
from ..device._strict import CAUSAL_MASK_SHAPE, check_causal_mask
from . import sequences
from .declaring import FLOAT, INDEX, INT8, MASK, device_operator, require

Ints = list[int] | None
Floats = Annotated[Tensor | None, FLOAT]
Mask = Annotated[Tensor | None, MASK]
Mode = Literal[0, 1, 2, 3, 4]

_BATCHED = ("BSH", "BSND", "BNSD")
_PACKED = ("TND", "NTD")


def _layouts(input_layout: str) -> tuple[str, str]:
    """Returns the layouts of the inputs and of the output."""
    given, _, wanted = input_layout.upper().partition("_")
    allowed = _PACKED if given in _PACKED else (*_BATCHED, "NBSD") if given in _BATCHED else ()
    require(
        (wanted or given) in allowed,
        "input_layout",
        f"be one of {_BATCHED + _PACKED}, or two of a kind",
        input_layout,
    )
    return given, wanted or given


def _dequantised(name: str, x: Tensor, scale: Tensor | None, offset: Tensor | None) -> Tensor:
    """Scales an int8 `x` of (B, N, S, D) by factors for each of its N * D channels."""
    is_integer = x.dtype is torch.int8
    channels = x.shape[1] * x.shape[3]
    require(
        is_integer == (scale is not None),
        f"{name}_antiquant_scale",
        f"come with an int8 {name}, and only then",
        scale,
    )
    require(
        offset is None or is_integer,
        f"{name}_antiquant_offset",
        f"come with an int8 {name}",
        offset,
    )
    for kind, factor in check.present(offset=offset, scale=scale).items():
        require(
            factor.numel() in (1, channels),
            f"{name}_antiquant_{kind}",
            f"have {channels} elements",
            factor,
        )
        by_channel = widened(factor).flatten().expand(channels).reshape(x.shape[1], 1, x.shape[3])
        x = x + by_channel if kind == "offset" else x * by_channel
    return x


def _check_shapes(
    by_queries: dict[str, Tensor], by_keys: dict[str, Tensor], is_paged: bool
) -> None:
    """Checks the tensors that have a row for each query, and for each key, as (B, N, S, D)."""
    query, key = by_queries["query"], by_keys["key"]
    batch = (key if is_paged else query).shape[0]
    check.shape((batch, *key.shape[1:3], query.shape[3]), key=key)
    for name, tensor in (by_queries | by_keys).items():
        leading = (key if name in by_keys else query).shape[:3]
        width = (by_queries["query_rope"] if "rope" in name else tensor).shape[3]
        check.shape((*leading, width), **{name: tensor})


def _masking(
    mask: Tensor | None, mode: int, reaches: tuple[int, int], rows: int, is_single: bool
) -> tuple[Any, dict[str, Any]]:
    """Returns the hidden keys and the band, for sequences of at most `rows` queries.

    If the call `is_single`, which means plain decoding, only the mask counts.
    """
    if mask is None:
        hides_nothing = mode < 2 or is_single or (mode == 3 and rows <= 1)
        require(hides_nothing, "atten_mask", f"be given in sparse_mode {mode}", mask)
        return None, {}
    if mask.shape[-2:] == CAUSAL_MASK_SHAPE and mode > 1:  # which only stands for the mode
        is_single = False
    if mode > 1 and not is_single:
        check_causal_mask("attention for inference", mask)
        return None, _fusion_attention.band(mode, *reaches)
    if mask.dim() == 3 or (is_single and mask.dim() == 2):  # the first axis is the batch
        mask = mask.reshape(len(mask), 1, *mask.shape[1:-1] or [1], mask.shape[-1])
    return mask.bool(), {} if is_single else _fusion_attention.band(mode, *reaches)


_FUSED = f"""(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None,
    Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None,
    SymInt[]? actual_seq_lengths_kv=None,
    Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None,
    Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None,
    Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None,
    Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None,
    Tensor? value_antiquant_offset=None, Tensor? block_table=None, Tensor? query_padding_size=None,
    Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None,
    SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None,
    Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0,
    int pre_tokens={UNLIMITED}, int next_tokens={UNLIMITED}, str input_layout="BSH",
    int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0,
    int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0,
    bool softmax_lse_flag=False"""


@device_operator(
    f"npu_fused_infer_attention_score{_FUSED}) -> (Tensor, Tensor)", ignored="inner_precise"
)
def fused_attention(
    query: Annotated[Tensor, FLOAT],
    key: Annotated[Tensor, (*FLOAT, *INT8)],
    value: Annotated[Tensor, (*FLOAT, *INT8)],
    pse_shift: Floats,
    atten_mask: Mask,
    num_heads: int,
    scale: float,
    input_layout: str,
    num_key_value_heads: int,
    actual_seq_lengths: Ints = None,
    actual_seq_lengths_kv: Ints = None,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    sparse_mode: Mode = 0,
    block_table: Annotated[Tensor | None, INDEX, "B C"] = None,
    block_size: int = 0,
    query_rope: Floats = None,
    key_rope: Floats = None,
    key_antiquant_scale: Floats = None,
    key_antiquant_offset: Floats = None,
    value_antiquant_scale: Floats = None,
    value_antiquant_offset: Floats = None,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns `softmax(mask(scale * query @ key.T + pse_shift)) @ value` and each row's
    log-sum-exp. With `block_table`, the key and the value are pools of pages. Lengths are running
    totals in `TND` and `NTD`, except those of paged keys. In other layouts, lengths beyond the
    batch are unread, and so is `actual_seq_lengths` if there is one query. Several queries need a
    mask in modes 2 to 4.
    """
    layout, wanted = _layouts(input_layout)
    dtype = query.dtype
    key_heads = num_key_value_heads or num_heads
    require(
        (query_rope is None) == (key_rope is None), "key_rope", "come with query_rope", key_rope
    )
    floats = check.present(key=key, value=value, query_rope=query_rope, key_rope=key_rope)
    floats = {name: tensor for name, tensor in floats.items() if tensor.is_floating_point()}
    check.alike(query=query, **floats)
    by_queries = {
        name: heads_first(name, tensor, layout, num_heads, "num_heads")
        for name, tensor in check.present(query=query, query_rope=query_rope).items()
    }
    by_keys = {
        name: heads_first(
            name,
            tensor,
            layout if block_table is None else "BSH" if tensor.dim() == 3 else "BNSD",
            key_heads,
            "num_key_value_heads",
        )
        for name, tensor in check.present(key=key, value=value, key_rope=key_rope).items()
    }
    divides = key_heads > 0 and num_heads % key_heads == 0
    require(divides, "num_key_value_heads", f"divide {num_heads}", key_heads)
    _check_shapes(by_queries, by_keys, is_paged=block_table is not None)
    batch, _, rows, _ = by_queries["query"].shape
    size = by_keys["key"].shape[2]  # of a sequence, or of a page

    is_packed = layout in _PACKED
    of_keys = "actual_seq_lengths_kv", actual_seq_lengths_kv
    if is_packed:
        queries = sequences.from_totals("actual_seq_lengths", actual_seq_lengths, rows)
    else:
        lengths = None if rows == 1 else actual_seq_lengths
        queries = sequences.for_each("actual_seq_lengths", lengths, batch, rows)
    if block_table is None:
        keys = (
            sequences.from_totals(*of_keys, size)
            if is_packed
            else sequences.for_each(*of_keys, batch, size)
        )
        require(len(keys) == len(queries), of_keys[0], f"have {len(queries)} totals", of_keys[1])
    else:
        require(block_size == size, "block_size", f"be that of the pages, {size}", block_size)
        has_lengths = actual_seq_lengths_kv or not queries
        require(has_lengths, of_keys[0], "be given beside block_table", of_keys[1])
        keys = sequences.for_each(*of_keys, len(queries), block_table.shape[1] * size)
        is_changed = key_rope is not None or torch.int8 in (key.dtype, value.dtype)
        if is_changed and check.has_values(query) and any(keys):  # copy only the pages in use
            is_used = used_pages(block_table, keys, by_keys["key"])
            by_keys = {name: pool[block_table[is_used]] for name, pool in by_keys.items()}
            block_table = is_used.flatten().cumsum(0).view(is_used.shape) - 1

    query = by_queries["query"]
    key = _dequantised("key", by_keys["key"], key_antiquant_scale, key_antiquant_offset)
    value = _dequantised("value", by_keys["value"], value_antiquant_scale, value_antiquant_offset)
    if key_rope is not None:
        query, key = (
            torch.cat([query, by_queries["query_rope"]], 3),
            torch.cat([key, by_keys["key_rope"]], 3),
        )
    if not query.dtype is key.dtype is value.dtype:
        query, key, value = (tensor.to(widened(query[:0]).dtype) for tensor in (query, key, value))
    is_single = rows == 1 and key_rope is None and not is_packed
    longest = max(queries, default=0) if is_packed else rows
    hidden, band = _masking(atten_mask, sparse_mode, (pre_tokens, next_tokens), longest, is_single)
    scores = [(1, num_heads, *sizes) for sizes in zip(queries, keys, strict=True)]
    if scores:
        masks = check.present(pse_shift=pse_shift, atten_mask=hidden)
        _attention.check_covers(scores, True, **masks)
    output, log_sums = sequences.attend(
        "npu_fused_infer_attention_score",
        Operands(query, key, value, pse_shift, None, hidden),
        Options(scale, **band),
        sequences.Lengths(queries, keys),
        block_table,
    )
    log_layout = "TND" if is_packed else "BNSD"
    log_sums = in_layout(log_sums, log_layout) if softmax_lse_flag else log_sums.new_empty(0)
    return in_layout(output.to(dtype), wanted), log_sums.float()


@device_operator(
    f"""npu_fused_infer_attention_score.out{_FUSED}, Tensor? workspace=None,
    Tensor(a!) attention_out, Tensor(b!) softmax_lse) -> (Tensor(a!), Tensor(b!))""",
    is_composite=True,
)
def fused_attention_out(
    attention_out: Tensor, softmax_lse: Tensor, workspace: Tensor | None, **others: Any
) -> tuple[Tensor, Tensor]:
    """Writes the same results into `out=[attention_out, softmax_lse]`. It needs no `workspace`, and
    leaves `softmax_lse` alone unless that is asked for.
    """
    output, log_sums = torch.ops.npu.npu_fused_infer_attention_score.default(**others)
    pairs = {"attention_out": (attention_out, output), "softmax_lse": (softmax_lse, log_sums)}
    used = list(pairs.items())[: 1 + others["softmax_lse_flag"]]
    for name, (out, result) in used:
        check.shape(result.shape, **{name: out})
        check.dtype_of("the result", result, or_float32=False, **{name: out})
        check.writable(name, out)
    for _, (out, result) in used:
        out.copy_(result)
    return attention_out, softmax_lse


@device_operator(
    f"_npu_fused_infer_attention_score_get_max_workspace{_FUSED}) -> Tensor", is_composite=True
)
def max_workspace(query: Tensor, **others: Any) -> Tensor:
    """Returns one byte, since the kernels keep their own scratch."""
    return query.new_zeros(1, dtype=torch.uint8)


@device_operator(f"""npu_prompt_flash_attention(Tensor query, Tensor key, Tensor value, *,
    Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None,
    int[]? actual_seq_lengths=None, Tensor? deq_scale1=None, Tensor? quant_scale1=None,
    Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, int num_heads=1,
    float scale_value=1.0, int pre_tokens={UNLIMITED}, int next_tokens=0, str input_layout="BSH",
    int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None, int sparse_mode=0) -> Tensor""")
def prompt_attention(
    query: Annotated[Tensor, FLOAT],
    key: Annotated[Tensor, FLOAT],
    value: Annotated[Tensor, FLOAT],
    atten_mask: Mask,
    pse_shift: Floats,
    actual_seq_lengths: Ints,
    num_heads: int,
    scale_value: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    actual_seq_lengths_kv: Ints,
    sparse_mode: Mode,
) -> Tensor:
    """Returns the output of `npu_fused_infer_attention_score`, with `next_tokens` 0 by default."""
    return fused_attention(
        *(query, key, value, pse_shift, atten_mask, num_heads, scale_value, input_layout),
        *(num_key_value_heads, actual_seq_lengths, actual_seq_lengths_kv),
        *(pre_tokens, next_tokens, sparse_mode),
    )[0]


@device_operator(
    """npu_incre_flash_attention(Tensor query, Tensor key, Tensor value, *,
    Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None,
    SymInt[]? actual_seq_lengths=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None,
    Tensor? block_table=None, Tensor? dequant_scale1=None, Tensor? quant_scale1=None,
    Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None,
    Tensor? kv_padding_size=None, int num_heads=1, float scale_value=1.0, str input_layout="BSH",
    int num_key_value_heads=0, int block_size=0, int inner_precise=1) -> Tensor""",
    ignored="inner_precise",
)
def incremental_attention(
    query: Annotated[Tensor, FLOAT],
    key: Annotated[Tensor, FLOAT],
    value: Annotated[Tensor, FLOAT],
    atten_mask: Mask,
    pse_shift: Floats,
    actual_seq_lengths: Ints,
    block_table: Annotated[Tensor | None, INDEX, "B C"],
    num_heads: int,
    scale_value: float,
    input_layout: Literal["BSH", "BSND", "BNSD"],
    num_key_value_heads: int,
    block_size: int,
) -> Tensor:
    """Attends with one query in each sequence. Here `actual_seq_lengths` counts the keys."""
    rows = heads_first("query", query, input_layout, num_heads, "num_heads").shape[2]
    require(rows == 1, "query", "have one token in each sequence", query)
    if block_table is None:
        check.rank(len(input_layout), key=key)
        most = key.shape[input_layout.index("S")]
    else:
        has_lengths = actual_seq_lengths or not query.shape[0]
        require(has_lengths, "actual_seq_lengths", "be given beside block_table", None)
        require(block_size > 0, "block_size", "be given beside block_table", block_size)
        most = block_table.shape[1] * block_size
    sequences.for_each("actual_seq_lengths", actual_seq_lengths, query.shape[0], most)
    return fused_attention(
        *(query, key, value, pse_shift, atten_mask, num_heads, scale_value, input_layout),
        num_key_value_heads=num_key_value_heads,
        actual_seq_lengths_kv=actual_seq_lengths,
        block_table=block_table,
        block_size=block_size,
    )[0]
