"""The operators of a step of decoding. The contract suite has their dtypes and layouts."""

import math

import pytest
import torch
from helpers import assert_close, assert_refused, guarded, launch

import opforge
from opforge.backends import cpu
from opforge.ops.attention._decoding import cache_rows, decoding_attention
from opforge.runtime import recording
from opforge.spec.attention import DecodingStep, Operands, Options

R = torch.randn
SCALE = 0.25
on_both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def make_step(batch, key_heads, capacity, length, window=0):
    """Returns a step of three queries for each key head, over a cache in float16."""
    keys, values = R(2, batch, key_heads, capacity, 64).half()
    new_key, new_value = R(2, batch, key_heads, 1, 64)
    query = R(batch, 3 * key_heads, 1, 64)
    hidden = torch.zeros(batch, 1, 1, capacity, dtype=torch.bool)
    return DecodingStep(
        query, keys, values, new_key, new_value, torch.tensor(length), None, hidden, SCALE, window
    )


def run(step, backend="cpu"):
    failed = torch.tensor(0)
    with opforge.backend(backend):
        return decoding_attention(failed, *step), bool(failed)


def exact(step):
    """Returns the result in float64, once the new rows have been written."""
    stop = int(step.length) + 1
    seen = slice(max(stop - step.window, 0) if step.window else 0, stop)
    keys, values = (rows[:, :, seen].double().repeat_interleave(3, 1) for rows in step[1:3])
    scores = SCALE * step.query.double() @ keys.mT
    if step.bias is not None:
        scores += step.bias[..., seen]
    hidden = step.hidden[..., seen]
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
    return weights.masked_fill(hidden.all(-1, keepdim=True), 0) @ values


@pytest.mark.parametrize(
    ("threads", "batch", "key_heads", "window"), [(2, 1, 3, 0), (7, 1, 1, 0), (5, 3, 2, 700)]
)
def test_every_length_of_one_capacity(threads, batch, key_heads, window):
    torch.set_num_threads(threads)
    step = make_step(batch, key_heads, 2200, 0, window)
    step.hidden[1:, ..., :600] = True  # so whole steps and threads see nothing
    for length in *range(35), *range(35, 2200, 199), 1023, 1024, 2199:
        step.length.fill_(length)
        found, failed = run(step)
        assert not failed
        assert torch.equal(step.keys[:, :, length, None], step.new_key.half())
        assert torch.equal(step.values[:, :, length, None], step.new_value.half())
        assert_close(found, exact(step))


def test_a_new_capacity_compiles_nothing_and_short_keys_wake_no_threads():
    torch.set_num_threads(64)
    small, large = (
        recording.record(cpu.decoding_attention, make_step(1, 3, size, 9), torch.tensor(0))
        for size in (64, 8192)
    )
    (only,) = small.launches
    first, condition, second = large.launches
    assert only.code == first.code == second.code
    assert (only.threads, first.threads, second.threads) == (1, 1, 64)
    assert condition.code.name == "skip_unless"


@pytest.mark.parametrize("at_end", [True, False])
def test_no_row_outside_the_window_is_read(at_end):
    """The rows before the window, or those after it, lie in an unreadable page."""
    step = make_step(1, 1, 90, 57, window=37)
    seen = [guarded((1, 1, 37, 64), torch.float16, at_end=at_end).normal_() for _ in range(2)]
    failed = torch.tensor(0)
    plan = recording.record(cpu.decoding_attention, step, failed)
    addresses = [tensor.data_ptr() for tensor in recording.tensors_in([step, failed])]
    addresses[1:3] = [rows.data_ptr() - 21 * rows[0, 0, 0].nbytes for rows in seen]
    found = opforge.jit.Executable(plan)(addresses)
    step.keys[:, :, 21:58], step.values[:, :, 21:58] = seen
    assert_close(found, exact(step))


@pytest.mark.parametrize(
    "bias",
    [
        torch.arange(900.0) / 4,  # the peak rises at every step
        -torch.arange(900.0),
        torch.where(torch.arange(900) == 500, 200.0, 0.0),
        torch.where(torch.arange(900) < 700, -math.inf, -60.0),
        torch.full([900], torch.finfo(torch.float32).min),
    ],
    ids=["rising", "falling", "spike", "late", "lowest"],
)
def test_scores_of_any_range(bias):
    torch.set_num_threads(2)
    step = make_step(1, 1, 900, 899)._replace(bias=bias)
    assert_close(run(step)[0], exact(step))


def test_nan_reaches_only_the_heads_that_see_it():
    step = make_step(1, 3, 50, 40)
    step.keys[0, 0, 3] = step.keys[0, 1, 4] = math.nan
    step.hidden[..., 4] = True
    found, _ = run(step)
    assert found[:, :3].isnan().all()
    assert_close(found[:, 3:], exact(step)[:, 3:])


@on_both
@pytest.mark.parametrize("length", [-1, 500, 2**63 - 1, -(2**63)])
def test_a_length_outside_the_cache_fails_and_writes_nothing(length, backend):
    step = make_step(1, 3, 500, length)
    before = torch.stack(step[1:3])
    assert run(step, backend)[1]
    failed = torch.tensor(0)
    with opforge.backend(backend):
        cache_rows(failed, step.keys, step.new_key, step.length, 1, torch.float32, 0)
    assert failed
    assert torch.equal(torch.stack(step[1:3]), before)


@on_both
@pytest.mark.parametrize("name", ["new_key", "new_value"])
@pytest.mark.parametrize(
    ("number", "fails"), [(65519.0, False), (-65520.0, True), (math.inf, False), (math.nan, False)]
)
def test_only_a_finite_number_overflows(number, fails, name, backend):
    step = make_step(2, 3, 500, 400)
    new = getattr(step, name)
    new[1, 2, 0, 63] = number
    assert run(step, backend)[1] == fails
    failed = torch.tensor(0)
    with opforge.backend(backend):
        cache_rows(failed, step.keys, new, step.length, 1, torch.float32, 0)
    assert bool(failed) == fails


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": R(2, 3, 1, 64)}, "do not fit together"),
        ({"query": R(1, 3, 1, 64).bfloat16()}, "query"),
        ({"keys": R(1, 1, 64, 9).half().mT}, "adjacent columns"),
        ({"values": R(1, 1, 8, 64).half()}, "do not fit together"),
        ({"new_key": R(1, 1, 2, 64)}, "new_key"),
        ({"new_value": None}, "given together"),
        ({"length": torch.tensor(3, dtype=torch.int32)}, "length"),
        ({"hidden": torch.zeros(8, dtype=torch.bool)}, "does not broadcast"),
        ({"window": -1}, "window must be"),
    ],
)
def test_wrong_arguments_are_refused(changes, message):
    step = make_step(1, 1, 9, 3)._replace(**changes)
    assert_refused(decoding_attention, message, torch.tensor(0), *step)


@pytest.mark.parametrize("before", [20, 2**31 - 1])
def test_single_queries_in_16_bits_use_the_same_kernel(before):
    query, key, value = (
        R(2, heads, rows, 24).bfloat16() for heads, rows in [(4, 1), *[(2, 70)] * 2]
    )
    hidden = torch.tensor([False, True]).view(2, 1, 1, 1)
    options = Options(SCALE, before=before, after=0, from_end=True)
    args = Operands(query, key, value, hidden=hidden), options, True
    assert "decoding_kernel" in str(recording.record(cpu.attention_forward, *args))
    output, log_sums, _ = launch(cpu.attention_forward, *args)
    key, value = (
        rows[0, :, -before - 1 :].double().repeat_interleave(2, 0) for rows in (key, value)
    )
    scores = SCALE * query[0].double() @ key.mT
    assert_close(output[0], scores.softmax(-1) @ value)
    assert_close(log_sums[0], scores.logsumexp(-1, keepdim=True))
    assert not output[1].any() and not log_sums[1].any()
