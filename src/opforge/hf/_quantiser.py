"""The hooks that `from_pretrained` calls around the loading of a model's weights."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from ..nn import _choosing, _freezing, _heads, _pretrained, _state_dicts
from ..nn._quantised import Quantised
from ..runtime import memory
from . import _checkpoints
from ._checkpoints import set_parameter


@contextmanager
def _tied(model: Any) -> Iterator[None]:
    """Ties the weights for a while. transformers does so only after it has loaded them."""
    untied = dict(model.named_parameters(remove_duplicate=False))
    ties = {name: source for name, source in model.all_tied_weights_keys.items() if name in untied}
    for name, source in ties.items():
        set_parameter(model, name, model.get_parameter(source))
    yield
    for name in ties:
        set_parameter(model, name, untied[name])


class _Quantising:
    """The operation that transformers applies to each chosen weight as soon as it has read it."""

    def __init__(self, choices: dict[str, _choosing.Choice], paths: Sequence[str]) -> None:
        self.choices = choices
        self._paths = set(map(os.path.realpath, paths))
        self._earlier = set(memory.file_mappings())  # to which other models may be writing

    def _is_being_read(self, mapping: memory.FileMapping) -> bool:
        return mapping.path in self._paths and mapping not in self._earlier

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        converted = {}
        for name, values in tensors.items():
            values = values[0] if isinstance(values, list) else values
            # Once the choice is gone, transformers checks the shape as it does any other's.
            choice = self.choices.pop(name, None)
            if choice and values.shape == choice.weight.shape:
                quantised = choice._replace(weight=values).quantised()
                values = Parameter(quantised, requires_grad=False)
            converted[name] = values
        memory.evict_files(self._is_being_read)
        return converted


@register_quantizer(_pretrained.METHOD)
class OpforgeQuantiser(HfQuantizer):
    _quantising: _Quantising | None = None
    _hiding: Any = None  # the handle of a hook that lasts while the model loads
    _has_float_matrices = False

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else ()
        if others := {str(device) for device in devices} - {"cpu"}:
            raise ValueError(f"opforge loads onto the CPU, but device_map has {sorted(others)}")

    def update_device_map(self, device_map: Any) -> None:
        """Keeps all of the model on the CPU, whatever a policy such as "auto" would choose."""
        return None

    def update_attn_implementation(self, config: Any) -> Any:
        """Lets the folder load. This is the one hook that comes before its files are looked for."""
        if getattr(config, _pretrained.WEIGHTS_ENTRY, None) == _pretrained.NEEDS_IMPORT:
            delattr(config, _pretrained.WEIGHTS_ENTRY)
        return config

    update_tp_plan = update_attn_implementation  # the hook at that point in transformers 5.0

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        paths = checkpoint_files or ()
        if self.pre_quantized:
            return self._map_weights(model, paths)
        _checkpoints.check_not_quantised(paths)
        config = self.quantization_config
        with _tied(model):
            self._quantising = _Quantising(
                _choosing.choose(model, config.weights, config.skip), paths
            )

    def _map_weights(self, model: Any, paths: Sequence[str]) -> None:
        """Gives the model its quantised weights, and hides those from transformers' loader."""
        if not paths:
            raise ValueError("opforge loads a quantised model from its folder, not a state_dict")
        safetensors = [path for path in paths if path.endswith(".safetensors")]
        weights, keys = _checkpoints.read_quantised(model, safetensors)
        for name, weight in weights.items():
            parameter: Any = Parameter(weight, requires_grad=False)
            parameter._is_hf_initialized = True
            set_parameter(model, name, parameter)

        def hide(module: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
            for name in weights:
                del state[prefix + name]

        self._hiding = model.register_state_dict_post_hook(hide)
        ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *map(_pattern, keys)}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._quantising is not None and param_name in self._quantising.choices

    def get_quantize_ops(self) -> _Quantising | None:
        return self._quantising

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self._hiding:
            self._hiding.remove()
        self._quantising = self._hiding = None
        for head in _heads.find(model, set()):  # which a state dict may have in quantised form
            _state_dicts.attach(head)
        _freezing.adopt(model, self.quantization_config.weights, self.quantization_config.skip)
        self._has_float_matrices = any(x.dim() > 1 and x.requires_grad for x in model.parameters())
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        """Gives each quantised weight the floats that it stands for, and keeps the ties."""
        floats: dict[int, Parameter] = {}
        for name, weight in list(model.named_parameters(remove_duplicate=False)):
            if type(weight) is Quantised:
                if id(weight) not in floats:
                    floats[id(weight)] = Parameter(weight.clone())
                set_parameter(model, name, floats[id(weight)])
        _pretrained.restore(model)
        return model if dtype in (None, model.dtype) else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Says that adapters can be trained on top."""
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Makes `Trainer` take a model without adapters, if it has more to train than its norms."""
        return self._has_float_matrices


def _pattern(key: str) -> str:
    return f"^{re.escape(key)}$"
