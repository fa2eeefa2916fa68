"""What matrix products do on CPUs other than this one: many cores, and pairs of terms."""

import dataclasses
import math

import pytest
import torch
from helpers import assert_close

import opforge
from opforge import jit, ops
from opforge.cpu import gemm, tuning
from opforge.cpu.gemm_kernels import gemm_kernel

SHAPES = [
    (1, 1024, 768, 768),
    (1, 4096, 4096, 4096),
    (1, 32, 30522, 768),
    (1, 100_000, 64, 64),
    (1, 64, 64, 500_000),
    (96, 128, 128, 64),
    (3, 1000, 1000, 200),
]


@pytest.mark.parametrize("threads", [2, 7, 48, 64])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_split_keeps_every_thread_busy(shape, threads):
    batches, rows, columns, depth = sizes = gemm.Sizes(*shape)
    parts = gemm._split(threads, sizes)
    granules = tuning.tile_rows(), tuning.LINE_FLOATS, 1
    box = math.prod(
        math.ceil(size / granule / count) * granule
        for size, granule, count in zip((rows, columns, depth), granules, parts, strict=True)
    )
    slowest = box * math.ceil(batches * math.prod(parts) / threads)
    assert math.prod(sizes) / threads / slowest >= 0.85


@pytest.mark.parametrize(
    "shape", [(1, 300, 400, 200), (1, 9, 40, 60_000), (5, 70, 130, 500)], ids=str
)
def test_sixty_four_threads(shape):
    batches, rows, columns, depth = shape
    left, right = torch.randn(batches, rows, depth), torch.randn(batches, depth, columns)
    expected = left.double() @ right.double()
    with opforge.accelerate(), opforge.backend("cpu"):
        torch.set_num_threads(64)
        found = torch.bmm(left, right)
        torch.set_num_threads(2)
    assert_close(found, expected)


@pytest.fixture
def in_pairs():
    with jit.use_target(dataclasses.replace(jit.target(), has_fast_pairs=True)):
        yield
    assert any(dict(constants)["pairs"] for _, constants in gemm_kernel.specialisations)


@pytest.mark.parametrize("depth", [2, 36, 37, 1030])
def test_pairs_at_odd_addresses_and_frozen(in_pairs, depth):
    room = torch.randn(2, 70, depth + 3).bfloat16()
    room[..., 0] = room[..., depth + 1 :] = math.nan
    x, weight = room[..., 1 : depth + 1]
    layer = torch.nn.Linear(depth, 70, bias=False)
    layer.weight = torch.nn.Parameter(weight)
    with opforge.backend("cpu"), torch.no_grad():
        for found in ops.npu_linear(x, weight), opforge.freeze(layer)(x):
            assert_close(found, x.double() @ weight.double().T)


def test_pairs_keep_infinity_and_nan_in_their_place(in_pairs):
    x, weight = torch.rand(2, 40, 64).add(1).bfloat16()
    x[3, 10], x[4, 11], weight[7, 63] = math.inf, -math.inf, math.nan
    with opforge.backend("cpu"):
        assert_close(ops.npu_linear(x, weight), x.double() @ weight.double().T)
