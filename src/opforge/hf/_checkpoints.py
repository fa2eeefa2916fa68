"""Maps the quantised weights of a saved model, and leaves its other tensors to transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import Module

from ..nn import _safetensors, _state_dicts
from ..nn._quantised import Quantised

_SUFFIX = _state_dicts.FORMAT_SUFFIX


def _mapped(paths: Sequence[str]) -> tuple[dict[str, Tensor], bool]:
    """Returns the files' tensors, and whether checksums have shown them to be undamaged."""
    tensors = {}
    shards = {}
    for path in paths:
        stored = {}
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no mapping)
                    tensors[key] = tensor = file.get_tensor(key)
                    buffer = tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else b""
                    stored[key] = file.get_slice(key).get_dtype(), tensor.shape, buffer
                shards[path] = file.metadata() or {}, stored
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    return tensors, _safetensors.verify(shards)


def _has_quantised(path: str) -> bool:
    try:
        with safe_open(path, "pt") as file:
            keys = _state_dicts.quantised_keys(file.keys())
            return any(file.get_slice(key).get_dtype() == "U8" for key in keys)
    except SafetensorError:  # which transformers is about to report
        return False


def check_not_quantised(paths: Sequence[str], state: dict[str, Any] | None = None) -> None:
    """Refuses to read our checkpoint as floats, for which transformers would make up weights."""
    files = [path for path in map(str, paths) if path.endswith(".safetensors")]
    if _state_dicts.quantised_keys(state or ()) or any(map(_has_quantised, files)):
        raise ValueError(
            "this checkpoint was quantised by opforge, but the model's configuration does not say"
            " so. Load the folder with the config.json that was saved in it, and pass any changes"
            " as keywords, or start from AutoConfig.from_pretrained(folder)"
        )


def set_parameter(model: Module, name: str, parameter: Tensor) -> None:
    path, _, own_name = name.rpartition(".")
    setattr(model.get_submodule(path), own_name, parameter)


def parameter_name(key: str, names: dict[str, Tensor], base_prefix: str) -> str | None:
    """Finds a key's parameter, in a model that may have a head where the saved one had none."""
    candidates = key, f"{base_prefix}.{key}", key.removeprefix(f"{base_prefix}.")
    return next((name for name in candidates if name in names), None)


def _dtype_of(model: Any, name: str, usual: torch.dtype) -> torch.dtype:
    """Returns float32 for a layer that the model keeps in that, as T5 does one in float16."""
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if usual is torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    return torch.float32 if any(f".{part}." in f".{name}." for part in kept) else usual


def _is_bytes(entry: Tensor) -> bool:
    return entry.dtype is torch.uint8 and entry.dim() == 1


@torch.inference_mode(False)
def read_quantised(model: Any, paths: Sequence[str]) -> tuple[dict[str, Quantised], list[str]]:
    """Returns the model's quantised weights by name, and the keys that they came from."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = {}
    keys: list[str] = []
    with torch.device("cpu"):
        tensors, is_verified = _mapped(paths)
        for key in dict.fromkeys(key.removesuffix(_SUFFIX) for key in tensors):
            name = parameter_name(key, parameters, model.base_model_prefix)
            if name is None or not (key + _SUFFIX in tensors or _is_bytes(tensors[key])):
                continue
            own = parameters[name]
            try:
                if absent := {key, key + _SUFFIX} - tensors.keys():
                    raise ValueError(f'the checkpoint lacks "{absent.pop()}"')
                dtype = _dtype_of(model, name, own.dtype)
                weight = _state_dicts.mapped(
                    tensors[key], tensors[key + _SUFFIX], dtype, is_verified
                )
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
