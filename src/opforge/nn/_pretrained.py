"""Makes a quantised transformers model save and measure itself truly, without importing that.

`save_pretrained` writes the model's state dict, whose format `_state_dicts.py` describes, and its
configuration, whose `quantization_config` is what `settings` returns.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.nn import Module

from ._quantised import Quantised

METHOD = "opforge"
FOLDER_VERSION = 1


def settings(weights: str, skip: Sequence[str]) -> dict[str, Any]:
    return {"quant_method": METHOD, "version": FOLDER_VERSION, "weights": weights, "skip": [*skip]}


def memory_footprint(model: Module, return_buffers: bool = True) -> int:
    """Returns the bytes that the model's tensors take. Pickles name this function."""
    tensors = itertools.chain(model.parameters(), model.buffers() if return_buffers else ())
    return sum(getattr(tensor, "packed", tensor).nbytes for tensor in tensors)


def _is_pretrained(module: Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def adapt(model: Module, weights: str, skip: Sequence[str]) -> None:
    """Adapts each transformers model in `model` that has quantised weights."""
    for module in model.modules():
        if _is_pretrained(module) and Quantised in map(type, module.parameters()):
            own: Any = module
            if getattr(own.config, "quantization_config", None) is None:
                own.config.quantization_config = settings(weights, skip)
            # Saving would otherwise split and transpose bytes into an older checkpoint's layout.
            own._weight_conversions = []
            own.get_memory_footprint = partial(memory_footprint, module)
