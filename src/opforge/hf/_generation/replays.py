"""Runs a compiled decoding step on one call's weights and cache."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.planning import Declined
from ...program.stages import BadIndex
from .caches import Rows
from .forms import Sizes
from .inputs import LENGTH, MASK, StepInputs
from .programs import Step


class Replay:
    """A step that is bound to its tensors. It raises `Declined` if the model has to run itself."""

    def __init__(
        self,
        step: Step,
        weights: Sequence[Tensor],
        rows: Rows,
        cross: Sequence[Tensor],
        sizes: Sizes,
    ) -> None:
        """Binds the step. Until that is proven, it writes to copies of the model's tensors."""
        assert step.recording and step.runner
        self.rows = rows.tensors
        self._runner = step.runner
        self._capacity = sizes.capacity
        self._truths = [truth for _, truth in step.recording.conditions]
        fixed: dict[Hashable, Tensor] = dict(enumerate(weights))
        fixed |= {("own", index): tensor for index, tensor in enumerate(rows.tensors)}
        fixed |= {("cross", index): tensor for index, tensor in enumerate(cross)}
        keys = list(enumerate(step.recording.inputs, len(sizes)))
        # These aliases keep their memory and their layout, whatever a callback does to the model.
        aliases = [fixed[key].detach() if key in fixed else None for _, key in keys]
        self._inputs: list[Any] = [*sizes, *aliases]
        self._varying = [(place, key) for place, key in keys if key not in fixed]
        for place in () if step.is_proven else step.runner.program.written_inputs:
            self._inputs[place] = copy.deepcopy(self._inputs[place])
        self._run: Any = None

    def __call__(self, inputs: StepInputs, length: int) -> Tensor:
        """Appends a row to the cache, and returns the logits."""
        for place, key in self._varying:
            self._inputs[place] = self._tensor(key, inputs, length)
        if self._run is None:
            self._run = self._runner.checked_for(self._inputs)
        try:
            logits, *conditions = self._run(self._inputs)
        except BadIndex:
            raise Declined("an index or a value is out of range") from None
        if list(map(bool, conditions)) != self._truths:
            raise Declined("its Python code takes another branch than the one that was recorded")
        return logits

    def _tensor(self, key: Hashable, inputs: StepInputs, length: int) -> Tensor:
        if key is LENGTH:
            return torch.full((), length, device="cpu")
        tensor = inputs.tensors[key]
        if key is not MASK:
            return tensor.contiguous()
        if tensor.shape[1] != length + 1:
            raise Declined("its attention mask is not as long as its cache")
        return F.pad(tensor.contiguous(), (0, self._capacity - length - 1))
