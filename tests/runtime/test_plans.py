"""Plans are data: they print and compare, and their scratch is shared by lifetime."""

import pytest
import torch
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st

from opforge import jit
from opforge.backends import cpu
from opforge.backends.cpu import copies
from opforge.runtime import recording
from opforge.runtime.errors import KernelError
from opforge.runtime.recording import record

R = torch.randn


def run(plan, *tensors):
    return jit.Executable(plan)([each.data_ptr() for each in tensors])


def test_a_plan_depends_on_layouts_and_not_on_tensors():
    x = R(6, 10)
    plan = record(cpu.softmax_forward, x, 1)
    assert plan == record(cpu.softmax_forward, R(9, 10)[3:], 1)
    assert len({plan, record(cpu.softmax_forward, x, 0), record(cpu.softmax_forward, x.T, 1)}) == 3
    assert_close(run(plan, other := R(9, 10)[3:]), other.double().softmax(1))


def test_a_plan_prints_its_launches():
    lines = str(record(cpu.log_softmax_forward, R(10, 6).T, 1)).splitlines()
    assert lines[:3] == [
        "in0: float32[6, 10] strides (1, 6)",
        "out0: float32[6, 10] strides (10, 1)",
        "scratch: 256 bytes",
    ]
    assert lines[3].startswith("copy_kernel<1>(constants, in0, scratch, ")
    assert lines[4:] == ["log_softmax_forward_kernel<1>(scratch, out0, 6, 10, 1, 0)"]


@pytest.mark.parametrize(
    "planner",
    [
        lambda x: cpu.softmax_forward(x.T.contiguous(), 1),
        lambda x: cpu.softmax_forward(R(3, 4), 1),
        lambda x: x,
        lambda x: cpu.softmax_forward(x, 1)[:2],
        lambda x: [cpu.softmax_forward(x, 1)] * 2,
    ],
)
def test_a_planner_cannot_use_or_return_what_no_launch_makes(planner):
    with pytest.raises(KernelError, match="planner"):
        record(planner, R(3, 4))
    assert not recording.is_recording()


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(0, 20)), min_size=1, max_size=12))
def test_buffers_that_live_together_never_overlap(buffers):
    """Each is filled with its own number, and copied out after a delay."""

    def planner():
        results, waiting = {}, []
        for time in range(len(buffers) + 21):
            if time < len(buffers):
                size, delay = buffers[time]
                waiting += [
                    (time + delay, time, copies.fill(recording.empty([size], torch.uint8), time))
                ]
            results |= {at: cpu.converted(x, x.dtype) for due, at, x in waiting if due == time}
        return [results[at] for at in range(len(buffers))]

    found = run(record(planner))
    assert [each.tolist() for each in found] == [
        [at] * size for at, (size, _) in enumerate(buffers)
    ]


@given(st.data())
def test_a_copy_takes_any_strides(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 17, 35]), max_size=4))
    strides = [data.draw(st.sampled_from([0, 1, 2, 35, 700])) for _ in shape]
    order = data.draw(st.permutations(range(len(shape))))
    x, laid_out = R(100_000).as_strided(shape, strides), torch.empty_permuted(shape, order).stride()
    found = jit.bind(cpu.converted, x, torch.bfloat16, laid_out)()
    assert torch.equal(found, x.bfloat16()) and found.stride() == laid_out
