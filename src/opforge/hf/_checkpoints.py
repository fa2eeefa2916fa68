"""Maps the quantised weights of a saved model, and leaves its other tensors to transformers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..nn import _state_dicts
from ..nn._quantised import Quantised

_SUFFIX = _state_dicts.FORMAT_SUFFIX


@contextmanager
def _opened(paths: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields the file that has each key."""
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for path in paths:
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
            files |= dict.fromkeys(file.keys(), file)
        yield files


def _parameter_name(key: str, names: dict[str, Tensor], base_prefix: str) -> str | None:
    """Finds a key's parameter, in a model that may have a head where the saved one had none."""
    candidates = key, f"{base_prefix}.{key}", key.removeprefix(f"{base_prefix}.")
    return next((name for name in candidates if name in names), None)


def _dtype_of(model: Any, name: str, usual: torch.dtype) -> torch.dtype:
    """Returns float32 for a layer that the model keeps in that, as T5 does one in float16."""
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if usual is torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    return torch.float32 if any(f".{part}." in f".{name}." for part in kept) else usual


def _is_bytes(file: Any, key: str) -> bool:
    entry = file.get_slice(key)
    return entry.get_dtype() == "U8" and len(entry.get_shape()) == 1


def read_quantised(model: Any, paths: Sequence[str]) -> tuple[dict[str, Quantised], list[str]]:
    """Returns the model's quantised weights by name, and the keys that they came from."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = {}
    keys: list[str] = []
    with _opened(paths) as files, torch.device("cpu"):
        for key in dict.fromkeys(key.removesuffix(_SUFFIX) for key in files):
            name = _parameter_name(key, parameters, model.base_model_prefix)
            if name is None or not (key + _SUFFIX in files or _is_bytes(files[key], key)):
                continue
            own = parameters[name]
            try:
                if absent := {key, key + _SUFFIX} - files.keys():
                    raise ValueError(f'the checkpoint lacks "{absent.pop()}"')
                packed, format = (files[part].get_tensor(part) for part in (key, key + _SUFFIX))
                weight = _state_dicts.mapped(packed, format, _dtype_of(model, name, own.dtype))
                if weight.shape != own.shape:
                    shapes = f"{tuple(weight.shape)}, but the model's has {tuple(own.shape)}"
                    raise ValueError(f"it has the shape {shapes}")
            except ValueError as error:
                raise ValueError(
                    f'the quantised weight "{key}" cannot be loaded: {error}'
                ) from None
            weights[name] = weight
            keys += key, key + _SUFFIX
    return weights, keys
