"""Launches GRU layers. Planning is apart from running, so that a repeated call can skip it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import memory
from ..jit import ceil_div
from ..recurrent import Gates, Weights
from .gru_forward import gru_forward_kernel
from .gru_weights import GATES, ForwardLayout, addresses, prepare_packing, readable
from .recurrence import schedule, split, with_adjacent_features
from .tuning import padded, threads_for

# Inputs are projected for several steps at once, about this many rows: enough for a full-speed
# product, and a fixed amount of scratch however long the sequence.
_CHUNK_ROWS = 64
# With fewer tokens than this, packing the weights costs more than it saves.
_TOKENS_WORTH_PACKING = 12


class _Layer:
    """A layer's launches, for tensors of given shapes, strides and dtypes."""

    def __init__(
        self,
        leading: Sequence[int],  # the input's shape, without its features
        strides: Sequence[int],  # its time and row strides
        batch_sizes: Tensor | None,
        batch: int,
        dtypes: Sequence[torch.dtype],  # of the input, the initial state and the results
        weights: Sequence[Weights],
        *,
        is_frozen: bool = False,
        save: bool = False,
    ) -> None:
        directions, inputs, hidden = (
            len(weights),
            weights[0].input.shape[1],
            weights[0].hidden.shape[1],
        )
        tokens, steps = math.prod(leading), leading[0] if batch_sizes is None else len(batch_sizes)
        work = directions * (tokens + 4 * steps) * GATES * hidden * (inputs + hidden + 64)
        self._split = plan = split(threads_for(work), directions, batch, GATES, inputs, hidden)
        *self._timetable, slice_rows = schedule(plan, batch, batch_sizes)  # kept alive here
        self._timetable_addresses = addresses(self._timetable)

        chunk_steps, layout = (
            min(steps, ceil_div(_CHUNK_ROWS, slice_rows)),
            ForwardLayout(inputs, hidden),
        )
        columns = layout.columns
        per_row = 2 * padded(hidden) + chunk_steps * (padded(inputs) + columns) + columns
        scratch_stride = padded(slice_rows * per_row)
        self._scratch_floats = self._workspace_floats = plan.threads * scratch_stride

        present = [each for each in weights[0] if each is not None]
        is_brief = directions == 1 and tokens < _TOKENS_WORTH_PACKING
        as_they_lie = not is_frozen and is_brief and all(each.is_contiguous() for each in present)
        self._packers, self._per_direction = [], len(present)
        if not (is_frozen or as_they_lie):
            self._packers = [
                prepare_packing(own, direction) for direction, own in enumerate(weights)
            ]
            self._workspace_floats += directions * layout.size

        self._launch = gru_forward_kernel.prepare(
            plan.threads,
            *(*dtypes, dtypes[-1], torch.float32),
            None if as_they_lie else torch.float32,
            *(each.dtype if as_they_lie and each is not None else None for each in weights[0]),
            *[torch.float32 if save else None] * len(Gates._fields),
            *[None if batch_sizes is None else torch.int64] * 2,
            torch.int64 if plan.crew_size > 1 else None,
            *(plan.crew_size, plan.slices, slice_rows),
            *(directions, steps, batch, inputs, hidden),
            *(*strides, chunk_steps, scratch_stride),
        )

    def run(
        self, x: int, initial: int, y: int, final: int, weights: Sequence[int], *gates: int
    ) -> None:
        """Takes addresses. `weights` has one for a frozen layer, or else one for each tensor."""
        workspace = memory.workspace(self._workspace_floats)
        scratch = workspace.data_ptr()
        if self._packers:
            packed, size = scratch + 4 * self._scratch_floats, self._per_direction
            for direction, pack in enumerate(self._packers):
                pack(*weights[direction * size : (direction + 1) * size], packed)
            weights = (packed,)
        others = *weights, *gates, *self._timetable_addresses
        if (barriers := self._split.new_barriers()) is not None:
            others += (barriers.data_ptr(),)
        self._launch(x, initial, y, final, scratch, *others)


def gru_forward(
    x: Tensor,
    batch_sizes: Tensor | None,
    initial: Tensor,
    weights: Sequence[Weights],
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor, Gates | None]:
    directions, batch, hidden = initial.shape
    shape = *x.shape[:-1], directions * hidden
    y, final = memory.empty(shape, dtype), memory.empty(initial.shape, dtype)
    gates = Gates(*(memory.empty(shape, torch.float32) for _ in Gates._fields)) if save else None
    if y.numel():
        (x, *strides), initial = with_adjacent_features(x), initial.contiguous()
        weights = [readable(own) for own in weights]
        dtypes = x.dtype, initial.dtype, dtype
        layer = _Layer(shape[:-1], strides, batch_sizes, batch, dtypes, weights, save=save)
        sources = addresses(each for own in weights for each in own)
        layer.run(*addresses((x, initial, y, final)), sources, *addresses(gates or ()))
    return y, final, gates


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class GruStack:
    """Inference through all layers, on tensors that are not empty and share one dtype.

    `form` says what comes back: (output, final states) with the output "time first" or viewed
    "batch first", or for a "cell" the new state alone.
    """

    def __init__(
        self,
        x: Tensor,
        batch_sizes: Tensor | None,
        initial: Tensor,
        layers: Sequence[Sequence[Weights]],
        packed: Sequence[Tensor],
        form: str,
    ) -> None:
        given = [x, initial, *(each for layer in layers for own in layer for each in own)]
        (x, *strides), initial = with_adjacent_features(x), initial.contiguous()
        if not packed:
            layers = [[readable(own) for own in layer] for layer in layers]
        used = [x, initial, *(each for layer in layers for own in layer for each in own)]
        self.is_repeatable = all(a is b for a, b in zip(given, used, strict=True))  # nothing copied
        self._first = [*used[:2], *packed] if packed else used

        directions, (_, batch, hidden), dtype = len(layers[0]), initial.shape, x.dtype
        shape = *x.shape[:-1], directions * hidden
        dense = _dense_strides(shape)
        self._layers = []
        for weights in layers:
            sizes = shape[:-1], strides, batch_sizes, batch
            self._layers.append(_Layer(*sizes, [dtype] * 3, weights, is_frozen=bool(packed)))
            strides = [dense[0], dense[-2]]
        self._state_bytes = directions * batch * hidden * dtype.itemsize

        if form == "batch first":
            shape, dense = (shape[1], shape[0], shape[2]), (dense[1], dense[0], 1)
        elif form == "cell":
            shape, dense = shape[1:], dense[1:]
        self._new_output = memory.allocator(shape, dense, dtype)
        state = tuple(initial.shape)
        self._new_final = (
            None if form == "cell" else memory.allocator(state, _dense_strides(state), dtype)
        )

    def run_once(self) -> Tensor | tuple[Tensor, Tensor]:
        """Runs on the tensors that it was planned for, and lets go of them."""
        tensors, self._first = self._first, []
        return self.run(*addresses(tensors))

    def run(self, x: int, initial: int, *weights: int) -> Tensor | tuple[Tensor, Tensor]:
        """Takes the addresses of the input, the states, and the parameters or packed layers."""
        if self._new_final is None:
            y = self._new_output()
            self._layers[0].run(x, initial, y.data_ptr(), y.data_ptr(), weights)
            return y
        finals = self._new_final()
        final, size, y = finals.data_ptr(), len(weights) // len(self._layers), None
        for layer in self._layers:
            _keeps_x_alive, y = y, self._new_output()
            layer.run(x, initial, x := y.data_ptr(), final, weights[:size])
            initial, final, weights = (
                initial + self._state_bytes,
                final + self._state_bytes,
                weights[size:],
            )
        return y, finals
