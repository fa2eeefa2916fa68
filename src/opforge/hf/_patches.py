"""Covers the ways of saving and loading in which transformers asks no quantiser.

Each wrapper passes a call that involves no quantised weight on to transformers.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from ..nn import _pretrained, _state_dicts
from ..nn._quantised import Quantised
from ..runtime import internals
from . import _adapters, _checkpoints

Method = Callable[..., Any]


def _save_model(stock: Method, model: Any, *args: Any, **options: Any) -> Any:
    """Adapts a model of which `freeze` was given only a part."""
    if not _pretrained.is_adapted(model):
        formats = [w.form.format for w in model.parameters() if type(w) is Quantised]
        if formats:
            _state_dicts.attach_all(model)
            _pretrained.adapt(model, min(formats, key=lambda format: format.bits).name, ())
            return model.save_pretrained(*args, **options)
    return stock(model, *args, **options)


def _save_config(
    stock: Method, config: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """Keeps the entry that makes a quantised folder need `opforge.hf`, which transformers drops."""
    path = Path(save_directory, "config.json")
    is_quantised = getattr(config, "quantization_config", None) is not None
    keeps_entry = is_quantised and _pretrained.requires_import(path)
    stock(config, save_directory, *args, **options)
    if keeps_entry:
        _pretrained.require_import(path)


def _load_checkpoint(
    stock: Method, model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **options: Any
) -> Any:
    """Stands before the loader that `from_pretrained` and `load_adapter` share."""
    paths = checkpoint_files or ()
    if not getattr(model, "_hf_peft_config_loaded", False):
        if getattr(model, "quantization_method", None) != _pretrained.METHOD:
            _checkpoints.check_not_quantised(paths, state_dict)
        return stock(model, state_dict, checkpoint_files, *args, **options)
    if state_dict is None:
        state_dict = {key: entry for path in paths for key, entry in load_state_dict(path).items()}
    with _adapters.keeping_quantised(model):
        others = _adapters.load_base_weights(model, state_dict)
        return stock(model, others, checkpoint_files, *args, **options)


def _load_state(model: Any, state: dict[str, Any], prefix: str, *args: Any, **options: Any) -> None:
    """Lets float layers take quantised entries, such as an embedding that PEFT has saved."""
    _state_dicts.decode_for_floats(model, state, prefix)
    getattr(super(PreTrainedModel, model), internals.LOAD_OWN_STATE)(
        state, prefix, *args, **options
    )


def _wrapped(stock: Method, wrapper: Method) -> Method:
    @functools.wraps(stock)
    def method(*args: Any, **options: Any) -> Any:
        return wrapper(stock, *args, **options)

    return method


def install() -> None:
    models: Any = PreTrainedModel
    configs: Any = PreTrainedConfig
    models.save_pretrained = _wrapped(models.save_pretrained, _save_model)
    configs.save_pretrained = _wrapped(configs.save_pretrained, _save_config)
    models._load_pretrained_model = staticmethod(
        _wrapped(models._load_pretrained_model, _load_checkpoint)
    )
    setattr(models, internals.LOAD_OWN_STATE, _load_state)
