"""The variants of `npu_rotary_mul`."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ...ops.pointwise._rotary import rotary_mul
from ...runtime import internals
from .declaring import FLOAT, INDEX, device_operator, require


def _rotated(name: str, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    require(x.dim() and x.shape[-1] % 2 == 0, name, "have an even last size", x)
    check.dtype_of(name, x, or_float32=True, cos=cos, sin=sin)
    for kind, table in ("cos", cos), ("sin", sin):
        require(
            check.covers(x.shape, table),
            kind,
            f"broadcast to the {tuple(x.shape)} of {name}",
            table,
        )
    return rotary_mul(x, cos, sin, mode)


@device_operator(
    """npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout='BSND',
    str rotary_mode='half') -> (Tensor, Tensor)""",
    is_composite=True,
)
def apply_rotary_pos_emb(
    query: Annotated[Tensor, FLOAT],
    key: Annotated[Tensor, FLOAT],
    cos: Tensor,
    sin: Tensor,
    layout: Literal["BSND", "SBND", "BNSD", "TND"],
    rotary_mode: Literal["half", "interleave"],
) -> tuple[Tensor, Tensor]:
    """Applies `npu_rotary_mul` to the query and the key, in place."""
    tensors = {"query": query, "key": key}
    for name, x in tensors.items():
        check.rank(len(layout), **{name: x})
        check.writable(name, x)
        is_leaf = torch.is_grad_enabled() and x.requires_grad and x.is_leaf
        require(not is_leaf, name, "not be a leaf that requires grad, since it is changed", x)
    is_saved = internals.needs_grad(cos, sin)  # for the tables' gradients
    first, second = (
        _rotated(name, x.clone() if is_saved else x, cos, sin, rotary_mode)
        for name, x in tensors.items()
    )
    return query.copy_(first), key.copy_(second)


@device_operator(
    "npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor", is_composite=True
)
def interleave_rope(x: Annotated[Tensor, FLOAT, "B N S D"], cos: Tensor, sin: Tensor) -> Tensor:
    """Puts the even features before the odd ones, and then rotates the halves."""
    return _rotated("x", torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin, "half")


def _owners(sections: list[int] | None, rows: int, count: int, is_interleaved: bool) -> list[int]:
    """Returns the row of the positions that each of `count` frequencies goes by."""
    own = sections or []
    is_valid = len(own) == rows and min(own, default=-1) >= 0 and sum(own) == count
    require(is_valid, "mrope_section", f"cut {count} frequencies into {rows} runs", sections)
    if is_interleaved:
        require(rows == 3, "positions", "have 3 rows to interleave", rows)
        return [at % 3 if at < 3 * own[1] else 0 for at in range(count)]
    return [row for row, size in enumerate(own) for _ in range(size)]


@device_operator("""npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache,
    int head_size, *, int[]? mrope_section=None, str? rotary_mode='half', str? cache_mode='default')
    -> (Tensor, Tensor)""")
def mrope(
    positions: Annotated[Tensor, INDEX, "T", "A T"],
    query: Annotated[Tensor, FLOAT, "T H"],
    key: Annotated[Tensor, FLOAT, "T G"],
    cos_sin_cache: Annotated[Tensor, FLOAT, "P R"],
    head_size: int,
    mrope_section: list[int] | None = None,
    rotary_mode: Literal["half", "interleave", "interleaved", None] = "half",
    cache_mode: str | None = None,
) -> tuple[Tensor, ...]:
    """Rotates the first features of each head by the cosines and sines that `positions` look up.
    With several rows of positions, `mrope_section` shares the frequencies among them.
    """
    if cache_mode not in (None, "default", "interleave"):
        raise check.ArgumentError(
            f"cache_mode only support default or interleave, but got {cache_mode!r}"
        )
    width = cos_sin_cache.shape[1]
    require(
        width % 2 == 0 and width <= head_size,
        "cos_sin_cache",
        "have an even width up to head_size",
        cos_sin_cache,
    )
    check.within("positions", positions, 0, len(cos_sin_cache))
    tables = widened(cos_sin_cache[positions]).unflatten(-1, (2, width // 2))
    if positions.dim() == 2:
        owners = _owners(mrope_section, len(positions), width // 2, cache_mode == "interleave")
        index = torch.tensor(owners, dtype=torch.int64, device=tables.device)
        tables = tables.gather(0, index.expand(1, *tables.shape[1:]))[0]
    in_halves = rotary_mode in (None, "half")
    tables = torch.cat((tables, tables), -1) if in_halves else tables.repeat_interleave(2, -1)
    results = []
    for name, x in ("query", query), ("key", key):
        require(
            head_size > 0 and x.shape[1] % head_size == 0,
            "head_size",
            f"divide the width of {name}",
            head_size,
        )
        heads = x.unflatten(1, (x.shape[1] // head_size, head_size))
        cos, sin = tables.to(torch.promote_types(x.dtype, torch.float32)).split(1, 1)
        rotated = rotary_mul.run(
            heads[..., :width], cos, sin, "half" if in_halves else "interleave", None
        )
        results.append(torch.cat((rotated, heads[..., width:]), 2).flatten(1))
    return tuple(results)


@device_operator(
    """_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size,
    Tensor cos_sin_cache, bool is_neox_style) -> ()""",
    namespace="atb",
)
def rotary_embedding(
    positions: Annotated[Tensor, INDEX, "T"],
    query: Annotated[Tensor, FLOAT, "T H", "T N D"],
    key: Annotated[Tensor, FLOAT, "T G", "T M D"],
    head_size: int,
    cos_sin_cache: Annotated[Tensor, FLOAT, "P R"],
    is_neox_style: bool,
) -> None:
    """Applies `npu_mrope` in place, for one row of positions. `is_neox_style` pairs the halves."""
    mode: Literal["half", "interleave"] = "half" if is_neox_style else "interleave"
    results = mrope(
        positions, query.flatten(1), key.flatten(1), cos_sin_cache, head_size, None, mode
    )
    for x, result in zip((query, key), results, strict=True):
        x.copy_(result.view(x.shape))
