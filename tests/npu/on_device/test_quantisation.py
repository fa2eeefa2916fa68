"""The quantising operators, against formulas in float64 and int64."""

import struct

import pytest
import torch
import torch_npu
from calling import R, assert_rounded, call, int4, integers, refuses
from helpers import assert_close, ran

import opforge

MATMUL, WEIGHT_ONLY = "npu_quant_matmul", "npu_weight_quant_batchmatmul"


@pytest.mark.parametrize("depth", [0, 1, 77, 5001])
@pytest.mark.parametrize("shapes", [((1,), ()), ((2, 9), ()), ((2, 1, 9), (3,))])
def test_integer_sums_are_exact(depth, shapes):
    x1, x2 = integers(*shapes[0], depth), integers(*shapes[1], 21, depth).mT
    x1[..., 0, :], x2[..., 0], x2[..., 1] = -128, -128, 127  # past what float32 can count
    with opforge.explain() as calls:
        found = call(MATMUL, x1, x2, torch.ones(1), output_dtype=torch.int32)
    assert ran(calls) == {"grouped_mm"} and torch.equal(found, (x1.long() @ x2.long()).int())


def test_scaled_products():
    x1, x2, scale, by_token, offset = (
        integers(2, 5, 16, bits=4),
        integers(16, 24, bits=4),
        R(24),
        R(5),
        R(24),
    )
    sums, whole, part = (x1.long() @ x2.long()).double(), integers(24).int(), R(2, 1, 24)
    assert_rounded(
        call(MATMUL, x1, x2, scale, offset=offset, bias=whole), (sums + whole) * scale + offset
    )
    expected, options = (
        sums * scale * by_token[:, None] + part,
        {"pertoken_scale": by_token, "bias": part},
    )
    for operands in (x1, x2), (int4(x1), int4(x2)), (int4(x1), int4(x2.T).T):
        assert_close(
            call(MATMUL, *operands, scale, output_dtype=torch.float16, **options), expected
        )
    blocked, coded = (
        torch_npu.npu_format_cast(x2.npu(), 29),
        torch_npu.npu_trans_quant_param(scale.bfloat16().float().npu()),
    )
    found = torch_npu.npu_quant_matmul(x1.npu(), blocked, coded, output_dtype=torch.bfloat16)
    assert_close(found, sums * scale.bfloat16())


def test_int8_by_int4_in_runs():
    x1, x2, scale, offset, by_token = (
        integers(5, 32),
        integers(32, 8, bits=4),
        R(2, 8),
        R(8),
        R(5, 1),
    )
    options = {"offset": offset, "pertoken_scale": by_token, "output_dtype": torch.bfloat16}
    expected = (
        (x1.double() - 8) @ (x2 * scale.double().repeat_interleave(16, 0)) + offset
    ) * by_token
    assert_close(call(MATMUL, x1, int4(x2), scale, group_sizes=[0, 0, 16], **options), expected)
    refuses(MATMUL, "group_sizes", x1, int4(x2), scale, **options)


@pytest.mark.parametrize("run", [0, 16])
@pytest.mark.parametrize("rows", [1, 40])
def test_integer_weights(rows, run):
    x, weight, bias = R(rows, 40).half(), integers(40, 24, bits=4), R(24)
    scale, offset = R(2, 3 if run else 1, 24).half()
    shifts, factors = (
        each.double().repeat_interleave(run or 40, 0)[:40] for each in (offset, scale)
    )
    expected, options = (
        x.double() @ ((weight + shifts) * factors) + bias,
        {"bias": bias, "antiquant_group_size": run},
    )
    packed = call("npu_convert_weight_to_int4pack", weight.int())
    assert torch.equal(packed, int4(weight))
    for given in weight, weight.T.contiguous().T, packed, int4(weight.T).T:
        assert_close(call(WEIGHT_ONLY, x, given, scale, offset, **options), expected)
    found = call(
        WEIGHT_ONLY, x, weight, scale, offset, torch.tensor([0.5]), torch.ones(24), **options
    )
    assert_rounded(found, expected / 2 + 1)
    x[0, 3] = torch.inf
    assert_close(
        call(WEIGHT_ONLY, x, weight, scale, offset, **options),
        x.double() @ ((weight + shifts) * factors) + bias,
    )


def test_dynamic_quant():
    x, smooth = R(2, 3, 16).half(), R(2, 16)
    x[0, 1] = 0
    found, scales = call(
        "npu_dynamic_quant", x, smooth_scales=smooth, group_index=torch.tensor([2, 6])
    )
    values = x.double() * smooth[[0, 0, 1, 1, 1, 1]].view(x.shape)
    assert_close(scales, values.abs().amax(2) / 127)
    assert_rounded(found, (values / scales[..., None]).nan_to_num())
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -7, 3, 0, 6.5]])
    found, scales = call("npu_dynamic_quant", x, dst_type=torch.quint4x2)
    assert torch.equal(
        found, int4(torch.tensor([[0, 2, 2, 0, -7, 3, 0, 6]]))
    ) and scales.tolist() == [1]


def test_quantize_and_back():
    x, scales, zero = 99 * R(2, 8, 16), R(16), integers(16)
    found = call("npu_quantize", x, scales[:8], zero[:8], torch.quint8)
    assert found.dtype is torch.uint8
    assert_rounded(found, x.double() / scales[:8, None] + zero[:8, None], 0, 255)
    assert_rounded(
        call("npu_quantize", x, scales, zero, torch.qint8, 1, False), x.double() * scales + zero
    )
    assert call(
        "npu_quantize", torch.tensor([1e20, -1e20]), torch.ones(1), None, torch.qint32
    ).tolist() == [2**31 - 1, -(2**31)]
    packed = call("npu_quantize", x, scales[:8], None, torch.quint4x2, -2, False)
    small = (x * scales[:8, None]).round().clamp(-8, 7)
    assert torch.equal(packed, int4(small))
    for given in packed, small.char():
        assert_close(
            call("npu_anti_quant", given, scales, offset=-scales),
            (small.double() - scales) * scales,
        )


def test_trans_quant_param():
    scale, offset = torch.tensor([-1.2345, 0.1]), torch.tensor([-3.2, 999.0])
    words = struct.unpack("2I", struct.pack("2f", *scale.tolist()))
    for mode in 0, 1:
        tops = [(round(each / 8192) if mode else each // 8192) << 13 | 1 << 46 for each in words]
        assert call("npu_trans_quant_param", scale, offset, mode).tolist() == [
            tops[0] | 509 << 37,
            tops[1] | 255 << 37,
        ]


def test_a_packed_scale_adds_its_offset_to_an_int8_result():
    x, weight = integers(5, 16, bits=4), integers(16, 8, bits=4)
    scale = torch.tensor([0.25, -0.5] * 4)
    offset = torch.tensor([-256.0, -100, -1, 0, 1, 17, 200, 255])
    packed = call("npu_trans_quant_param", scale, offset)
    exact = x.double() @ weight.double() * scale
    groups = {"group_list": torch.tensor([2, 5]), "group_type": 0, "split_item": 2}
    runs = {"group_sizes": [0, 0, 8]}
    for found in (
        call(MATMUL, x, weight, packed),
        call(MATMUL, x + 8, int4(weight), packed.expand(2, 8), **runs),
        call(WEIGHT_ONLY, x.half(), weight, torch.ones(8).half(), quant_scale=packed),
        *call("npu_grouped_matmul", [x], [weight] * 2, scale=[packed] * 2, **groups),
    ):
        assert torch.equal(found, (exact + offset).round().clamp(-128, 127).char())
    assert torch.equal(call(MATMUL, x, weight, packed, output_dtype=torch.float16), exact.half())
    refuses(MATMUL, "scale", x, int4(weight), torch.stack([packed, packed.flip(0)]), **runs)


def test_products_without_a_depth_are_zero():
    x, weight, scale = integers(2, 0), integers(0, 8), R(0, 8)
    for found in (
        call(MATMUL, x, int4(weight), scale, group_sizes=[0, 0, 4]),
        call(WEIGHT_ONLY, x.half(), weight, scale, antiquant_group_size=4),
    ):
        assert found.tolist() == [[0] * 8] * 2


def test_norms():
    (x1, x2), (gamma, beta, first, second) = R(2, 3, 16).half(), R(4, 16).half()
    x = x1.double() + x2
    y = x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * gamma + beta
    found = call(
        "npu_add_rms_norm_quant",
        x1,
        x2,
        gamma,
        first / 8,
        None,
        beta,
        second,
        zero := integers(16).int(),
    )
    assert_rounded(found[0], y / (first / 8))
    assert_rounded(found[1], y / second + zero)
    assert_close(found[2], x)
    name, options = (
        "npu_add_rms_norm_dynamic_quant",
        {"smooth_scale1": first, "smooth_scale2": second, "beta": beta},
    )
    y1, y2, total, scale1, scale2 = call(name, x1, x2, gamma, **options)
    for codes, scale, values in (y1, scale1, y * first), (y2, scale2, y * second):
        assert_close([scale, total], [values.abs().amax(1) / 127, x])
        assert_rounded(codes, values / scale[:, None])
    assert [it.numel() for it in call(name, x1, x2, gamma, output_mask=[True, False])] == [
        48,
        1,
        48,
        3,
        1,
    ]


X, W = integers(2, 8), integers(8, 8)


@pytest.mark.parametrize(
    ("name", "argument", "args", "kwargs"),
    [
        (MATMUL, "x2", (X, W[:7], R(1)), {}),
        (MATMUL, "x1", (X.float(), W, R(1)), {}),
        (MATMUL, "scale", (X, W, R(7)), {}),
        (MATMUL, "pertoken_scale", (X, W, R(8)), {"pertoken_scale": R(3)}),
        (
            MATMUL,
            "pertoken_scale",
            (X, W, R(8)),
            {"pertoken_scale": R(2), "output_dtype": torch.int32},
        ),
        (MATMUL, "bias", (X, W, R(8)), {"bias": R(3, 1, 8)}),
        (MATMUL, "output_dtype", (X, W, R(8)), {"output_dtype": torch_npu.float8_e5m2}),
        (MATMUL, "y_scale", (X, W, R(8)), {"y_scale": R(1)}),
        (WEIGHT_ONLY, "antiquant_scale", (X.float(), W, R(3, 8)), {"antiquant_group_size": 4}),
        (
            "npu_dynamic_quant",
            "group_index",
            (R(2, 8),),
            {"smooth_scales": R(1, 8), "group_index": torch.tensor([3])},
        ),
        ("npu_dynamic_quant", "quant_mode", (R(2, 8),), {"quant_mode": "pertensor"}),
        ("npu_dynamic_quant", "input", (R(2, 7),), {"dst_type": torch_npu.int4}),
        ("npu_quantize", "scales", (R(2, 8), R(3), None, torch.qint8), {}),
        ("npu_quantize", "dtype", (R(2, 8), R(8), None, torch.quint4x2), {}),
        ("npu_convert_weight_to_int4pack", "weight", (W.int().abs() + 8,), {}),
    ],
)
def test_mistakes(name, argument, args, kwargs):
    refuses(name, argument, *args, **kwargs)


def test_a_scale_comes_before_an_overflow():
    x, weight = torch.full((1, 2), 1e37), torch.full((2, 1), 100).char()
    assert_close(call(WEIGHT_ONLY, x, weight, torch.tensor([1e-3])), torch.tensor([[2e36]]))
