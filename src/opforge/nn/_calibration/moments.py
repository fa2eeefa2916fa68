"""Runs a model on its batches, and sums x.T @ x over the inputs of its matrices."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...spec.quantised import GROUP, count_groups
from .. import _frozen
from .._choosing import Choice, matrices_of
from .batches import Batch, failure_note, real_rows, token_masks

# Features are related only to those in the same span. That keeps the time and the memory linear in
# a layer's width.
_MOST_SPAN_GROUPS = 8

# The arguments that each weight of `nn.MultiheadAttention` multiplies.
_ATTENTION_ARGUMENTS = "query", "key", "value"
_ATTENTION_INPUTS = {
    "in_proj_weight": _ATTENTION_ARGUMENTS,
    "q_proj_weight": ("query",),
    "k_proj_weight": ("key",),
    "v_proj_weight": ("value",),
}


def spans(depth: int) -> list[slice]:
    """Cuts the features into even spans of whole groups."""
    groups = count_groups(depth)
    count = -(-groups // _MOST_SPAN_GROUPS)
    edges = [min(groups * index // count * GROUP, depth) for index in range(count + 1)]
    return [slice(*pair) for pair in pairwise(edges)]


def moments_bytes(depth: int) -> int:
    return sum(4 * (span.stop - span.start) ** 2 for span in spans(depth))


class Moments:
    """The blocks along the diagonal of x.T @ x, for the weights that multiply the same x."""

    def __init__(self, like: Tensor) -> None:
        self.spans = spans(like.shape[1])
        self.blocks = [like.new_zeros([span.stop - span.start] * 2) for span in self.spans]
        self.rows = 0
        self.choices: list[Choice] = []

    def add(self, rows: Tensor) -> None:
        self.rows += len(rows)
        for span, block in zip(self.spans, self.blocks, strict=True):
            block.addmm_(rows[:, span].T, rows[:, span])


def _inputs(module: Module, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns what a call of the module multiplies by its weight of this name."""
    if isinstance(module, torch.nn.MultiheadAttention):
        named = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
        found = [named[key] for key in _ATTENTION_INPUTS[name] if key in named]
        return list({id(input): input for input in found}.values())
    return [*args, *kwargs.values()][:1]


def _shows_inputs(module: Module) -> bool:
    kinds = torch.nn.Linear, torch.nn.MultiheadAttention
    return isinstance(module, kinds) or _frozen.is_transposed_linear(module)


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class Observation:
    """One pass over the batches. It takes weights as the model reaches them, while memory lasts."""

    def __init__(self, choices: dict[int, Choice], most_bytes: int) -> None:
        self._choices = choices
        self._free_bytes = most_bytes
        self._masks: list[Tensor] = []
        self._last: tuple[Tensor, Moments] | None = None  # the rows that were added most recently
        self._has_inputs = False  # which may be empty, or all padding
        self._by_weight: dict[int, Moments] = {}
        self.moments: list[Moments] = []
        self.postponed: dict[int, Choice] = {}

    def _is_all_padding(self) -> bool:
        """Returns whether the batch has no token, although a pooler may still get rows from it."""
        return bool(self._masks) and not any(mask.any() for mask in self._masks)

    def _see(self, choice: Choice, input: Tensor) -> None:
        key = id(choice.weight)
        is_valid = isinstance(input, Tensor) and input.dim() and input.size(-1) == choice.form.depth
        if key in self.postponed or not is_valid:  # the layer itself refuses what is not valid
            return
        rows = real_rows(input, self._masks)
        self._has_inputs = True
        if not len(rows) or self._is_all_padding():
            return
        # Layers that read the same input, such as attention's three, share their moments.
        repeated = self._last[1] if self._last and torch.equal(self._last[0], rows) else None
        if key not in self._by_weight:
            if not repeated:
                size = moments_bytes(choice.form.depth)
                if self.moments and size > self._free_bytes:
                    self.postponed[key] = choice
                    return
                self._free_bytes -= size
                self.moments.append(Moments(rows))
            self._by_weight[key] = repeated or self.moments[-1]
            self._by_weight[key].choices.append(choice)
        if (moments := self._by_weight[key]) is not repeated:
            moments.add(rows)
            self._last = rows, moments

    def _hook(self, name: str, choice: Choice, module: Module, args: Any, kwargs: Any) -> None:
        for input in _inputs(module, name, args, kwargs):
            self._see(choice, input)

    def run(self, model: Module, batches: Iterable[Batch]) -> None:
        """Calls the model on each batch, and leaves it as it was."""
        with ExitStack() as stack:
            stack.enter_context(_evaluating(model))
            for module in filter(_shows_inputs, model.modules()):
                for name, weight in matrices_of(module).items():
                    if choice := self._choices.get(id(weight)):
                        hook = partial(self._hook, name, choice)
                        stack.enter_context(
                            module.register_forward_pre_hook(hook, with_kwargs=True)
                        )
            for index, batch in enumerate(batches):
                self._masks = token_masks(model, batch)
                try:
                    model(*batch.args, **batch.kwargs)
                except Exception as error:
                    error.add_note(failure_note(model, batch, index))
                    raise
                self._last = None
        if self._has_inputs and not self.moments:
            raise ValueError(
                "calibration has no tokens: its batches are empty, or their masks mark every"
                " position as padding"
            )
