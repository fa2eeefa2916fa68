"""The settings of a quantised model, as transformers takes and stores them."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..nn import _pretrained
from ..nn._choosing import checked_patterns
from ..spec.quantised import WEIGHT_FORMATS


@register_quantization_config(_pretrained.METHOD)
class OpforgeConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantise each weight as it is read, as `opforge.freeze` would.

    `weights` is "int8" or "int4". The modules whose names match a pattern in `skip` stay in float.
    """

    weights: str
    skip: list[str]

    def __init__(
        self, weights: str = "int8", skip: Iterable[str] = (), *, calibration: None = None
    ) -> None:
        if calibration is not None:
            raise TypeError(
                "calibration runs the float model, which OpforgeConfig never holds. Load that, and"
                " call opforge.freeze(model, weights, calibration=batches)"
            )
        if weights not in (*WEIGHT_FORMATS,):
            raise ValueError(f'weights must be "int8" or "int4", but got {weights!r}')
        self.__dict__.update(_pretrained.settings(weights, checked_patterns(skip)))

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        own = {name: value for name, value in config_dict.items() if name != "quant_method"}
        if (version := own.pop("version", 1)) != _pretrained.FOLDER_VERSION:
            raise ValueError(
                f"this model was saved in version {version!r} of opforge's format, and this opforge"
                f" reads version {_pretrained.FOLDER_VERSION}; upgrade opforge"
            )
        return super().from_dict(own, return_unused_kwargs, **kwargs)
