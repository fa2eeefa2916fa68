"""Writing to pools of pages, and the `atb` operators of attention."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from ...dispatch import checks as check
from ...ops.attention._attention import check_heads
from ...ops.attention._head_layouts import heads_first
from ...spec.attention import Operands, Options
from ..memory import _formats
from . import sequences
from .declaring import ANY, FLOAT, INDEX, check_tensor, device_operator, require

Floats = Annotated[Tensor, FLOAT]

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_RUNS = 8, 16, 32  # the innermost sizes of `FRACTAL_NZ`
_BFLOAT16_MASK_FACTOR = -3e38


def _scatter(name: str, slots: Tensor, is_blocked: bool, **pairs: tuple[Tensor, Tensor]) -> None:
    """Writes tokens to their slots. `pairs` are tokens and their pool; `name` names the slots."""
    pools = []
    sizes = dict[str, int]()
    for kind, (tokens, pool) in pairs.items():
        check_tensor(
            f"{kind}_cache",
            pool,
            sizes,
            (tokens.dtype,),
            f"P {kind} S C" if is_blocked else f"P S N {kind}",
        )
        pools.append(pool.transpose(1, 2) if is_blocked else pool)
        fits = (
            pools[-1].shape[2:].numel() == tokens.shape[1:].numel()
            if is_blocked
            else pool.shape[2:] == tokens.shape[1:]
        )
        require(fits, f"{kind}_cache", f"have room for tokens of {tuple(tokens.shape[1:])}", pool)
        check.writable(f"{kind}_cache", pool)
    check.within(name, slots.clamp(min=-1), -1, sizes["P"] * sizes["S"])
    is_kept = slots >= 0
    page, row = slots[is_kept] // max(sizes["S"], 1), slots[is_kept] % max(sizes["S"], 1)
    for (tokens, _), pool in zip(pairs.values(), pools, strict=True):
        pool[page, row] = tokens[is_kept].reshape(len(page), *pool.shape[2:])


@device_operator("""npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache,
    Tensor(b!) value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None,
    Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()""")
def scatter_pa_kv_cache(
    key: Annotated[Tensor, ANY, "T N D"],
    value: Annotated[Tensor, ANY, "T N E"],
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Annotated[Tensor, INDEX, "T"],
    cache_mode: Literal["PA_NZ", "Norm", None],
) -> None:
    """Writes each token to row `slot % size` of page `slot // size`, and skips negative slots.
    Pools are (pages, size, heads, width) in mode `'Norm'`, and by default (pages, runs, size, run).
    """
    _scatter(
        "slot_mapping",
        slot_mapping,
        cache_mode == "PA_NZ",
        key=(key, key_cache),
        value=(value, value_cache),
    )


def _is_blocked(pool: Tensor, tokens: Tensor) -> bool:
    """Returns whether the pool is in FRACTAL_NZ. Under a tracer, its shape has to tell."""
    if check.has_values(pool):
        return _formats.layout_of(pool).format is _formats.Format.FRACTAL_NZ
    is_plain = pool.shape[2:] == tokens.shape[1:]
    is_ambiguous = is_plain and pool.shape[1] == pool.shape[2] and pool.shape[3] in _RUNS
    require(not is_ambiguous, "key_cache", "have a shape that shows its format, in a graph", pool)
    return not is_plain


@device_operator(
    """_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache,
    Tensor(b!) value_cache, Tensor slot_indices) -> ()""",
    namespace="atb",
    is_composite=True,
)
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Annotated[Tensor, ANY, "P A B C"],
    value_cache: Tensor,
    slot_indices: Annotated[Tensor, INDEX, "T"],
) -> None:
    """Does as `npu_scatter_pa_kv_cache`. A pool in `FRACTAL_NZ` has the second shape."""
    is_blocked = _is_blocked(key_cache, key)
    check.shape(key.shape[:1], slot_indices=slot_indices)
    check.within(
        "slot_indices",
        slot_indices.clamp(min=-1),
        -1,
        len(key_cache) * key_cache.shape[1 + is_blocked],
    )
    mode = "PA_NZ" if is_blocked else "Norm"
    torch.ops.npu.npu_scatter_pa_kv_cache(
        key, value, key_cache, value_cache, slot_indices, cache_mode=mode
    )


def _updated(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axes = indices.shape[-1]
    require(0 < axes <= self.dim(), "indices", f"address from 1 to {self.dim()} axes", indices)
    check.dtype_of("self", self, updates=updates)
    check.shape((*indices.shape[:-1], *self.shape[axes:]), updates=updates)
    for own, size in zip(indices.unbind(-1), self.shape, strict=False):
        check.within("indices", own, 0, size)
    signed = _SIGNED.get(self.dtype)  # PyTorch cannot index the wider unsigned types
    (self.view(signed) if signed else self).index_put_(
        indices.unbind(-1), updates.view(signed) if signed else updates
    )
    return self


@device_operator(
    "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
    is_composite=True,
)
def scatter_nd_update_(
    self: Tensor, indices: Annotated[Tensor, INDEX, "... A"], updates: Tensor
) -> Tensor:
    """Writes `updates` to the slices of `self` that the last axis of `indices` addresses."""
    return _updated(self, indices, updates)


@device_operator(
    "npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor",
    is_composite=True,
)
def scatter_nd_update(
    self: Tensor, indices: Annotated[Tensor, INDEX, "... A"], updates: Tensor
) -> Tensor:
    """Does as `npu_scatter_nd_update_`, on a copy."""
    return _updated(self.clone(), indices, updates)


def _attend_into(
    out: Tensor,
    name: str,
    operands: Operands,
    scale: float,
    lengths: sequences.Lengths,
    pages: Tensor | None = None,
) -> None:
    query, key, value = operands[:3]
    _, heads, tokens, _ = operands.query.shape
    check_heads(query.expand(len(key), -1, -1, -1), key, value)
    sizes = {"T": tokens, "N": heads, "E": value.shape[3], "H": heads * value.shape[3]}
    check_tensor("out", out, sizes, (query.dtype,), "T N E", "T H")
    output = sequences.attend(name, operands, Options(scale), lengths, pages)[0]
    out.copy_(output[0].transpose(0, 1).reshape(out.shape))


def _tokens(name: str, x: Tensor, heads: int, counter: str) -> Tensor:
    """Returns a view of (T, N, D) or (T, N * D) as (1, N, T, D)."""
    return heads_first(name, x[None], "BSH" if x.dim() == 2 else "BSND", heads, counter)


@device_operator(
    """_npu_paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads,
    int num_heads, float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out, *,
    Tensor? workspace=None) -> ()""",
    namespace="atb",
    ignored="workspace",
)
def paged_attention(
    query: Annotated[Tensor, FLOAT, "B N D"],
    key_cache: Annotated[Tensor, FLOAT, "P S G D"],
    value_cache: Annotated[Tensor, FLOAT, "P S G E"],
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Annotated[Tensor, INDEX, "B C"],
    context_lens: Annotated[Tensor, INDEX, "B"],
    out: Tensor,
) -> None:
    """Attends with one query for each sequence over the `context_lens` keys in its pages."""
    check.alike(query=query, key_cache=key_cache, value_cache=value_cache)
    check.within("context_lens", context_lens, 0, block_table.shape[1] * key_cache.shape[1] + 1)
    pools = (
        heads_first("key_cache", pool, "BSND", num_kv_heads, "num_kv_heads")
        for pool in (key_cache, value_cache)
    )
    operands = Operands(_tokens("query", query, num_heads, "num_heads"), *pools)
    lengths = sequences.Lengths([1] * len(query), context_lens.tolist())
    _attend_into(out, "_npu_paged_attention", operands, scale_value, lengths, block_table)


def _as_bias(mask: Tensor, longest: int) -> Tensor:
    """Returns what the mask adds to the scores of a sequence of the `longest` length."""
    require(min(mask.shape) >= longest, "mask", "cover the longest sequence", mask)
    corner = mask[:longest, :longest]
    if mask.dtype is not torch.bfloat16:
        return corner
    bias = corner.float() * _BFLOAT16_MASK_FACTOR
    if bias.isposinf().any():  # which would make the whole row NaN
        raise check.ArgumentError(
            f"mask must hide with 1 in bfloat16, where it is multiplied by "
            f"{_BFLOAT16_MASK_FACTOR}, but holds {corner.min().item()}"
        )
    return bias


_SELF_ATTENTION = (
    "Tensor seq_len, float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()"
)


@device_operator(
    f"_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, {_SELF_ATTENTION}",
    namespace="atb",
)
@device_operator(
    f"_npu_flash_attention_unpad(Tensor query, Tensor key, Tensor value, {_SELF_ATTENTION}",
    namespace="atb",
)
def flash_attention(
    query: Floats,
    key: Floats,
    value: Floats,
    seq_len: Annotated[Tensor, INDEX, "B"],
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
    mask: Annotated[Tensor | None, FLOAT, "R C"] = None,
) -> None:
    """Computes self-attention within each packed sequence. If there is a `mask`, its top left
    corner is added to the scaled scores. A bfloat16 mask is first multiplied by -3e38, so 1 hides.
    """
    query = _tokens("query", query, num_heads, "num_heads")
    lengths = seq_len.tolist()
    key, value = (
        _tokens("key", key, num_kv_heads, "num_kv_heads"),
        _tokens("value", value, num_kv_heads, "num_kv_heads"),
    )
    check.running_totals("seq_len", seq_len.cumsum(0), min(query.shape[2], key.shape[2]))
    bias = None if mask is None else _as_bias(mask, max(lengths, default=0))
    _attend_into(
        out,
        "_npu_flash_attention",
        Operands(query, key, value, bias),
        scale_value,
        sequences.Lengths(lengths, lengths),
    )
