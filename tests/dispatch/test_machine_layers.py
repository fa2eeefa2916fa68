"""Who runs recurrent layers and attention on machines whose matrix unit only PyTorch can use."""

from functools import partial

import machines
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import opforge
from opforge.dispatch.costs import ACCELERATE, LOWERED, NATIVE
from opforge.runtime import machine

OURS = "supported"
AMX, APPLE = machines.SAPPHIRE_RAPIDS, machines.APPLE_M2


@pytest.fixture(autouse=True)
def _plain_settings():
    """The descriptions stand for the CPU, so the host's own bf16 kernels must not show."""
    with machines.forcing(bf16=False):
        yield
    torch.set_float32_matmul_precision("highest")
    for each in torch.backends.mkldnn.matmul, torch.backends.mkldnn.rnn:
        each.fp32_precision = "none"


def recurrent(kind, is_ragged, dtype, width=128):
    module, x = kind(width, width, dtype=dtype), torch.randn(12, 8, width, dtype=dtype)
    if is_ragged:
        return partial(module, pack_padded_sequence(x, range(12, 4, -1)))
    return partial(module, x if isinstance(module, nn.RNNBase) else x[0])


def attention(dtype, p=0.0, is_learnt=False):
    x = torch.randn(1, 4, 512, 64, dtype=dtype)
    mask = torch.randn(512, 512, dtype=dtype, requires_grad=True) if is_learnt else None
    return partial(F.scaled_dot_product_attention, x, x, x, mask, p)


RECURRENT = {
    "GRU": partial(recurrent, nn.GRU, False),
    "ragged GRU": partial(recurrent, nn.GRU, True),
    "GRUCell": partial(recurrent, nn.GRUCell, False),
    "LSTM": partial(recurrent, nn.LSTM, False),
    "ragged LSTM": partial(recurrent, nn.LSTM, True),
    "LSTMCell": partial(recurrent, nn.LSTMCell, False),
}
LAYERS = RECURRENT | {"fused attention": attention}


def reason(run, host):
    """For the layer itself, and not for the operators that stock makes it of."""
    with machine.use(host), torch.no_grad(), opforge.accelerate(), opforge.explain() as calls:
        run()
    (call,) = [each for each in calls if any(op in each.op for op in ("gru", "lstm", "attention"))]
    assert (call.backend == "cpu") == (call.reason == OURS)
    return call.reason


@pytest.mark.parametrize("name", LAYERS)
def test_bfloat16_is_left_to_amx_but_not_to_a_torch_without_onednn(name):
    run = LAYERS[name](torch.bfloat16)
    assert [reason(run, host) for host in (APPLE, AMX, APPLE)] == [OURS, NATIVE, OURS]


@pytest.mark.parametrize("name", LAYERS)
def test_float32_on_amx_follows_the_precision_setting(name):
    run = LAYERS[name](torch.float32)
    for precision, expected in ("highest", OURS), ("medium", LOWERED), ("high", OURS):
        torch.set_float32_matmul_precision(precision)
        assert reason(run, AMX) == expected


def test_onednns_lstm_has_a_precision_setting_of_its_own():
    torch.backends.mkldnn.rnn.fp32_precision = "bf16"
    assert reason(RECURRENT["LSTM"](torch.float32), AMX) == LOWERED
    assert reason(RECURRENT["GRU"](torch.float32), AMX) == OURS


@pytest.mark.parametrize("name", LAYERS)
def test_float32_is_left_to_apples_matrix_unit(name):
    assert reason(LAYERS[name](torch.float32), APPLE) == ACCELERATE


@pytest.mark.parametrize("name", RECURRENT)
def test_narrow_layers_still_gain_by_fused_steps_on_apple(name):
    assert reason(RECURRENT[name](torch.float32, width=16), APPLE) == OURS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unfused_attention_goes_by_stocks_float32_products(dtype):
    learnt, dropping = attention(dtype, is_learnt=True), attention(dtype, p=0.1)
    assert [reason(run, APPLE) for run in (learnt, dropping)] == [ACCELERATE] * 2
    assert [reason(run, AMX) for run in (learnt, dropping)] == [OURS] * 2
    torch.set_float32_matmul_precision("medium")  # which must not change a mask
    assert [reason(run, AMX) for run in (learnt, dropping)] == [LOWERED, OURS]
