"""How a layer's time loop is cut into programs, and whether one launch can take all its steps."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import devices, tuning
from .devices import Capacity, launch
from .tuning import ceil_div

_PITCH_MULTIPLE = 16  # so that the operands of products are read in vectors at any hidden size


class LoopPlan(NamedTuple):
    """All that a time loop is compiled for, besides dtypes. It has no batch size and no length."""

    is_backward: bool
    directions: int
    hidden: int
    pitch: int  # the hidden size, padded
    members: int  # of a team
    is_resident: bool  # the weights stay in shared memory
    # The rest are the fields of a `tuning.Tiling`.
    rows: int
    units: int
    depth: int
    split: int
    warps: int

    def teams(self, batch: int) -> int:
        return self.directions * ceil_div(batch, self.rows)

    def fits(self, batch: int, capacity: Capacity) -> bool:
        """Says whether all programs that wait for each other can run at the same time."""
        return self.members == 1 or self.teams(batch) * self.members <= capacity.processors


@lru_cache(maxsize=256)
def plan(is_backward: bool, states: tuple[int, ...], itemsize: int, capacity: Capacity) -> LoopPlan:
    """Returns the first tiling that fits, or else the last, for states of (directions, B, H)."""
    directions, batch, hidden = states
    pitch = ceil_div(hidden, _PITCH_MULTIPLE) * _PITCH_MULTIPLE
    for tiling in tuning.tilings(hidden, itemsize, capacity.shared_bytes):
        members = ceil_div(hidden, tiling.units)
        is_resident = tiling.depth >= hidden
        loop_plan = LoopPlan(is_backward, directions, hidden, pitch, members, is_resident, *tiling)
        if loop_plan.fits(batch, capacity):
            break
    return loop_plan


def _padded(matrix: Tensor, loop_plan: LoopPlan) -> Tensor:
    """Returns the weights as (3, pitch, pitch) at an aligned address, usually without a copy."""
    padding = loop_plan.pitch - loop_plan.hidden
    if not padding and matrix.is_contiguous() and matrix.data_ptr() % tuning.VECTOR_BYTES == 0:
        return matrix
    return F.pad(matrix.detach().unflatten(0, (3, -1)), (0, padding, 0, padding)).contiguous()


def _starts(batch_sizes: Sequence[int], beside: Tensor) -> Tensor:
    """Returns the first token of each step of a packed sequence, and then the number of tokens."""
    if beside.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph cannot capture a packed sequence: its lengths are on the CPU"
        )
    return (
        torch.tensor([0, *batch_sizes], device="cpu").cumsum(0).to(beside.device, non_blocking=True)
    )


def run_steps(
    kernel: Any,
    tensors: Sequence[Any],
    states: Tensor,
    matrices: Sequence[Tensor],
    batch_sizes: Sequence[int] | None,
    steps: int,
    *,
    is_backward: bool,
    extra_steps: int = 0,
) -> None:
    """Runs a kernel of `gru_kernels` on its own `tensors`. `states` is float32, and is updated."""
    capacity = devices.capacity_of(states.device)
    dtype = matrices[0].dtype
    batch = states.shape[1]
    loop_plan = plan(is_backward, states.shape, dtype.itemsize, capacity)
    count = steps + extra_steps
    board = None
    if loop_plan.members > 1:
        shape = 2, loop_plan.directions, batch, 3 if is_backward else 1, loop_plan.pitch
        board = states.new_zeros(shape, dtype=dtype)
        if not is_backward:
            board[0, :, :, 0, : loop_plan.hidden] = states
    weights = tuple(_padded(matrix, loop_plan) for matrix in matrices)
    starts = None if batch_sizes is None else _starts(batch_sizes, states)

    def run(arrivals: Tensor | None, first_step: int, last_step: int) -> None:
        launch(
            kernel,
            states,
            loop_plan.teams(batch) * loop_plan.members,
            loop_plan.warps,
            *tensors,
            states,
            weights,
            board,
            starts,
            steps,
            batch,
            loop_plan.pitch,
            loop_plan,
            arrivals,
            first_step,
            last_step,
            num_stages=tuning.STREAM_STAGES,
            launch_cooperative_grid=arrivals is not None,
        )

    if loop_plan.members == 1:
        return run(None, 0, count)
    if loop_plan.fits(batch, capacity):
        try:
            counters = loop_plan.teams(batch), tuning.COUNTER_STRIDE
            return run(states.new_zeros(counters, dtype=torch.int64), 0, count)
        except RuntimeError as error:
            # The driver refuses, and starts nothing, if this process has only a part of the GPU.
            if "cooperative launch" not in str(error):
                raise
    for step in range(count):
        run(None, step, step + 1)
