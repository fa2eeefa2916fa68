"""Who multiplies on machines other than this one."""

import machines
import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_close

import opforge
from opforge import ops
from opforge.dispatch import costs
from opforge.dispatch.costs import ACCELERATE, FEWER_THREADS, LOWERED, NATIVE, UNMEASURED
from opforge.runtime import machine
from opforge.spec.recurrent import GRU, LSTM

OURS = "supported"

# For float32, bfloat16 and float16.
PRODUCTS = {
    "ZEN_3": (OURS, OURS, OURS),
    "ZEN_4": (OURS, NATIVE, OURS),
    "ALDER_LAKE": (UNMEASURED, OURS, OURS),
    "ICE_LAKE": (OURS, OURS, OURS),
    "SAPPHIRE_RAPIDS": (OURS, NATIVE, NATIVE),
    "APPLE_M2": (ACCELERATE, OURS, OURS),
    "GRAVITON_3": (UNMEASURED, NATIVE, NATIVE),
    "SERIAL_ZEN_3": (FEWER_THREADS,) * 3,
}


@pytest.fixture(autouse=True)
def _plain_settings():
    """The descriptions stand for the CPU, so the host's own bf16 kernels must not show."""
    with machines.forcing(bf16=False):
        yield
    torch.set_float32_matmul_precision("highest")
    for each in torch.backends, torch.backends.mkldnn.matmul, torch.backends.mkldnn.rnn:
        each.fp32_precision = "none"


def reasons(function, *args):
    with opforge.accelerate(), opforge.explain() as calls:
        function(*args)
    assert all((call.backend == "cpu") == (call.reason == OURS) for call in calls)
    return {call.reason for call in calls}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, dtype):
    expected = PRODUCTS[name][DTYPES.index(dtype)]
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((4, 768), (768, 768), (768,)))
    wide = [each.double().requires_grad_() for each in (x, weight, bias)]
    exact = F.linear(*wide)
    grads = torch.autograd.grad(exact, wide[:2], wide[0])

    def multiply():
        assert_close([F.linear(x, weight, bias), ops.npu_linear(x, weight, bias)], [exact] * 2)
        for product in torch.bmm, lambda *operands: ops.npu_bmmV2(*operands, []):
            assert_close(product(x[None], weight.T[None])[0], exact - wide[2])
        assert_close(ops.npu_linear_backward(x, x, weight), grads)

    with machine.use(machines.ZEN_3):  # so that there are repeated calls to forget
        assert reasons(ops.npu_linear, x, weight, bias) == {OURS}
        assert reasons(F.linear, x, weight, bias) == {OURS}
    with machine.use(getattr(machines, name)):
        assert reasons(multiply) == {expected}
        with opforge.backend("cpu"), opforge.explain() as calls:
            assert_close(ops.npu_linear(x, weight, bias), exact)
        assert [call.backend for call in calls] == ["cpu"]


def test_bfloat16_beside_onednn_on_amd():
    def verdict(rows, depth, columns):
        left, right = (torch.empty(each).bfloat16() for each in ((rows, depth), (depth, columns)))
        return costs.stock_product_loses(left, right, False)

    with machines.forcing(bf16=True), machine.use(machines.ZEN_4):
        assert verdict(1, 768, 3072) is verdict(64, 64, 64) is None
        assert (verdict(512, 768, 768), verdict(1, 767, 768)) == (costs.EVEN, NATIVE)
        layer = LSTM, torch.bfloat16, 16, 1 << 14
        assert costs.recurrence_loses_to_torch(*layer, is_fused=False) is None
        assert costs.recurrence_loses_to_torch(*layer, is_fused=True) == NATIVE


def test_a_product_that_is_left_to_torch_is_stock_bit_for_bit():
    x, weight = torch.randn(8, 1024), torch.randn(1024, 1024)
    expected = F.linear(x, weight)
    with machine.use(machines.APPLE_M2), opforge.accelerate():
        assert torch.equal(F.linear(x, weight), expected)


def test_one_thread_of_ours_matches_one_of_torchs():
    torch.set_num_threads(1)
    with machine.use(machines.SERIAL_ZEN_3):
        assert reasons(F.linear, torch.randn(4, 768), torch.randn(768, 768)) == {OURS}


def test_without_onednn_nothing_is_native(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with machine.use(machines.SAPPHIRE_RAPIDS):
        assert costs.product_loses_to_torch(torch.bfloat16, 64) is None


LOWERINGS = {
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "matmul": lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "all": lambda: setattr(torch.backends, "fp32_precision", "bf16"),
}


@pytest.mark.parametrize("spelling", LOWERINGS)
def test_the_precision_setting_counts_only_where_torch_can_use_it(spelling):
    with machine.use(machines.SAPPHIRE_RAPIDS):
        assert costs.loses_to_torch(torch.float32, 0) is None
        LOWERINGS[spelling]()
        assert costs.loses_to_torch(torch.float32, 0) == LOWERED
        assert costs.loses_to_torch(torch.float32, 0, is_steady=True) is None
    for other in machines.ZEN_3, machines.ZEN_4, machines.ICE_LAKE:
        with machine.use(other):
            assert costs.loses_to_torch(torch.float32, 0) is None


def test_high_precision_needs_the_newer_matrix_unit():
    torch.set_float32_matmul_precision("high")
    for each, expected in (machines.SAPPHIRE_RAPIDS, None), (machines.GRANITE_RAPIDS, LOWERED):
        with machine.use(each):
            assert costs.loses_to_torch(torch.float32, 0) == expected


def test_a_recurrent_layer_stays_ours_on_fewer_threads():
    """In a forked child, PyTorch's own threads may never start."""
    with machine.use(machines.SERIAL_ZEN_3):
        for cell in GRU, LSTM:
            assert costs.recurrence_loses_to_torch(cell, torch.float32, 64, 1 << 20, False) is None
