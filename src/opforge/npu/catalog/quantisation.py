"""Quantising, and products of quantised values."""

import math
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ...ops.gemm._linear import batch_of
from ...ops.rows._npu_norms import rms_norm
from . import codes, products
from .codes import INT4, chosen
from .declaring import CODES, FLOAT, INDEX, check_tensor, device_operator, require

SCALE = *FLOAT, torch.int64
BIAS = *FLOAT, torch.int32
INTEGER_PRODUCTS = torch.int8, torch.float16, torch.bfloat16, torch.int32


def _by_runs(x1: Tensor, x2: Tensor, scale: Tensor, run: int) -> Tensor:
    """Returns the sum over runs of ((x1 - 8) @ x2) * scale, without forming x1 - 8 in int8."""
    left, right = (
        x1.unflatten(1, (-1, run)).transpose(0, 1).flatten(0, 1),
        x2.unflatten(0, (-1, run)),
    )
    sums = products.exact(left, right, products.even_ends(left, len(right)))
    sums = sums.view(len(right), x1.shape[0], x2.shape[1]) - 8 * right.sum(1, keepdim=True)
    return (sums * widened(scale)[:, None]).sum(0)


def _shared_by_runs(offsets: Tensor | None) -> Tensor | None:
    """Returns one row of the offsets in packed scales, since a result has one for all its runs."""
    if offsets is None or not len(offsets):
        return None
    is_shared = not check.has_values(offsets) or (offsets == offsets[0]).all()
    require(is_shared, "scale", "hold the same offsets in each of its rows", offsets)
    return offsets[0]


def _batched(x1: Tensor, x2: Tensor) -> Tensor:
    if x2.dim() == 2:
        rows = x1.flatten(0, -2)
        return products.exact(rows, x2[None], products.even_ends(rows)).view(
            *x1.shape[:-1], x2.shape[1]
        )
    batch: Any = batch_of(x1, x2)
    require(batch is not None, "x2", "have batches that suit x1", x2)
    rows = x1.expand(*batch, -1, -1).flatten(0, -2)
    right = x2.expand(*batch, -1, -1).flatten(0, -3)
    sums = products.exact(rows, right, products.even_ends(rows, len(right)))
    return sums.view(*batch, x1.shape[-2], x2.shape[-1])


@device_operator("""npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,
    Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None,
    int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None,
    int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor""")
def quant_matmul(
    x1: Annotated[Tensor, CODES, "... M A"],
    x2: Annotated[Tensor, CODES, "... B C"],
    scale: Annotated[Tensor, SCALE],
    offset: Annotated[Tensor | None, FLOAT],
    pertoken_scale: Annotated[Tensor | None, FLOAT],
    bias: Annotated[Tensor | None, BIAS],
    output_dtype: int | None,
    group_sizes: list[int] | None,
) -> Tensor:
    """Returns `(x1 @ x2 + int32 bias) * scale * pertoken_scale + float bias + offset`, of int8 or
    of packed int4. An int32 result is the unscaled sum. Beside int8, a packed `x2` needs
    `group_sizes=[0, 0, g]` and a row of `scale` for every g terms, and 8 is subtracted from `x1`.
    """
    dtype = chosen("output_dtype", output_dtype, *INTEGER_PRODUCTS)
    is_mixed = x1.dtype != x2.dtype
    require(not is_mixed or x1.dtype is torch.int8, "x2", "be packed, as x1 is", x2.dtype)
    x1 = codes.unpacked(x1)
    x2 = codes.unpacked(x2, x1.shape[-1])
    require(x2.shape[-2] == x1.shape[-1], "x2", f"have {x1.shape[-1]} rows", x2)
    sizes = {"M": x1.shape[-2], "N": x2.shape[-1], "R": math.prod(x1.shape[:-1])}
    if offset is not None:
        check_tensor("offset", offset, sizes, FLOAT, "1", "N", "1 N")
    if pertoken_scale is not None:
        check_tensor("pertoken_scale", pertoken_scale, sizes, FLOAT, "M", "M 1", "R")
        is_shared = pertoken_scale.numel() == sizes["M"]
        pertoken_scale = pertoken_scale.reshape(*((sizes["M"],) if is_shared else x1.shape[:-1]), 1)
    if is_mixed:
        run = group_sizes[-1] if group_sizes else 0
        is_valid = group_sizes == [0, 0, run] and run > 0 and x1.shape[-1] % run == 0
        require(is_valid, "group_sizes", "be [0, 0, a divisor of the depth]", group_sizes)
        require(bias is None, "bias", "be None beside group_sizes", bias)
        require(dtype is not torch.int32, "output_dtype", "not be int32 beside group_sizes", dtype)
        check.rank(2, x1=x1, x2=x2)
        check.shape((len(x2) // run, sizes["N"]), scale=scale)
        factor, packed_offset = codes.scale_and_offset(scale, dtype)
        values = products.shifted(_by_runs(x1, x2, factor, run), offset)
        values = values if pertoken_scale is None else values * pertoken_scale
        return codes.cast(products.shifted(values, _shared_by_runs(packed_offset)), dtype)
    require(
        not any(group_sizes or ()), "group_sizes", "be None unless x2 alone is packed", group_sizes
    )
    check_tensor("scale", scale, sizes, SCALE, "1", "N", "1 N")
    sums = _batched(x1, x2)
    if bias is not None:
        check_tensor("bias", bias, sizes, BIAS, "N", "... 1 N")
        require(check.covers(sums.shape, bias), "bias", "have the batches of the result", bias)
    if dtype is torch.int32:
        return products.unscaled(sums, bias, offset=offset, pertoken_scale=pertoken_scale)
    return codes.cast(products.dequantised(sums, scale, pertoken_scale, bias, offset, dtype), dtype)


@device_operator(
    """npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale,
    Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None,
    Tensor? bias=None, int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None)
    -> Tensor""",
    ignored="inner_precise",
)
def weight_quant_batchmatmul(
    x: Annotated[Tensor, FLOAT, "M K"],
    weight: Annotated[Tensor, CODES, "A B"],
    antiquant_scale: Annotated[Tensor, FLOAT],
    antiquant_offset: Annotated[Tensor | None, BIAS],
    quant_scale: Annotated[Tensor | None, SCALE],
    quant_offset: Annotated[Tensor | None, FLOAT],
    bias: Annotated[Tensor | None, FLOAT],
    antiquant_group_size: int,
) -> Tensor:
    """Returns `x @ ((weight + antiquant_offset) * antiquant_scale) + bias`, for an int8 or packed
    `weight`. With `quant_scale`, the result is multiplied by that and rounded to int8.
    """
    weight = codes.unpacked(weight, x.shape[1])
    run = antiquant_group_size
    require(len(weight) == x.shape[1], "weight", f"have {x.shape[1]} rows", weight)
    require(run >= 0, "antiquant_group_size", "not be negative", run)
    require(
        quant_offset is None or quant_scale is not None,
        "quant_offset",
        "come with quant_scale",
        quant_offset,
    )
    sizes = {"N": weight.shape[1], "P": math.ceil(len(weight) / run) if run else 1}
    by_column = ("1", "N", "1 N", "1 1")
    factors = []
    for name, tensor in check.present(
        quant_scale=quant_scale, quant_offset=quant_offset, bias=bias
    ).items():
        check_tensor(name, tensor, sizes, (), *by_column)
    for name, tensor in check.present(
        antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset
    ).items():
        check_tensor(name, tensor, sizes, (), *(["P N"] if run else by_column))
        factors.append(tensor.expand(1, sizes["P"], sizes["N"]))
    scale, offset = (*factors, None)[:2]
    assert scale is not None
    values = products.with_codes(
        x, weight[None], products.even_ends(x), scale, offset, run or len(weight)
    )
    values = values if bias is None else values + bias
    if quant_scale is None:
        return values.to(x.dtype)
    factor, packed_offset = codes.scale_and_offset(quant_scale, torch.int8)
    return codes.cast(products.shifted(values * factor, quant_offset, packed_offset), torch.int8)


@device_operator("""npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None,
    Tensor? group_index=None, int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0)
    -> (Tensor, Tensor)""")
def dynamic_quant(
    input: Annotated[Tensor, FLOAT, "... T H"],
    smooth_scales: Annotated[Tensor | None, FLOAT, "H", "G H"],
    group_index: Annotated[Tensor | None, INDEX, "G"],
    dst_type: int | None,
) -> tuple[Tensor, Tensor]:
    """Rounds each row of `input * smooth_scales` to int8 or packed int4, and returns the rows'
    scales too. `group_index` has the running totals of the rows that share a smoothing scale.
    """
    dtype = chosen("dst_type", dst_type, torch.int8, INT4)
    values = widened(input)
    has_groups = smooth_scales is not None and smooth_scales.dim() == 2
    require(
        has_groups == (group_index is not None),
        "group_index",
        "come with a matrix of smooth_scales",
        group_index,
    )
    if smooth_scales is not None and group_index is not None:
        check.running_totals("group_index", group_index, rows := math.prod(input.shape[:-1]))
        smooth_scales = products.for_each_row(smooth_scales, group_index.contiguous(), rows).view(
            input.shape
        )
    return codes.by_rows(
        values if smooth_scales is None else values * smooth_scales, dtype, "input"
    )


def _along(name: str, factor: Tensor, x: Tensor, axis: int) -> Tensor:
    """Returns a view that broadcasts to `x`. A vector runs along the axis."""
    if factor.dim() == 1 and factor.numel() != 1:
        require(-x.dim() <= axis < x.dim(), "axis", f"be one of the input's {x.dim()}", axis)
        factor = factor.view(len(factor), *[1] * (x.dim() - 1 - axis % x.dim()))
    factor = factor.reshape(()) if factor.numel() == 1 else factor
    require(check.covers(x.shape, factor), name, f"broadcast to {tuple(x.shape)}", factor)
    return factor


def _affine(x: Tensor, divides: bool, axis: int, **pair: Tensor | None) -> Tensor:
    """Applies the `pair`, which is a scale and a zero point."""
    scale, *zero = (_along(name, factor, x, axis) for name, factor in check.present(**pair).items())
    return (x / scale if divides else x * scale) + (zero[0] if zero else 0)


@device_operator("""npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype,
    int axis=1, bool div_mode=True) -> Tensor""")
def quantize(
    self: Annotated[Tensor, FLOAT, "... H"],
    scales: Annotated[Tensor, FLOAT],
    zero_points: Tensor | None,
    dtype: int,
    axis: int,
    div_mode: bool,
) -> Tensor:
    """Rounds `self / scales + zero_points` along `axis`. Without `div_mode` it multiplies, may pack
    int4, and runs along the last axis unless `axis` is -2.
    """
    kind = chosen("dtype", dtype, torch.int8, torch.uint8, torch.int32, *[INT4] * (not div_mode))
    axis = axis if div_mode or axis == -2 else -1
    values = _affine(widened(self), div_mode, axis, scales=scales, zero_points=zero_points)
    return codes.cast(values, kind, "self")


@device_operator("""npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None,
    int? dst_dtype=None, int? src_dtype=None) -> Tensor""")
def anti_quant(
    x: Annotated[Tensor, CODES, "... H"],
    scale: Annotated[Tensor, FLOAT, "N"],
    offset: Annotated[Tensor | None, FLOAT, "N", "1"],
    dst_dtype: int | None,
    src_dtype: int | None,
) -> Tensor:
    """Returns `(x + offset) * scale` along the last axis, in 16 bits. An int32 `x` is packed."""
    dtype = chosen("dst_dtype", dst_dtype, torch.float16, torch.bfloat16)
    chosen("src_dtype", src_dtype, torch.int8, INT4, torch.int32)
    values = codes.unpacked(x).float()
    factor = _along("scale", scale, values, -1)
    return ((values if offset is None else values + offset) * factor).to(dtype)


@device_operator(
    "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
    ignored="inner_k_tiles",
)
def convert_weight_to_int4pack(weight: Annotated[Tensor, (torch.int32,), "K N", "G K N"]) -> Tensor:
    """Packs values from -8 to 7, eight to each int32."""
    check.within("weight", weight, -8, 8)
    return codes.packed("weight", weight)


@device_operator(
    "npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor"
)
def trans_quant_param(
    scale: Annotated[Tensor, (torch.float32,)],
    offset: Annotated[Tensor | None, (torch.float32,)],
    round_mode: Literal[0, 1, None],
) -> Tensor:
    """Returns an int64 with the top 19 bits of `scale` in its low half, `offset` in bits 37 to 45,
    and bit 46 set. The products take it as a scale, and add its offset to an int8 result.
    """
    if offset is not None:
        check.broadcast(("scale", "offset"), scale, offset)
    return codes.packed_scale(scale, offset, bool(round_mode))


def _normalised(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns the unrounded RMS norm of x1 + x2, and that sum."""
    check.alike(x1=x1, x2=x2)
    check.shape(x1.shape, x2=x2)
    x = widened(x1) + x2
    y = rms_norm.run(x, gamma.flatten().to(x.dtype), epsilon)[0]
    return y if beta is None else y + beta.flatten(), x.to(x1.dtype)


@device_operator("""npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1,
    Tensor? zero_points1, Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, *,
    int axis=-1, float epsilon=1e-06, bool div_mode=True, int? dst_type=None)
    -> (Tensor, Tensor, Tensor)""")
def add_rms_norm_quant(
    x1: Annotated[Tensor, FLOAT, "... H"],
    x2: Tensor,
    gamma: Annotated[Tensor, FLOAT, "H", "1 H"],
    scales1: Annotated[Tensor, FLOAT],
    zero_points1: Tensor | None,
    beta: Annotated[Tensor | None, FLOAT, "H", "1 H"],
    scales2: Annotated[Tensor | None, FLOAT],
    zero_points2: Tensor | None,
    epsilon: float,
    div_mode: bool,
    dst_type: int | None,
) -> tuple[Tensor, ...]:
    """Returns `npu_quantize` to int8 of `rms_norm(x1 + x2) * gamma + beta`, by each pair of scales
    and zero points, and then the sum.
    """
    dtype = chosen("dst_type", dst_type, torch.int8)
    require(
        zero_points2 is None or scales2 is not None,
        "zero_points2",
        "come with scales2",
        zero_points2,
    )
    y, x = _normalised(x1, x2, gamma, beta, epsilon)
    first = codes.cast(_affine(y, div_mode, -1, scales1=scales1, zero_points1=zero_points1), dtype)
    if scales2 is None:
        return first, torch.zeros_like(first), x
    return (
        first,
        codes.cast(_affine(y, div_mode, -1, scales2=scales2, zero_points2=zero_points2), dtype),
        x,
    )


@device_operator("""npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *,
    Tensor? smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6,
    bool[2]? output_mask=None, int? y_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""")
def add_rms_norm_dynamic_quant(
    x1: Annotated[Tensor, FLOAT, "... T H"],
    x2: Tensor,
    gamma: Annotated[Tensor, FLOAT, "H"],
    smooth_scale1: Annotated[Tensor | None, FLOAT, "H"],
    smooth_scale2: Annotated[Tensor | None, FLOAT, "H"],
    beta: Annotated[Tensor | None, FLOAT, "H"],
    epsilon: float,
    output_mask: list[bool] | None,
    y_dtype: int | None,
) -> tuple[Tensor, ...]:
    """Applies `npu_dynamic_quant` to `rms_norm(x1 + x2) * gamma + beta`, by each smoothing scale.
    It returns both results, the sum, and both sets of scales.
    """
    dtype = chosen("y_dtype", y_dtype, torch.int8)
    wanted = output_mask or (True, True)
    require(len(wanted) == 2, "output_mask", "have two flags", output_mask)
    y, x = _normalised(x1, x2, gamma, beta, epsilon)
    (y1, scale1), (y2, scale2) = (
        codes.by_rows(y if smooth is None else y * smooth)
        if is_wanted
        else (y.new_zeros(1, dtype=dtype), y.new_zeros(1, dtype=torch.float32))
        for smooth, is_wanted in zip((smooth_scale1, smooth_scale2), wanted, strict=True)
    )
    return y1, y2, x, scale1, scale2
