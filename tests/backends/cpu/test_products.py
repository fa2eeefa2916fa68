"""Matrix products: every route and layout, many cores, and the bfloat16 micro-kernel."""

import itertools
import math

import machines
import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_close, launch

import opforge
from opforge import jit, ops
from opforge.backends import cpu
from opforge.backends.cpu import tuning
from opforge.backends.cpu.gemm import blocking, partitions, thin_plans
from opforge.backends.cpu.gemm.blocked import gemm_kernel
from opforge.backends.cpu.gemm.microkernels.table import select
from opforge.dispatch import costs
from opforge.jit import Split
from opforge.runtime import recording

LAYOUTS = list(itertools.product([False, True], repeat=2))

# All shapes here are (batches, rows, columns, depth).
SHAPES = [
    (1, 1024, 768, 768),
    (1, 4096, 4096, 4096),
    (1, 32, 30522, 768),
    (1, 100_000, 64, 64),
    (1, 64, 64, 500_000),
    (1, 768, 768, 32768),
    (96, 128, 128, 64),
    (65, 512, 512, 64),
    (3, 1000, 1000, 200),
]
THIN_SHAPES = [(1, 1, 4096, 4096), (1, 4, 50257, 768), (1, 1, 41, 1 << 20), (12, 8, 2048, 2048)]


def balance(threads, sizes, parts, granules):
    """The mean work of a thread over that of the slowest."""
    box = math.prod(
        math.ceil(size / granule / count) * min(granule, size)
        for size, granule, count in zip(sizes[1:], granules, parts, strict=True)
    )
    return math.prod(sizes) / threads / (box * math.ceil(sizes[0] * math.prod(parts) / threads))


@pytest.mark.parametrize("threads", [2, 7, 48, 64, 128])
def test_the_split_keeps_every_thread_busy(threads):
    floats = select(torch.float32)
    for sizes in itertools.starmap(partitions.ProductShape, SHAPES):
        granules = floats.mr, tuning.LINE_FLOATS, 1
        assert (
            balance(
                threads,
                sizes,
                blocking.partition_blocked(Split(threads), sizes, floats).parts,
                granules,
            )
            >= 0.85
        ), sizes
    for sizes, by_dots in itertools.product(
        itertools.starmap(partitions.ProductShape, THIN_SHAPES), (0, 1)
    ):
        parts = thin_plans.partition_thin(Split(threads), sizes, by_dots).parts
        assert balance(threads, sizes, parts, (1, tuning.LINE_FLOATS, 1)) >= 0.75, sizes


@pytest.mark.parametrize("threads", [64, 96, 128])
def test_the_split_weighs_few_options(threads):
    def cost(*parts):
        weighed.append(parts)
        return 1e12 / math.prod(parts)

    for shape in SHAPES:
        weighed = []
        partitions.partitioned(Split(threads), partitions.ProductShape(*shape), cost)
        assert len(weighed) <= 120


@pytest.mark.parametrize("threads", [64, 128])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_scratch_is_a_fraction_of_the_operands_and_of_each_cache(dtype, threads):
    torch.set_num_threads(threads)
    ragged = (1, 4099, 4099, 4099), (1, 8192, 50257, 16), (1, 2048, 2048, 1 << 17)
    for shape in *SHAPES, *THIN_SHAPES, *ragged:
        batches, rows, columns, depth = shape
        left, right = (
            torch.empty(batches, n, depth, dtype=dtype, device="meta") for n in shape[1:3]
        )
        for transposed in right.mT, right.view(batches, depth, columns):
            plan = recording.record(cpu.matmul, left, transposed, None)
            operands = batches * (rows + columns) * depth * dtype.itemsize
            each = jit.target().l2_bytes * (
                0.7 if dtype is torch.float32 and columns % 16 == 0 else 0.85
            )
            assert plan.scratch_bytes <= 0.15 * operands + threads * each, shape


def operands(shape, layout, dtype):
    """With NaN after each row, which a kernel may read but must not use."""
    batches, rows, columns, depth = shape
    for size, is_transposed in zip(((rows, depth), (depth, columns)), layout, strict=True):
        height, width = size[::-1] if is_transposed else size
        room = torch.full((batches, height, width + 1), math.nan, dtype=dtype)
        matrix = room[..., :width].normal_()
        yield matrix.mT if is_transposed else matrix


def check_product(shape, layout, dtype, threads=2):
    left, right = operands(shape, layout, dtype)
    bias = torch.randn(shape[2]).to(dtype) * math.sqrt(shape[3])
    expected = left.double() @ right.double()
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        torch.set_num_threads(threads)
        found = torch.bmm(left, right), torch.addmm(bias, left[0], right[0])
        torch.set_num_threads(2)
    assert [call.backend for call in calls] == ["cpu", "cpu"]
    assert_close(found, (expected, expected[0] + bias))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 4200, 23),  # one long row, in two blocks
        (2, 1, 9, 9000),  # dots in blocks of depth, and parts of it
        (1, 3, 1100, 70),
        (1, 7, 33, 5000),
        (2, 30, 20, 700),  # narrow
        (1, 4200, 1, 35),  # a few columns
        (2, 1100, 5, 130),
        (1, 40, 3, 20_000),
        (1, 300, 1, 1),
        (1, 600, 101, 300),  # staged in blocks of rows
        (1, 70, 1100, 6),  # staged a strip at a time
    ],
    ids=str,
)
def test_every_route_in_every_layout(shape, dtype):
    for layout in LAYOUTS:
        check_product(shape, layout, dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 300, 400, 200),
        (1, 9, 40, 60_000),
        (5, 70, 130, 500),
        (1, 2, 3000, 1000),
        (1, 2000, 3, 1500),
    ],
    ids=str,
)
def test_sixty_four_threads(shape, dtype):
    for layout in LAYOUTS[:2]:
        check_product(shape, layout, dtype, threads=64)


@pytest.mark.parametrize(
    ("shape", "layout", "threads", "is_ours"),
    [
        ((1, 1, 1024, 1024), (False, True), 2, True),
        ((1, 1, 1024, 1024), (False, True), 1, False),
        ((1, 4, 1024, 1024), (False, True), 1, True),
        ((1, 20_000, 4, 512), (False, True), 1, True),
        ((1, 8, 20_000, 16), (False, False), 2, False),
        ((1, 400, 400, 400), (False, False), 2, True),
        ((1, 400, 400, 400), (True, False), 2, False),
        ((1, 2048, 2048, 8), (True, False), 2, True),
    ],
    ids=str,
)
def test_shapes_that_we_cannot_win_are_left_to_torch(shape, layout, threads, is_ours):
    left, right = (each[0] for each in operands(shape, layout, torch.float32))
    bias = torch.randn(shape[2])
    torch.set_num_threads(threads)
    with opforge.accelerate(), opforge.explain() as calls:
        found = F.linear(left, right.T, bias), left @ right
    expected = ("cpu", "supported") if is_ours else ("torch", costs.EVEN)
    assert [call[1:] for call in calls] == [expected] * 2
    exact = left.double() @ right.double()
    assert_close(found, (exact + bias, exact))


@pytest.fixture
def in_bf16(monkeypatch):
    """Lists whether each launch of the blocked kernel multiplies in bfloat16, where it may."""
    launches, call = [], jit.kernel.__call__

    def watched(kernel, *args, **constants):
        launches.extend([constants["micro_kernel"].kind == "bf16"] if kernel is gemm_kernel else [])
        call(kernel, *args, **constants)

    monkeypatch.setattr(jit.kernel, "__call__", watched)
    with machines.forcing(bf16=True):
        yield launches


@pytest.mark.parametrize("depth", [2, 36, 37, 1030])
def test_bf16_at_odd_addresses(in_bf16, depth):
    room = torch.randn(2, 70, depth + 3).bfloat16()
    room[..., 0] = room[..., depth + 1 :] = math.nan
    x, weight = room[..., 1 : depth + 1]
    with opforge.backend("cpu"):
        assert_close(ops.npu_linear(x, weight), x.double() @ weight.double().T)
    assert in_bf16 == [depth % 2 == 0]


def test_bf16_keeps_infinity_and_nan_in_their_place(in_bf16):
    x, weight = torch.rand(2, 40, 64).add(1).bfloat16()
    x[3, 10], x[4, 11], weight[7, 63] = math.inf, -math.inf, math.nan
    with opforge.backend("cpu"):
        assert_close(ops.npu_linear(x, weight), x.double() @ weight.double().T)
    assert in_bf16 == [True]


EPILOGUE_SHAPES = [
    (1, 70, 96, 200),  # in the result
    (1, 300, 101, 700),  # staged
    (1, 40, 20, 30_000),  # in parts of the depth
    (1, 3, 200, 300),  # thin
    (1, 500, 3, 100),  # and transposed
    (3, 9, 33, 1),
    (2, 5, 7, 0),
]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("epilogue", [("gelu", "residual"), ("residual", "relu")], ids="-".join)
def test_an_epilogue_follows_the_bias_on_every_route(epilogue, dtype):
    for shape, layout in itertools.product(EPILOGUE_SHAPES, LAYOUTS[:2]):
        left, right = operands(shape, layout, dtype)
        left /= math.sqrt(shape[3])
        bias, residual = torch.randn(shape[2]).to(dtype), torch.randn(shape[:3]).to(dtype)
        steps = {"gelu": F.gelu, "relu": F.relu, "residual": residual.add}
        expected = steps[epilogue[1]](steps[epilogue[0]](left.double() @ right.double() + bias))
        assert_close(launch(cpu.matmul, left, right, bias, None, epilogue, residual), expected)


def test_stock_calls_with_an_epilogue():
    def calls(x, bias):
        activated = (torch._addmm_activation(bias, x, x, use_gelu=each) for each in (False, True))
        return torch.addmm(x.T, x, x), *activated

    x, bias = torch.randn(400, 400) / 20, torch.randn(400)
    x[7, 3] = math.nan
    with opforge.accelerate(), opforge.explain() as explained:
        found = calls(x, bias)
    assert [call.backend for call in explained] == ["cpu"] * 3
    assert_close(found, calls(x.double(), bias.double()))
