"""`npu_grouped_matmul`: the many ways in which it takes its groups, and what it does with each."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...backends.reference.activations import activated
from ...dispatch import checks as check
from ...ops.gemm._grouped import multiply
from . import codes, products
from .declaring import CODES, FLOAT, check_tensor, device_operator, require
from .quantisation import BIAS, INTEGER_PRODUCTS, SCALE

Tensors = list[Tensor] | None

_ACTIVATIONS = {1: "relu", 2: "gelu_tanh", 4: "fast_gelu", 5: "silu"}
# What follows the weights, by its dtypes and its shapes.
_BY_GROUP: dict[str, tuple[Any, ...]] = {
    "bias": (BIAS, "G N"),
    "scale": (SCALE, "G N"),
    "offset": (FLOAT, "G N"),
    "antiquant_scale": (FLOAT, "G N", "G P N"),
    "antiquant_offset": (BIAS, "G N", "G P N"),
}


class _Finish(NamedTuple):
    """The last step of a product: an activation, and the rounding to the result's dtype."""

    activation: str | None
    dtype: Any  # as it was given

    def __call__(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return codes.cast(activated(values, self.activation) if self.activation else values, dtype)


def _only(extras: dict[str, Tensor], case: str, *allowed: str) -> None:
    for name, tensor in extras.items():
        require(name in allowed, name, f"be None {case}", tensor)


def _of_integers(
    x: Tensor, weight: Tensor, ends: Tensor, extras: dict[str, Tensor], finish: _Finish
) -> Tensor:
    _only(extras, "beside an integer x", "bias", "scale", "offset", "per_token_scale")
    dtype = codes.chosen("output_dtype", finish.dtype, *INTEGER_PRODUCTS)
    by_token = extras.get("per_token_scale")
    scale, bias, offset = (
        products.for_each_row(extras[name], ends, x.shape[0]) if name in extras else None
        for name in ("scale", "bias", "offset")
    )
    sums = products.exact(x, weight, ends)
    if dtype is torch.int32:
        require(not finish.activation, "act_type", "be 0 for an int32 result", finish.activation)
        return products.unscaled(sums, bias, offset=offset, per_token_scale=by_token)
    if scale is None:
        raise check.ArgumentError(
            "scale must be given beside an integer x, unless the result is int32"
        )
    by_token = None if by_token is None else by_token[:, None]
    values = products.dequantised(sums, scale, by_token, bias, offset, dtype)
    if by_token is not None and len(ends):  # a spare row's scale may be anything
        values = values.where(torch.arange(x.shape[0], device=x.device)[:, None] < ends[-1], 0)
    return finish(values, dtype)


def _product(
    x: Tensor, weight: Tensor, ends: Tensor, extras: dict[str, Tensor], finish: _Finish
) -> Tensor:
    """Returns one grouped product, of operands in the form that `products.py` describes."""
    sizes = {"G": len(ends)}
    check_tensor("x", x, sizes, (*FLOAT, *CODES), "M A")
    dtypes = (x.dtype, *CODES) if x.is_floating_point() else (x.dtype,)
    check_tensor("weight", weight, sizes, dtypes, "G B C")
    x = codes.unpacked(x)
    weight = codes.unpacked(weight, x.shape[1])
    check_tensor("weight", weight, sizes := sizes | {"K": x.shape[1]}, (), "G K N")
    for name, tensor in extras.items():
        check_tensor(name, tensor, sizes, *_BY_GROUP.get(name, (FLOAT, "M")))
    if not x.is_floating_point():
        return _of_integers(x, weight, ends, extras, finish)
    dtype = codes.chosen("output_dtype", finish.dtype, x.dtype, *FLOAT)
    bias = extras.get("bias")
    check.floats(x=x, **check.present(bias=bias))
    if weight.is_floating_point():
        _only(extras, "beside a float weight", "bias")
        if x.shape[1] or bias is None:
            widens = bool(finish.activation) or dtype is not x.dtype
            return finish(multiply(x, weight, ends, bias, widens=widens), dtype)
        values = multiply(x, weight, ends, widens=True)
    else:
        _only(extras, "beside a float x", "bias", "antiquant_scale", "antiquant_offset")
        require("antiquant_scale" in extras, "antiquant_scale", "come with an integer weight", None)
        scale = extras["antiquant_scale"]
        offset = extras.get("antiquant_offset")
        runs = sizes.get("P", 1)
        check.shape(scale.shape, **check.present(antiquant_offset=offset))
        require(runs and sizes["K"] % runs == 0, "antiquant_scale", "cut the depth evenly", scale)
        shape = len(ends), runs, sizes["N"]
        offset = None if offset is None else offset.reshape(shape)
        values = products.with_codes(
            x, weight, ends, scale.reshape(shape), offset, sizes["K"] // runs
        )
    return finish(
        values if bias is None else values + products.for_each_row(bias, ends, x.shape[0]), dtype
    )


def _ends(group_list: Tensor | None, kind: int, total: int) -> tuple[Tensor, Tensor | None]:
    """Returns the groups' running totals, and which weight each takes if the list says."""
    if group_list is None:
        raise check.ArgumentError("group_list must be given, to divide the one x")
    check_tensor("group_list", group_list, {}, (torch.int64,), "G 2" if kind == 2 else "G")
    owners, sizes = group_list.unbind(1) if kind == 2 else (None, group_list)
    check.within("group_list", sizes, 0, total + 1)
    check.running_totals(
        "group_list", ends := sizes.cumsum(0) if kind else sizes.contiguous(), total
    )
    return ends, owners


def _in_order(ends: Tensor, owners: Tensor, count: int) -> Tensor | None:
    """Returns the running totals of all weights, if the groups with rows take them in order."""
    sizes = ends.diff(prepend=ends.new_zeros(1))
    if check.has_values(ends):
        check.within("group_list", used := owners[sizes > 0], 0, count)
        if not bool((used.diff() >= 0).all()):
            return None
    return ends.new_zeros(count).index_add(0, owners.where(sizes > 0, 0), sizes).cumsum(0)


def _split(joined: Tensor, ends: Tensor) -> list[Tensor]:
    if not check.has_values(ends):
        sizes = (torch.library.get_ctx().new_dynamic_size() for _ in range(len(ends)))
        return [joined.new_empty(size, *joined.shape[1:]) for size in sizes]
    return [joined[start:stop] for start, stop in itertools.pairwise([0, *ends.tolist()])]


def _one_by_one(
    x: Sequence[Tensor], weight: Sequence[Tensor], lists: dict[str, Any], finish: _Finish
) -> list[Tensor]:
    """Returns a separate product for each pair of the two lists."""
    results = []
    for name, entries in {"weight": weight, **lists}.items():
        require(
            len(entries) == len(x), name, f"have an entry for each of {len(x)} groups", len(entries)
        )
    for at, own in enumerate(x):
        check_tensor("x", own, {}, (), "... M K")
        extras = {
            name: entries[at][None] if name in _BY_GROUP else entries[at].flatten()
            for name, entries in lists.items()
        }
        rows = own.flatten(0, -2)
        found = _product(rows, weight[at][None], products.even_ends(rows), extras, finish)
        results.append(found.view(*own.shape[:-1], found.shape[1]))
    return results


def _joined(name: str, parts: Sequence[Tensor]) -> Tensor:
    kinds = [(part.shape[1:], part.dtype) for part in parts]
    require(
        all(kind == kinds[0] for kind in kinds),
        name,
        "have one dtype and width in all groups",
        kinds,
    )
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _groups_of_rows(
    x: list[Tensor], count: int, group_list: Tensor | None, kind: int
) -> tuple[Tensor, Tensor | None]:
    """Returns the result of `_ends` for `count` weights. A list `x` is divided already."""
    sizes = [part.new_full((), part.shape[0], dtype=torch.int64) for part in x]
    own = torch.stack(sizes).cumsum(0)
    if group_list is None and len(x) == count:
        return own, None
    ends, owners = _ends(group_list, kind, sum(part.shape[0] for part in x))
    if len(x) > 1 and check.has_values(ends):
        require(torch.equal(ends, own), "group_list", "have the sizes of x", ends.tolist())
    if owners is not None and not len(owners):  # no weight has rows
        return ends.new_zeros(count), None
    return ends, owners


def _tables(lists: dict[str, Any], is_lone: bool) -> dict[str, Any]:
    """Returns what follows the weights, each as one tensor for all groups or a list of them.

    Beside a weight that `is_lone`, a matrix of antiquant factors has a row for each run.
    """
    return {
        name: given[0]
        if len(given) == 1 and given[0].dim() > 1 + (is_lone and name.startswith("antiquant"))
        else given
        for name, given in lists.items()
        if name in _BY_GROUP
    }


def _stacked(name: str, table: Tensor | list[Tensor]) -> Tensor:
    return table if isinstance(table, Tensor) else _joined(name, [row[None] for row in table])


def _by_rows(
    x: list[Tensor],
    weight: list[Tensor],
    lists: dict[str, Any],
    group_list: Tensor | None,
    kind: int,
    finish: _Finish,
    is_joined: bool,
) -> list[Tensor]:
    """Returns the results of `group_type` 0. Given two lists, each pair has its own widths."""
    for part in x:
        check.rank(2, x=part)
    is_stacked = len(weight) == 1 and weight[0].dim() == 3
    matrices: Any = weight[0] if is_stacked else weight
    count = len(matrices)
    ends, owners = _groups_of_rows(x, count, group_list, kind)
    totals = ends if owners is None else _in_order(ends, owners, count)
    require(
        totals is None or len(totals) == count, "group_list", f"have {count} groups", group_list
    )
    rows = sum(part.shape[0] for part in x)
    tables = _tables(lists, len(weight) == 1 and not is_stacked)
    by_token = {}
    if "per_token_scale" in lists:
        by_token["per_token_scale"] = _joined("per_token_scale", lists["per_token_scale"])
        check.shape((rows,), **by_token)

    def divided(joined: Tensor) -> list[Tensor]:
        if len(x) == 1:
            return _split(joined, ends)
        return list(joined.split([part.shape[0] for part in x]))

    # A tracer cannot divide one x, and needs only the shape of the result.
    if totals is not None and (is_stacked or (len(x) == 1 and not check.has_values(ends))):
        stacked = matrices if is_stacked else weight[0].expand(count, -1, -1)
        extras = {name: _stacked(name, table) for name, table in tables.items()} | by_token
        joined = _product(_joined("x", x), stacked, totals, extras, finish)
        return [joined] if is_joined else divided(joined)

    for name, table in tables.items():
        require(len(table) == count, name, f"have {count} groups", len(table))
    order: Sequence[int] = range(len(ends))
    if owners is not None:  # a group without rows may name any weight
        order = owners.clamp(0, count - 1).tolist() if check.has_values(owners) else [0] * len(ends)
    lists = {name: [table[at] for at in order] for name, table in tables.items()}
    lists |= {name: divided(scales) for name, scales in by_token.items()}
    parts = x if len(x) > 1 else divided(x[0])
    results = _one_by_one(parts, [matrices[at] for at in order], lists, finish)
    if not is_joined:
        return results
    spare = rows - sum(part.shape[0] for part in parts)
    return [_joined("weight", [*results, results[0].new_zeros(spare, results[0].shape[1])])]


def _by_depth(
    x: list[Tensor], weight: list[Tensor], group_list: Tensor | None, kind: int, finish: _Finish
) -> Tensor:
    """Returns the result of `group_type` 2, whose groups divide the depth."""
    require(
        len(x) == len(weight) == 1, "x and weight", "be one matrix each in group_type 2", len(x)
    )
    check_tensor("x", x[0], sizes := {}, FLOAT, "M R")  # type: ignore[var-annotated]
    check_tensor("weight", weight[0], sizes, (x[0].dtype,), "R N")
    ends, owners = _ends(group_list, kind, sizes["R"])
    dtype = codes.chosen("output_dtype", finish.dtype, x[0].dtype, *FLOAT)
    sums = multiply(
        x[0],
        weight[0],
        ends,
        widens=bool(finish.activation or kind == 2) or dtype is not x[0].dtype,
    )
    if owners is not None:
        check.within("group_list", owners, 0, len(ends))
        sums = torch.zeros_like(sums).index_add_(0, owners, sums)
    return finish(sums, dtype)


_SHARED = """(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,
    Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,
    Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None,
    Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,
    int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,"""


@device_operator(
    f"""npu_grouped_matmul{_SHARED.format("Tensor")} int[]? tuning_config=None,
    int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None,
    int? per_token_scale_dtype=None) -> Tensor[]""",
    ignored="tuning_config",
)
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: Tensors,
    scale: Tensors,
    offset: Tensors,
    antiquant_scale: Tensors,
    antiquant_offset: Tensors,
    per_token_scale: Tensors,
    group_list: Tensor | None,
    split_item: Literal[0, 1, 2, 3, None],
    group_type: int | None,
    group_list_type: Literal[0, 1, 2, None],
    act_type: Literal[0, 1, 2, 4, 5, None],
    output_dtype: Any,
) -> list[Tensor]:
    """Returns a product for each group. `group_list` divides the rows in `group_type` 0 and the
    depth in type 2, and type -1 pairs two lists. So does type 0, where each pair may have its own
    depth. Integer operands follow `npu_quant_matmul`, and an integer weight beside a float `x`
    follows `npu_weight_quant_batchmatmul`.
    """
    require(x, "x", "not be empty", x)
    require(weight, "weight", "not be empty", weight)
    if group_type is None:
        raise check.ArgumentError("Requires manual passing group_type, which is -1, 0 or 2")
    if group_type not in (-1, 0, 2):
        raise check.ArgumentError(
            f"The group type must be -1, 0 or 2, but group_type is {group_type}"
        )
    given = bias, scale, offset, antiquant_scale, antiquant_offset, per_token_scale
    lists: dict[str, Any] = {
        name: entries
        for name, entries in zip([*_BY_GROUP, "per_token_scale"], given, strict=True)
        if entries
    }
    finish = _Finish(_ACTIVATIONS.get(act_type or 0), output_dtype)
    kind = group_list_type or 0
    is_joined = split_item in (2, 3)
    if group_type == 0:
        return _by_rows(x, weight, lists, group_list, kind, finish, is_joined)
    if group_type == 2:
        _only({name: entries[0] for name, entries in lists.items()}, "in group_type 2")
        stacked = _by_depth(x, weight, group_list, kind, finish)
        return [stacked] if is_joined else list(stacked)
    require(group_list is None, "group_list", "be None in group_type -1", group_list)
    results = _one_by_one(x, weight, lists, finish)
    return [_joined("weight", results)] if is_joined else results


@device_operator(
    f"""npu_grouped_matmul.List{_SHARED.format("int[]")} ScalarType? output_dtype=None)
    -> Tensor[]""",
    is_composite=True,
)
def grouped_matmul_by_list(
    group_list: list[int] | None, group_type: int | None, **others: Any
) -> list[Tensor]:
    """Does as `npu_grouped_matmul`, with a list for `group_list`. By default `group_type` is 0, or
    -1 without one.
    """
    require(others["x"], "x", "not be empty", [])
    totals = torch.tensor(group_list, device=others["x"][0].device) if group_list else None
    group_type = (0 if group_list else -1) if group_type is None else group_type
    return torch.ops.npu.npu_grouped_matmul.default(
        group_list=totals, group_type=group_type, **others
    )
