"""Saves quantised weights as plain tensors, and loads them. Pickles name these two hooks.

A weight's key holds its bytes, and that key with `_format` holds (version, bits, rows, depth,
whether the weight is their transpose), and then a convolution's taps along each axis. A weight that
layers share is saved once, by the first.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime import internals
from ..spec.quantised import VERSION
from ._quantised import Quantised, check_version

_FORMAT = "_format"


def _weights(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Quantised]]:
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        if type(weight) is Quantised:
            yield prefix + name, weight


def _format(weight: Quantised) -> list[int]:
    return [VERSION, weight.form.bits, *weight.form[:2], int(weight.is_turned), *weight.window]


def _described(fields: list[int]) -> str:
    _, bits, rows, depth, is_turned, *window = fields
    shape = (depth, rows) if is_turned else (rows // max(math.prod(window), 1), depth, *window)
    return f"int{bits} of shape {shape}"


def save(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, weight in _weights(module, prefix):
        if any(each is weight.packed for each in state.values()):
            del state[key]
        else:
            state[key] = weight.packed
            state[key + _FORMAT] = torch.tensor(_format(weight), device="cpu")


def _stored(weight: Quantised, packed: Tensor, format: Tensor) -> Quantised:
    fields = format.flatten().tolist()
    check_version(fields[0] if fields else 0)
    if len(fields) != len(_format(weight)):
        raise ValueError(f"its format is {fields}")
    if fields != _format(weight):
        raise ValueError(
            f"it is {_described(fields)}, but the model has {_described(_format(weight))}"
        )
    if (packed.dtype, packed.shape) != (torch.uint8, weight.packed.shape):
        raise ValueError(f"it must be {weight.form.nbytes} elements of torch.uint8")
    return weight.with_bytes(packed, weight.dtype)


def _load(weight: Quantised, given: Tensor, fields: Tensor | None) -> None:
    if fields is not None:
        given = _stored(weight, given, fields)
    elif given.shape != weight.shape or not given.is_floating_point():
        raise ValueError(
            f"it is neither floats of shape {tuple(weight.shape)}, nor has it a format"
        )
    if weight.is_meta:
        weight.data = given.to(weight.dtype, copy=True)
    else:
        weight.copy_(given)


@torch.no_grad()
def load(module: torch.nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Puts each weight itself in place of what it loaded, which leaves PyTorch nothing to do."""
    errors = others[-1]  # one list for a whole call of `load_state_dict`, so it identifies that
    for key, weight in _weights(module, prefix):
        if isinstance(state.get(key), Tensor):
            try:
                _load(weight, state[key], state.pop(key + _FORMAT, None))
            except ValueError as error:
                errors.append(f'The quantised weight "{key}" cannot be loaded: {error}.')
            vars(weight)["loaded_in"] = errors
        if vars(weight).get("loaded_in") is errors:
            state[key] = weight


def attach(module: torch.nn.Module) -> None:
    if save not in internals.state_dict_hooks(module):
        module.register_state_dict_post_hook(save)
        module.register_load_state_dict_pre_hook(load)
