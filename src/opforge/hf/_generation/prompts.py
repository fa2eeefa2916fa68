"""Reads the prompts of a call, once for all the beams or the samples of each."""

import copy
from typing import Any

from torch import Tensor

from .attention import attention_for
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


def _distinct(arguments: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Returns the arguments, or an output of the encoder, with one copy of each prompt."""
    found = copy.copy(arguments)
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            found[name] = value[::repeats]
        elif name == "encoder_outputs" and value is not None:
            found[name] = _distinct(value, repeats)
    return found


def read(
    model: Any, input_ids: Tensor, config: Any, arguments: dict[str, Any], repeats: int
) -> Any:
    """Returns the model's outputs for one in every `repeats` sequences."""
    if repeats > 1:
        input_ids, arguments = input_ids[::repeats], _distinct(arguments, repeats)
    with attention_for(input_ids if input_ids.numel() else arguments.get("inputs_embeds")):
        return model._prefill(input_ids, config, arguments, is_first_iteration=True)
