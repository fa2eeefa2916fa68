"""The batches of a calibration: how they are checked, how a model takes one, and its padding."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

_IGNORED_LABEL = -100
_TARGETS = "labels", "decoder_input_ids", "decoder_inputs_embeds"


class Batch(NamedTuple):
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def check_iterable(calibration: object) -> None:
    kind = type(calibration).__name__
    if isinstance(calibration, Tensor | Mapping):
        raise TypeError(f"calibration must be an iterable of batches, so put this {kind} in a list")
    if isinstance(calibration, str | bytes) or not (
        isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    ):
        raise TypeError(f"calibration must be an iterable of the model's inputs, but got {kind}")


def _takes_whole(model: Module, mapping: Mapping[Any, Any]) -> bool:
    """Returns whether the mapping is the model's one argument, as a SentenceTransformer's is."""
    parameters = inspect.signature(model.forward).parameters
    first = next(iter(parameters.values()), None)
    needs_one = first and first.default is first.empty and first.kind <= first.POSITIONAL_OR_KEYWORD
    return bool(needs_one) and parameters.keys().isdisjoint(mapping)


def _batch(model: Module, given: Any, index: int) -> Batch:
    if isinstance(given, Tensor | PackedSequence):
        return Batch((given,), {})
    if isinstance(given, Mapping):
        return Batch((dict(given),), {}) if _takes_whole(model, given) else Batch((), dict(given))
    if isinstance(given, tuple | list):
        return Batch(tuple(given), {})
    advice = ". Pass text through the tokenizer first" if isinstance(given, str) else ""
    raise TypeError(
        f"batch {index} of calibration must be a tensor, a tuple of arguments or a mapping of"
        f" them, but got {type(given).__name__}{advice}"
    )


def batches_of(model: Module, calibration: Iterable[Any]) -> Iterator[Batch]:
    index = -1
    for index, given in enumerate(calibration):
        yield _batch(model, given, index)
    if index < 0:
        raise ValueError("calibration has no batches. If it is a generator, it may be used up")


def _named_arguments(model: Module, batch: Batch) -> dict[str, Any]:
    """Includes the entries of a mapping that is passed whole, as to a SentenceTransformer."""
    names = inspect.signature(model.forward).parameters
    named = dict(zip(names, batch.args, strict=False)) | batch.kwargs
    for value in [*batch.args, *batch.kwargs.values()]:
        if isinstance(value, Mapping):
            named = {**value, **named}
    return named


def _has_targets(model: Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def failure_note(model: Module, batch: Batch, index: int) -> str:
    """Returns what to add to an error that the model has raised on the batch."""
    note = f"The model raised this on batch {index} of calibration."
    if _has_targets(model) and _named_arguments(model, batch).keys().isdisjoint(_TARGETS):
        note += " That has neither labels nor decoder_input_ids, and an encoder-decoder needs one."
    return note


def token_masks(model: Module, batch: Batch) -> list[Tensor]:
    """Returns a mask for each padded sequence of the batch, which is true at its real tokens."""
    named = _named_arguments(model, batch)
    masks = []
    for name, value in named.items():
        if not (isinstance(value, Tensor) and value.dim() == 2):
            continue
        if str(name).endswith("attention_mask"):
            masks.append(value != 0)
        elif str(name).endswith("key_padding_mask"):  # of torch.nn, whose batch may be second
            masks += [value == 0] if len(value) == value.shape[1] else [value == 0, value.T == 0]
        elif name == "labels" and _has_targets(model):
            masks.append(value != _IGNORED_LABEL)
    return masks


def real_rows(input: Tensor, masks: list[Tensor]) -> Tensor:
    """Returns a float32 copy of a layer's input as a matrix, without the rows that are padding.

    A mask applies if it has the input's leading shape, or that flattened. Where the source's and
    the target's both do, only the rows that are real in both are kept.
    """
    input = torch.cat(input.unbind()) if input.is_nested else input.to_dense()
    rows = input.reshape(-1, input.shape[-1])
    is_real = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    for mask in masks:
        if input.shape[:-1] in (mask.shape, (mask.numel(),)):
            is_real &= mask.flatten().to(rows.device)
    return rows[is_real].float()
