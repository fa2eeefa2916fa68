"""Lets `load_adapter` load the base's own weights, which an adapter has if it saved embeddings.

transformers would cast such a weight to the dtype of our bytes, and put that in the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..nn._quantised import Quantised
from ..nn._state_dicts import FORMAT_SUFFIX, quantised_keys
from ._checkpoints import parameter_name, set_parameter

_PREFIX = "base_model.model."  # of the keys that PEFT saves


def load_base_weights(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Loads the weights that are quantised in the model or in `state`, and returns the others."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    stored = quantised_keys(state)
    own, others = {}, dict(state)
    for key in state:
        name = parameter_name(key.removeprefix(_PREFIX), parameters, model.base_model_prefix)
        if name and (key in stored or type(parameters[name]) is Quantised):
            for suffix in ("", FORMAT_SUFFIX) if key in stored else ("",):
                own[name + suffix] = others.pop(key + suffix)
    model.load_state_dict(own, strict=False)
    return others


@contextmanager
def keeping_quantised(model: Any) -> Iterator[None]:
    """Raises, and puts the weights back, if transformers replaces any that are quantised."""
    named = model.named_parameters(remove_duplicate=False)
    weights = {name: weight for name, weight in named if type(weight) is Quantised}
    try:
        yield
    finally:
        replaced = [name for name in weights if model.get_parameter(name) is not weights[name]]
        for name in replaced:
            set_parameter(model, name, weights[name])
    if replaced:
        raise ValueError(
            f'the adapter has the quantised weight "{replaced[0]}" under another name. Load it with'
            " PeftModel.from_pretrained, or into the float model"
        )
