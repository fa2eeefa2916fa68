"""Products in int16, at "high" precision."""

import copy
import dataclasses
import math

import machines
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, guarded, ran
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import opforge
from opforge import jit, ops
from opforge.backends import cpu
from opforge.backends.cpu.attention import plans as attention_plans
from opforge.backends.cpu.gemm import blocking
from opforge.backends.cpu.rnn import schedule
from opforge.dispatch import planning
from opforge.runtime import machine
from opforge.testing.rounding import HAZARDS, precision
from opforge.testing.tolerance import (
    LIMITS,
    ROUNDED_ROW_LIMIT,
    TF32_ERROR,
    relative_error,
    worst_row_error,
)

R = torch.randn
TARGETS = {name: each for name, each in jit.host_targets().items() if name in ("avx512", "avx2")}
if "avx512" in TARGETS:
    features = TARGETS["avx512"].features.replace("+avx512vnni", "-avx512vnni")
    TARGETS["avx512 without VNNI"] = dataclasses.replace(TARGETS["avx512"], features=features)
elif TARGETS:  # its layouts, on this CPU's instructions
    TARGETS["avx512-shaped"] = dataclasses.replace(
        TARGETS["avx2"], name="avx512", lanes=16, registers=32
    )
if "avx512" in TARGETS and TARGETS["avx512"].has("avx512vnni"):

    class AsIfAvxVnni(jit.Target):
        """Its tiles, on AVX-512's encoding of the same instruction."""

        def has(self, feature):
            return feature == "avxvnni" or super().has(feature)

    host = dataclasses.replace(TARGETS["avx512"], name="avx2", lanes=8, registers=16)
    TARGETS["as if AVX-VNNI"] = AsIfAvxVnni(
        *(getattr(host, field.name) for field in dataclasses.fields(host))
    )
pytestmark = pytest.mark.skipif(not TARGETS, reason="needs AVX2")


@pytest.fixture(params=TARGETS)
def _at_any_size(request):
    with (
        jit.use_target(TARGETS[request.param]),
        machines.forcing(int16=True, bf16=False),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(blocking, "int16_pays", lambda *_: True)
        patch.setattr(schedule, "int16_pays", lambda *_: True)
        patch.setattr(attention_plans, "int16_pays_for_scores", lambda *_: True)
        patch.setattr(attention_plans, "int16_pays_in_attention", lambda: True)
        yield


at_any_size = pytest.mark.usefixtures("_at_any_size")


def multiply(left, right, bias=None):
    with precision("high"):
        assert cpu.multiplies_in_int16(left, right)
        return jit.bind(cpu.matmul, left, right, bias)()


def is_rounded(found, exact):
    return LIMITS[torch.float32] < relative_error(found, exact) < TF32_ERROR


def laid_out(matrix, is_turned):
    """It ends at an unreadable page."""
    source = matrix.mT if is_turned else matrix
    copy = guarded(source.shape, source.dtype).copy_(source)
    return copy.mT if is_turned else copy


SIZES = st.tuples(st.integers(33, 150), st.integers(40, 900), st.integers(33, 500))
TURNS = st.tuples(st.booleans(), st.booleans())


@at_any_size
@given(SIZES, TURNS, st.integers(1, 5), st.sampled_from([(), (3,)]))
def test_ordinary_input_is_finer_than_tf32(sizes, turns, threads, batch):
    (rows, depth, columns), _ = sizes, torch.set_num_threads(threads)
    left, right = map(laid_out, (R(*batch, rows, depth), R(*batch, depth, columns)), turns)
    bias = None if batch else R(columns)
    exact = left.double() @ right.double() + (0 if batch else bias)
    assert is_rounded(multiply(left, right, bias), exact)


@at_any_size
@settings(max_examples=100)
@given(SIZES, TURNS, st.lists(st.sampled_from(list(HAZARDS)), max_size=3, unique=True))
def test_each_row_keeps_its_bound(sizes, turns, hazards):
    torch.manual_seed(sum(sizes))
    left, right = R(sizes[:2]), R(sizes[1:])
    for hazard in hazards:
        HAZARDS[hazard](left, right)
    if (left.double().abs() @ right.double().abs()).max() < 1e37:  # or float32 may overflow too
        found = multiply(*map(laid_out, (left, right), turns))
        assert worst_row_error(found, left, right) < ROUNDED_ROW_LIMIT


@at_any_size
def test_features_of_many_sizes_need_no_float32():
    HAZARDS["features of many sizes"](left := R(300, 1024), right := R(1024, 400))
    assert is_rounded(multiply(left, right), left.double() @ right.double())


@at_any_size
@pytest.mark.parametrize("size", [1e2, 1e3, 1e5, 1e12])
@pytest.mark.parametrize("columns", [48, 400])
def test_an_outlier_spares_the_other_rows_and_columns(size, columns):
    left, right = R(100, 300), R(300, columns)
    left[0, 7], right[9, 0] = size, size
    exact = (left.double() @ right.double())[1:, 1:]
    assert relative_error(multiply(left, right)[1:, 1:], exact) < ROUNDED_ROW_LIMIT


@at_any_size
def test_many_tiny_terms_are_not_dropped():
    """As in the gradient of a softmax, times embeddings that have a common part."""
    left = torch.full((64, 256), 1e-5)
    left.fill_diagonal_(-1)
    sums = multiply(left, torch.ones(256, 48))
    assert relative_error(sums, left.double().sum(1, True).expand(64, 48)) < TF32_ERROR


@at_any_size
def test_a_huge_feature_leaves_bits_for_the_others():
    """It adds the same to every column, which a softmax would take away."""
    left, right = R(64, 256), R(256, 96)
    left[:, 7], right[7] = 1000, 1
    found, exact = multiply(left, right).double(), left.double() @ right.double()
    centred = [each - each.mean(1, True) for each in (found, exact)]
    assert relative_error(*centred) < 4 * TF32_ERROR


@at_any_size
@pytest.mark.parametrize("depth", [1, 2, 3, 384])
def test_the_largest_sums_do_not_overflow(depth):
    left, right = torch.zeros(40, 384), torch.zeros(384, 50)
    left[:, :depth], right[:depth] = -1, -1
    assert relative_error(multiply(left, right), torch.full((40, 50), depth)) < ROUNDED_ROW_LIMIT


@at_any_size
@given(SIZES, TURNS, st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 0.0]), min_size=1))
def test_nan_and_infinity_land_where_float32_puts_them(sizes, turns, specials):
    torch.manual_seed(sum(sizes))
    left, right = operands = R(sizes[:2]), R(sizes[1:])
    right[3] = 0
    for special in specials:
        operand = operands[torch.randint(2, ())].view(-1)
        operand[torch.randint(len(operand), ())] = special
    left[5, 3] = specials[0]
    found = multiply(*map(laid_out, operands, turns))
    assert relative_error(found, (left.double()[..., None] * right).sum(1)) < TF32_ERROR


@at_any_size
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_narrow_dtypes_follow_the_switch(dtype):
    left, right = R(70, 301).to(dtype), R(301, 90).to(dtype)
    assert not cpu.multiplies_in_int16(left, right)
    assert_close(multiply(left, right), left.double() @ right.double())


def both_passes(function, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    y = function(*leaves)
    return y, *torch.autograd.grad(
        y, leaves, torch.linspace(0, 1e4, y.numel()).sin().view_as(y).to(y)
    )


@at_any_size
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(is_causal):
    inputs = R(2, 4, 210, 40), R(2, 2, 430, 40), R(2, 2, 430, 40)

    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=is_causal, enable_gqa=True)

    exact = both_passes(attend, *(each.double() for each in inputs))
    with opforge.accelerate(), opforge.backend("cpu"), precision("high"):
        assert all(map(is_rounded, both_passes(attend, *inputs), exact))
        inputs[1][0, 0, 0, 5] = math.nan
        found = attend(*inputs)
    assert found[0, :2].isnan().all() and is_rounded(found[1], exact[0][1])


@at_any_size
@pytest.mark.parametrize(("kind", "batch", "hidden"), [(nn.GRU, 70, 50), (nn.LSTM, 2, 410)])
def test_recurrent_layers(kind, batch, hidden):
    layer, x = kind(30, hidden, bidirectional=True), R(20, batch, 30)
    wide = copy.deepcopy(layer).double()
    for special in 0.0, math.inf:  # which saturates the gates, and takes its strip to float32
        x[3, 1, 4] = special
        exact = both_passes(lambda x: wide(x)[0], x.double())
        with opforge.accelerate(), opforge.backend("cpu"), precision("high"):
            found = both_passes(lambda x: layer(x)[0], x)
        assert (
            is_rounded(found[0], exact[0])
            and relative_error(found[1], exact[1]) < ROUNDED_ROW_LIMIT
        )


@at_any_size
@pytest.mark.parametrize("kind", ["attention", "gru"])
def test_float16_layers_use_integers_only_with_the_switch(kind):
    gru, x = nn.GRU(40, 50).half(), R(2, 70, 40).half()

    def results():
        planning.forget()
        with opforge.accelerate(), opforge.backend("cpu"):
            if kind == "gru":
                return both_passes(lambda x: gru(x)[0], x)
            return both_passes(F.scaled_dot_product_attention, x[None], x[None], x[None])

    default = results()
    with precision("high"):
        assert not all(map(torch.equal, results(), default))
    with machines.forcing(int16=False):
        assert all(map(torch.equal, results(), default))


@pytest.mark.parametrize("host", ["ZEN_3", "ALDER_LAKE", "ICE_LAKE"])
def test_stock_calls_follow_the_switch_in_both_passes(host):
    x, weight, grad = R(600, 520).requires_grad_(), R(640, 520).requires_grad_(), R(600, 640)
    wide = [each.detach().double() for each in (x, weight, grad)]
    exact = wide[0] @ wide[1].T, wide[2] @ wide[1], wide[2].T @ wide[0]

    def step(linear=F.linear):
        return (y := linear(x, weight)), *torch.autograd.grad(y, (x, weight), grad)

    with machine.use(getattr(machines, host)), machines.forcing(int16=True), opforge.accelerate():
        for _ in range(2):  # the second time, the calls are repeated ones
            assert_close(step(), exact)
            for name in "high", "medium":
                with precision(name):
                    assert all(map(is_rounded, step(), exact))
        with precision("high"), opforge.explain() as calls:
            step()
            assert all(map(is_rounded, step(ops.npu_linear), exact)) or host == "ALDER_LAKE"
        assert ran(calls) >= {"mm"}
