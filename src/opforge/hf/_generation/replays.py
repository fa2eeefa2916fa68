"""Runs a compiled decoding step on one call's weights and cache."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ...dispatch.checks import ArgumentError
from ...dispatch.planning import Declined
from ...program.guarded import GuardError
from ...program.stages import BadIndex
from ...program.tensors import Mispredicted, Overlapping
from ...runtime.errors import KernelError
from .forms import Sizes
from .holding import HeldCache
from .inputs import LENGTH, MASK, StepInputs
from .programs import Step
from .rows import Rows


class Replay:
    """A step that is bound to its tensors, for as long as the cache keeps its capacity.

    It has buffers of its own for the inputs that change. It writes to those through NumPy where it
    can, since a step leaves the CPU's caches cold, and a call of PyTorch then takes 10 us or more.
    """

    def __init__(
        self,
        step: Step,
        weights: Sequence[Tensor],
        rows: Rows,
        cross: Sequence[Tensor],
        inputs: StepInputs,
    ) -> None:
        assert step.recording and step.runner
        self.bound_rows = rows.tensors
        self._truths = [truth for _, truth in step.recording.conditions]
        self._buffers: dict[Hashable, Tensor] = {
            key: tensor.new_zeros((len(tensor), rows.capacity) if key is MASK else tensor.shape)
            for key, tensor in inputs.tensors.items()
            if key in (*step.recording.inputs, MASK)
        }
        length = torch.zeros((), dtype=torch.int64, device="cpu")
        self._length = length.numpy()
        self._arrays = {
            key: self._buffers[key].numpy()
            for key in (inputs.tokens_name, inputs.positions_name, MASK)
            if key in self._buffers and not self._buffers[key].is_floating_point()
        }
        self._names = inputs.tokens_name, inputs.positions_name
        tensors: dict[Hashable, Tensor] = {LENGTH: length, **self._buffers}
        tensors |= dict(enumerate(weights))
        tensors |= {("own", index): tensor for index, tensor in enumerate(rows.tensors)}
        tensors |= {("cross", index): tensor for index, tensor in enumerate(cross)}
        used = [tensors[key] for key in step.recording.inputs]
        try:
            self._run = step.runner.pinned([*Sizes.of(rows.capacity, inputs), *used])
        except (ArgumentError, GuardError, KernelError, Overlapping) as error:
            raise Declined(f"its program cannot take this call: {error}") from None

    def load(self, inputs: StepInputs, length: int) -> None:
        """Sets the inputs of the step that follows `length` tokens."""
        self._length[...] = length
        for key, buffer in self._buffers.items():
            tensor = inputs.tensors[key]
            if key is MASK and tensor.shape[1] != length + 1:
                raise Declined("its attention mask is not as long as its cache")
            (buffer[:, : length + 1] if key is MASK else buffer).copy_(tensor)

    def can_advance(self, held: HeldCache) -> bool:
        """Returns whether the cache has room, and has gained only the last replay's row."""
        is_next = held.length == int(self._length) + 1
        return is_next and held.rows.tensors is self.bound_rows and held.length < held.rows.capacity

    def advance(self, input_ids: Tensor) -> None:
        """Sets the inputs of the next step, where only the tokens, positions and mask change."""
        tokens, positions = self._names
        arrays = self._arrays
        self._length += 1
        arrays[tokens][:, 0] = input_ids.numpy()[:, -1]
        if positions in arrays:
            arrays[positions] += 1
        if MASK in arrays:
            arrays[MASK][:, self._length] = 1

    def check_memory(self) -> None:
        """Declines if the memory of a weight or of the cache has moved, as sharing it makes it."""
        if self._run.has_moved():
            raise Declined("a callback has moved the memory of its tensors")

    def __call__(self) -> Tensor:
        """Appends to the cache and returns the logits, or raises `Declined`."""
        try:
            logits, *conditions = self._run()
        except BadIndex:
            raise Declined("an index or a value is out of range") from None
        except Mispredicted as error:
            raise Declined(str(error)) from None
        if list(map(bool, conditions)) != self._truths:
            raise Declined("its Python code takes another branch than the one that was recorded")
        return logits
