"""Lets the beams or the samples of one prompt share the work of reading it."""

import copy
from typing import Any

from torch import Tensor

from .caches import filled_layers, parts_of

# transformers repeats each of these along its first axis.
_REPEATED = frozenset(
    [
        *("attention_mask", "position_ids", "token_type_ids", "inputs_embeds"),
        *("decoder_attention_mask", "decoder_position_ids", "encoder_outputs"),
    ]
)


def are_shareable(model: Any, arguments: dict[str, Any], cache_name: str) -> bool:
    """Returns whether the copies of a prompt are known to be alike in all their arguments."""
    if model.training or any(map(filled_layers, parts_of(arguments[cache_name]))):
        return False
    positions = arguments.get("position_ids")
    others = [value for name, value in arguments.items() if name not in (*_REPEATED, cache_name)]
    are_constants = all(isinstance(value, int | float | str | None) for value in others)
    return are_constants and (positions is None or positions.dim() == 2)


def distinct(arguments: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Returns the arguments, or an output of the encoder, with one copy of each prompt."""
    found = copy.copy(arguments)
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            found[name] = value[::repeats]
        elif name == "encoder_outputs" and value is not None:
            found[name] = distinct(value, repeats)
    return found
