"""Attention for inference in the layouts of `npu_fusion_attention`, and its gradient."""

from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ...ops import _attention, _fusion_attention
from ...ops._cached_attention import used_pages
from ...ops._head_layouts import heads_first, in_layout
from ...spec import philox
from ...spec.attention import UNLIMITED, Operands, Options
from .._strict import CAUSAL_MASK_SHAPE
from . import sequences
from .declaring import FLOAT, INDEX, INT8, MASK, declare, require

Ints = list[int] | None
Floats = Annotated[Tensor | None, FLOAT]
Mask = Annotated[Tensor | None, MASK]
Mode = Literal[0, 1, 2, 3, 4]

_BATCHED, _PACKED = ("BSH", "BSND", "BNSD"), ("TND", "NTD")


def _layouts(input_layout: str) -> tuple[str, str]:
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
    """`x` is (B, N, S, D), and the two have a value for each of its N * D channels."""
    is_integer, channels = x.dtype is torch.int8, x.shape[1] * x.shape[3]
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
    for kind, each in check.present(offset=offset, scale=scale).items():
        require(
            each.numel() in (1, channels),
            f"{name}_antiquant_{kind}",
            f"have {channels} elements",
            each,
        )
        by_channel = widened(each).flatten().expand(channels).reshape(x.shape[1], 1, x.shape[3])
        x = x + by_channel if kind == "offset" else x * by_channel
    return x


def _masking(
    mask: Tensor | None, mode: int, reaches: tuple[int, int], is_single: bool
) -> tuple[Any, dict[str, Any]]:
    """The hidden keys, and the band. For a single query, only the mask counts."""
    if mask is None:
        return None, {}
    if mask.shape[-2:] == CAUSAL_MASK_SHAPE and mode > 1:  # which only stands for the mode
        is_single = False
    if mode > 1 and not is_single:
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


@declare(f"npu_fused_infer_attention_score{_FUSED}) -> (Tensor, Tensor)", ignored="inner_precise")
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
    """`softmax(mask(scale * query @ key.T + pse_shift)) @ value`, and each row's log-sum-exp. With
    `block_table`, the key and the value are pools of pages. Lengths are running totals in `TND` and
    `NTD`, except those of paged keys.
    """
    (layout, wanted), dtype, shared = (
        _layouts(input_layout),
        query.dtype,
        num_key_value_heads or num_heads,
    )
    require(
        (query_rope is None) == (key_rope is None), "key_rope", "come with query_rope", key_rope
    )
    floats = check.present(key=key, value=value, query_rope=query_rope, key_rope=key_rope)
    floats = {name: each for name, each in floats.items() if each.is_floating_point()}
    check.alike(query=query, **floats)
    by_queries = {
        name: heads_first(name, each, layout, num_heads, "num_heads")
        for name, each in check.present(query=query, query_rope=query_rope).items()
    }
    by_keys = {
        name: heads_first(
            name,
            each,
            layout if block_table is None else "BSH" if each.dim() == 3 else "BNSD",
            shared,
            "num_key_value_heads",
        )
        for name, each in check.present(key=key, value=value, key_rope=key_rope).items()
    }
    (batch, _, rows, width), (pools, _, size, _) = by_queries["query"].shape, by_keys["key"].shape
    require(
        shared > 0 and num_heads % shared == 0, "num_key_value_heads", f"divide {num_heads}", shared
    )
    check.shape(
        (pools if block_table is not None else batch, shared, size, width), key=by_keys["key"]
    )
    for name, each in (by_queries | by_keys).items():
        leading = (by_keys["key"] if name in by_keys else by_queries["query"]).shape[:3]
        check.shape(
            (*leading, by_queries["query_rope"].shape[3] if "rope" in name else each.shape[3]),
            **{name: each},
        )

    is_packed, of_keys = layout in _PACKED, ("actual_seq_lengths_kv", actual_seq_lengths_kv)
    of_queries = "actual_seq_lengths", actual_seq_lengths
    queries = (
        sequences.from_totals(*of_queries, rows)
        if is_packed
        else sequences.for_each(*of_queries, batch, rows)
    )
    if block_table is None:
        keys = (
            sequences.from_totals(*of_keys, size)
            if is_packed
            else sequences.for_each(*of_keys, batch, size)
        )
        require(len(keys) == len(queries), of_keys[0], f"have {len(queries)} totals", of_keys[1])
    else:
        require(block_size == size, "block_size", f"be that of the pages, {size}", block_size)
        require(actual_seq_lengths_kv, of_keys[0], "be given beside block_table", of_keys[1])
        keys = sequences.for_each(*of_keys, len(queries), block_table.shape[1] * size)
        is_changed = key_rope is not None or torch.int8 in (key.dtype, value.dtype)
        if (
            is_changed and check.has_values(query) and any(keys)
        ):  # so only the pages in use are copied
            is_used = used_pages(block_table, keys, by_keys["key"])
            by_keys = {name: each[block_table[is_used]] for name, each in by_keys.items()}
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
        query, key, value = (each.to(widened(query[:0]).dtype) for each in (query, key, value))
    is_single = rows == 1 and key_rope is None and not is_packed
    hidden, band = _masking(atten_mask, sparse_mode, (pre_tokens, next_tokens), is_single)
    scores = [(1, num_heads, *each) for each in zip(queries, keys, strict=True)]
    _attention.check_covers(
        scores or [(1,) * 4], True, **check.present(pse_shift=pse_shift, atten_mask=hidden)
    )
    output, logarithms = sequences.attend(
        "npu_fused_infer_attention_score",
        *(Operands(query, key, value, pse_shift, None, hidden), Options(scale, **band)),
        *(sequences.Lengths(queries, keys), block_table),
    )
    logarithms = (
        in_layout(logarithms, "TND" if is_packed else "BNSD")
        if softmax_lse_flag
        else logarithms.new_empty(0)
    )
    return in_layout(output.to(dtype), wanted), logarithms.float()


@declare(
    f"""npu_fused_infer_attention_score.out{_FUSED}, Tensor? workspace=None,
    Tensor(a!) attention_out, Tensor(b!) softmax_lse) -> (Tensor(a!), Tensor(b!))""",
    composite=True,
)
def fused_attention_out(
    attention_out: Tensor, softmax_lse: Tensor, workspace: Tensor | None, **others: Any
) -> tuple[Tensor, Tensor]:
    """The same, into `out=[attention_out, softmax_lse]`. It needs no `workspace`, and leaves
    `softmax_lse` alone unless that is asked for.
    """
    output, logarithms = torch.ops.npu.npu_fused_infer_attention_score.default(**others)
    pairs = {"attention_out": (attention_out, output), "softmax_lse": (softmax_lse, logarithms)}
    used = list(pairs.items())[: 1 + others["softmax_lse_flag"]]
    for name, (out, result) in used:
        check.shape(result.shape, **{name: out})
        check.dtype_of("the result", result, or_float32=False, **{name: out})
        check.writable(name, out)
    for _, (out, result) in used:
        out.copy_(result)
    return attention_out, softmax_lse


@declare(f"_npu_fused_infer_attention_score_get_max_workspace{_FUSED}) -> Tensor", composite=True)
def max_workspace(query: Tensor, **others: Any) -> Tensor:
    """One byte, since the kernels keep their own scratch."""
    return query.new_zeros(1, dtype=torch.uint8)


@declare(f"""npu_prompt_flash_attention(Tensor query, Tensor key, Tensor value, *,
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
    """The output of `npu_fused_infer_attention_score`, with `next_tokens` 0 by default."""
    return fused_attention(
        *(query, key, value, pse_shift, atten_mask, num_heads, scale_value, input_layout),
        *(num_key_value_heads, actual_seq_lengths, actual_seq_lengths_kv),
        *(pre_tokens, next_tokens, sparse_mode),
    )[0]


@declare(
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
    """The same for one query in each sequence. Here `actual_seq_lengths` counts the keys."""
    rows = heads_first("query", query, input_layout, num_heads, "num_heads").shape[2]
    require(rows == 1, "query", "have one token in each sequence", query)
    if block_table is None:
        check.rank(len(input_layout), key=key)
        most = key.shape[input_layout.index("S")]
    else:
        require(actual_seq_lengths, "actual_seq_lengths", "be given beside block_table", None)
        require(block_size > 0, "block_size", "be given beside block_table", block_size)
        most = block_table.shape[1] * block_size
    sequences.for_each("actual_seq_lengths", actual_seq_lengths, query.shape[0], most)
    return fused_attention(
        *(
            query,
            key,
            value,
            pse_shift,
            atten_mask,
            num_heads,
            scale_value,
            input_layout,
            num_key_value_heads,
        ),
        actual_seq_lengths_kv=actual_seq_lengths,
        block_table=block_table,
        block_size=block_size,
    )[0]


@declare(
    f"""npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
    str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,
    Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,
    Tensor? attention_in=None, float scale_value=1., float keep_prob=1.,
    int pre_tockens={UNLIMITED}, int next_tockens={UNLIMITED}, int inner_precise=0, int seed=0,
    int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None,
    int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    ignored="inner_precise numels gen_mask_parallel sync",
)
def fusion_attention_grad(
    dy: Tensor,
    softmax_max: Floats,
    softmax_sum: Floats,
    softmax_in: Tensor | None,
    attention_in: Floats,
    scale_value: float,
    **others: Any,
) -> tuple[Tensor, ...]:
    """The gradients of `npu_fusion_attention` in the query, the key, the value, `pse` and `sink`.
    It uses the statistics and the output as they are given, so the keys may be one block of a ring.
    """
    require(softmax_in is None or not softmax_in.numel(), "softmax_in", "be empty", softmax_in)
    fields = {name: others.get(name) for name in _fusion_attention.Call._fields} | {
        "scale": scale_value
    }
    call, operands, options = _fusion_attention.prepared(_fusion_attention.Call(**fields))  # type: ignore[arg-type]
    (query, _, value, pse, sink), layout, results = operands[:5], call.input_layout, []
    for name, each in {
        "dy": dy,
        "attention_in": attention_in,
        "softmax_max": softmax_max,
        "softmax_sum": softmax_sum,
    }.items():
        if each is None:
            raise check.ArgumentError(f"{name} must be given")
        if name.startswith("softmax"):
            each = _fusion_attention.statistic_by_heads(name, each, call, operands, options)
            results.append(each.to(torch.promote_types(query.dtype, torch.float32)))
        else:
            results.append(heads_first(name, each, layout, call.head_num, "head_num"))
            check.shape((*query.shape[:3], value.shape[3]), **{name: results[-1]})
            check.dtype_of("query", query, or_float32=name != "dy", **{name: each})
    if call.keep_prob < 1:
        operands = operands._replace(seed=philox.given_seed(call.seed, call.offset, query.device))
    grad, *results = results
    *grads, scores = _attention.backward_of_part(
        "npu_fusion_attention_grad", grad, results, operands, options
    )
    grad_pse = (
        dy.new_empty(0)
        if pse is None
        else (scores.sum_to_size(pse.shape) * scale_value).to(pse.dtype)
    )
    grad_sink = dy.new_empty(0) if sink is None else _attention.sink_grad(grad, results, sink)
    return *(in_layout(each, layout) for each in grads), grad_pse, grad_sink.float()
