"""Quantises weights with the help of sample inputs.

`batches` reads those, `moments` runs the model on them, and `rounding` uses what that found. Every
layer sees the float model's activations, so no weight changes until all have their bytes.
"""

from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...dispatch import routing
from ...runtime import internals
from .._choosing import Choice
from .._progress import progress
from .._quantised import Quantised
from . import rounding
from .batches import Batch, batches_of, check_iterable
from .moments import Moments, Observation, moments_bytes

# The moments of a larger model are gathered in several passes over the batches.
_MOST_BYTES = 2 << 30


def _copied(batch: Batch) -> Batch:
    """Returns a copy, since a generator may use its buffers again and a model may change them."""
    return internals.map_only(Tensor, torch.clone, batch)


def _round_sharers(moments: Moments) -> Iterator[tuple[Choice, Quantised]]:
    choice = moments.choices[0]
    try:
        if feedback := rounding.feedback_for(moments):
            for choice in moments.choices:
                matrix = choice.weight.t() if choice.is_transposed else choice.weight
                packed = rounding.rounded(matrix, choice.form, feedback)
                layout = choice.form, matrix.dtype, choice.is_transposed
                yield choice, Quantised.around(packed, *layout)
    except ValueError as error:
        raise ValueError(f"{choice.name} cannot be quantised: {error}") from None


def _round_all(observed: list[Moments]) -> dict[int, Quantised]:
    results = {}
    total = sum(choice.weight.numel() for moments in observed for choice in moments.choices)
    with (
        progress("Rounding", total, "weights") as bar,
        routing.past_take_overs(),
        torch.autocast("cpu", enabled=False),
    ):
        for moments in observed:
            for choice, quantised in _round_sharers(moments):
                results[id(choice.weight)] = quantised
                bar.update(choice.weight.numel())
            moments.blocks.clear()
    return results


def calibrated(
    model: Module, choices: dict[int, Choice], calibration: Iterable[Any]
) -> dict[int, Quantised]:
    """Quantises the weights whose inputs the batches reveal. It keys them as `choices` does."""
    if not choices and Quantised in map(type, model.parameters()):
        raise ValueError("calibration needs the float weights, but the model is already quantised")
    if any(choice.weight.is_meta for choice in choices.values()):
        raise ValueError("calibration runs the model, but that has weights on the meta device")
    results: dict[int, Quantised] = {}
    with torch.inference_mode(False), torch.no_grad():
        kept = None
        if sum(moments_bytes(choice.form.depth) for choice in choices.values()) > _MOST_BYTES:
            kept = list(map(_copied, batches_of(model, calibration)))
        while True:
            observation = Observation(choices, _MOST_BYTES)
            batches = map(_copied, kept) if kept else batches_of(model, calibration)
            with progress(
                "Calibrating", length_hint(kept or calibration), "batches", batches
            ) as bar:
                observation.run(model, bar)
            results |= _round_all(observation.moments)
            if not (choices := observation.postponed):
                return results
