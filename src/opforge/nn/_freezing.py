"""`freeze`, which puts a model's layers on our kernels and may quantise their weights."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch.nn import Module

from ..dispatch import explaining
from ..runtime import memory
from ..spec.quantised import INT4_WEIGHTS, WEIGHT_FORMATS
from . import _adapters, _calibration, _choosing, _frozen, _pretrained, _state_dicts, _vocabularies
from ._progress import progress
from ._quantised import Quantised, become
from ._stand_ins import is_frozen

Model = TypeVar("Model", bound=Module)

_REBUILT = "sentence-transformers could not load it again if it were quantised"


def adopt(model: Module, weights: str, skip: Sequence[str]) -> None:
    """Freezes a model whose weights were quantised elsewhere."""
    _finish_quantising(model, weights, skip)
    freeze(model)


def _finish_quantising(model: Module, weights: str, skip: Sequence[str]) -> None:
    _state_dicts.attach_all(model)
    if weights == INT4_WEIGHTS.name:
        _vocabularies.mark_heads(model)
    _pretrained.adapt(model, weights, skip)
    memory.return_to_system()


def _quantise(
    model: Module,
    weights: str,
    skip: Sequence[str],
    calibration: Iterable[Any] | None,
    reasons: dict[str, str | None],
) -> None:
    """Quantises the chosen weights. Nothing is changed until every one has its bytes."""
    choices = _choosing.choose_among(model, weights, skip, reasons)
    addresses = [choice.weight.data_ptr() for choice in choices.values()]
    results = {} if calibration is None else _calibration.calibrated(model, choices, calibration)
    others = [choice for key, choice in choices.items() if key not in results]
    with progress("Quantising", sum(choice.weight.numel() for choice in others), "weights") as bar:
        for choice in others:
            results[id(choice.weight)] = choice.quantised()
            bar.update(choice.weight.numel())
    for key, choice in choices.items():
        become(choice.weight, results[key])
    memory.evict_files(lambda mapping: any(at in mapping.addresses for at in addresses))
    for name, module in model.named_modules():
        if reasons[name] is _choosing.ADAPTER:
            _adapters.mark(module)
        # Such a layer may be given a state dict in which it was quantised.
        if reasons[name] in (_choosing.ADAPTER, _choosing.SKIPPED):
            _state_dicts.attach(module)
    _finish_quantising(model, weights, skip)


def _report(name: str, module: Module, reason: str | None) -> None:
    """Tells `explain()` what became of a layer."""
    matrices = _choosing.matrices_of(module).values()
    bits = {weight.form.format.bits for weight in matrices if type(weight) is Quantised}
    label = f"freeze {name or 'the model'} ({type(module).__name__})"
    if bits:
        explaining.record(label, "cpu", f"its weights are int{max(bits)}")
    elif matrices and (reason or is_frozen(module)):
        explaining.record(
            label, "torch" if reason else "cpu", reason or "it reads its weights in place"
        )


def freeze(
    model: Model,
    weights: str | None = None,
    skip: Iterable[str] = (),
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Puts `model` in eval mode, and its layers on our kernels.

    By default the layers keep their parameters, which may be changed afterwards in any way. With
    `weights="int8"` or `"int4"`, their matrices and the embeddings are quantised in place, except
    in the modules whose names match a pattern in `skip`. Under `explain()`, it records what became
    of each layer.

    `calibration` is an iterable of sample inputs: tensors, tuples of arguments, or mappings such as
    a tokenizer's output. The model is run on them, and its weights are rounded to suit them.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    if weights not in (None, *WEIGHT_FORMATS):
        raise ValueError(f'weights must be None, "int8" or "int4", but got {weights!r}')
    if (skip := _choosing.checked_patterns(skip)) and not weights:
        raise ValueError("skip leaves modules in float, so it needs weights")
    if calibration is not None:
        _calibration.check_iterable(calibration)
        if not weights:
            raise ValueError("calibration guides the rounding of weights, so it needs weights")
    modules = dict(model.named_modules())
    reasons = _choosing.reasons_not_frozen(model)
    rebuilt = _pretrained.rebuilt_in_float(model) if weights else set()
    reasons |= {name: _REBUILT for name, module in modules.items() if module in rebuilt}
    frozen = [module for name, module in modules.items() if reasons[name] is None]
    if weights:
        _quantise(model, weights, skip, calibration, reasons)
    for module in frozen:
        # A quantised matrix takes its own product over, and every wrapper costs Dynamo guards.
        is_served = type(_choosing.matrices_of(module).get("weight")) is Quantised
        if (stand_in := _frozen.stand_in_for(module)) and not is_served:
            stand_in(module).attach()
    for name, module in modules.items() if explaining.recorders else ():
        _report(name, module, reasons[name])
    _pretrained.import_hf_for(model, bool(weights))
    return model.eval()
