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


class Layer(NamedTuple):
    """All that a kernel is compiled for, besides dtypes. It has no batch size and no length."""

    is_backward: bool
    directions: int
    hidden: int
    pitch: int  # the hidden size, padded
    members: int  # of a team
    is_resident: bool  # the weights stay in shared memory
    rows: int
    units: int
    depth: int
    split: int
    warps: int

    def teams(self, batch: int) -> int:
        return self.directions * ceil_div(batch, self.rows)

    def fits(self, batch: int, capacity: Capacity) -> bool:
        """Whether no program would wait for one that cannot start until it has ended."""
        return self.members == 1 or self.teams(batch) * self.members <= capacity.processors


@lru_cache(maxsize=256)
def plan(is_backward: bool, states: tuple[int, ...], itemsize: int, capacity: Capacity) -> Layer:
    directions, batch, hidden = states
    pitch = ceil_div(hidden, _PITCH_MULTIPLE) * _PITCH_MULTIPLE
    for tiling in tuning.tilings(hidden, itemsize, capacity.shared_bytes):
        members, is_resident = ceil_div(hidden, tiling.units), tiling.depth >= hidden
        layer = Layer(is_backward, directions, hidden, pitch, members, is_resident, *tiling)
        if layer.fits(batch, capacity):
            break
    return layer


def _padded(matrix: Tensor, layer: Layer) -> Tensor:
    """(3, pitch, pitch) at an aligned address: the matrix itself, as `nn.GRU` usually has it."""
    padding = layer.pitch - layer.hidden
    if not padding and matrix.is_contiguous() and matrix.data_ptr() % tuning.VECTOR_BYTES == 0:
        return matrix
    return F.pad(matrix.detach().unflatten(0, (3, -1)), (0, padding, 0, padding)).contiguous()


def _starts(batch_sizes: Sequence[int], beside: Tensor) -> Tensor:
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
    capacity, dtype, batch = devices.capacity_of(states.device), matrices[0].dtype, states.shape[1]
    layer, count = plan(is_backward, states.shape, dtype.itemsize, capacity), steps + extra_steps
    board = None
    if layer.members > 1:
        shape = 2, layer.directions, batch, 3 if is_backward else 1, layer.pitch
        board = states.new_zeros(shape, dtype=dtype)
        if not is_backward:
            board[0, :, :, 0, : layer.hidden] = states
    weights = tuple(_padded(matrix, layer) for matrix in matrices)
    starts = None if batch_sizes is None else _starts(batch_sizes, states)

    def run(arrivals: Tensor | None, first_step: int, last_step: int) -> None:
        launch(
            kernel,
            states,
            layer.teams(batch) * layer.members,
            layer.warps,
            *(*tensors, states, weights, board, starts, steps, batch, layer.pitch, layer),
            *(arrivals, first_step, last_step),
            num_stages=tuning.STREAM_STAGES,
            launch_cooperative_grid=arrivals is not None,
        )

    if layer.members == 1:
        return run(None, 0, count)
    if layer.fits(batch, capacity):
        try:
            counters = layer.teams(batch), tuning.COUNTER_STRIDE
            return run(states.new_zeros(counters, dtype=torch.int64), 0, count)
        except RuntimeError as error:
            # The driver refuses, and starts nothing, if this process has only a part of the GPU.
            if "cooperative launch" not in str(error):
                raise
    for step in range(count):
        run(None, step, step + 1)
