"""Which layers `freeze` takes, which weights it quantises, and why it leaves the others."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import ParametrizationList

from ..dispatch.checks import FLOATS
from ..runtime import internals
from ..spec.quantised import (
    BLOCK,
    INT8_WEIGHTS,
    PANEL_ROWS,
    WEIGHT_FORMATS,
    QuantisedForm,
    WeightFormat,
)
from . import _adapters, _experts, _frozen, _heads, _modules, _vocabularies
from ._quantised import Quantised, extent
from ._stand_ins import is_frozen

_OTHER_KIND = "freeze has no kernel for this kind of layer"
_SUBCLASS = "it is a subclass, which may use its weights in its own way"
_REPLACED = "something has replaced its forward"
_COMPUTED = "a hook or a parametrization computes its weights"
_NOT_FLOATS = "its weights are not plain floating-point tensors"
_SMALL = "its weights are too small to shrink"
_NARROW = "it is grouped, or its channels do not suit the kernels in 8 bits"
_WRITTEN = "max_norm rewrites its weights"
_PROJECTED = "an LSTM with projections has no kernel"
ADAPTER = "it is an adapter, a small head, a router, or one of the few layers being trained"
SKIPPED = "skip names it, or a layer that shares its weights"
_SHARED = "its weights share memory with another tensor"

# Their forward is stock's even when they are frozen, but they may have quantised weights.
_UNCHANGED = torch.nn.Embedding, _modules.GRU, _modules.GRUCell, internals.OUTPUT_PROJECTION


def matrices_of(module: Module) -> dict[str, Tensor]:
    """Returns the module's own weights that have two axes or more, by name."""
    return {
        name: weight
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if not torch.nn.parameter.is_lazy(weight) and weight.dim() > 1 and "bias" not in name
    }


def _why_not_frozen(module: Module) -> str | None:
    if is_frozen(module) or type(module) in _UNCHANGED or _experts.stacks_of(module):
        return None
    if isinstance(module, ParametrizationList):
        return _COMPUTED
    if not _frozen.stand_in_for(module):
        return _SUBCLASS if isinstance(module, (*_frozen.STAND_INS, *_UNCHANGED)) else _OTHER_KIND
    if getattr(module, "proj_size", 0):
        return _PROJECTED
    return None if _frozen.has_original_forward(module) else _REPLACED


class Choice(NamedTuple):
    """How one weight is to be quantised."""

    name: str
    weight: Tensor
    format: WeightFormat
    is_transposed: bool
    is_stack: bool = False  # its first axis counts experts

    @property
    def form(self) -> QuantisedForm:
        shape = self.weight.shape[self.is_stack :]
        rows, depth, *window = shape[:: -1 if self.is_transposed else 1]
        return QuantisedForm(rows * math.prod(window), depth, self.format)

    @property
    def nbytes(self) -> int:
        return self.form.nbytes * (len(self.weight) if self.is_stack else 1)

    def quantised(self) -> Quantised:
        try:
            if self.is_stack:
                return Quantised.stack_of(self.weight, self.format, self.is_transposed)
            return Quantised.of(self.weight, self.format, self.is_transposed)
        except ValueError as error:
            raise ValueError(f"{self.name} cannot be quantised: {error}") from None


def _overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """Returns the ids of the tensors whose range of addresses meets another's."""
    spans = sorted(
        (tensor.data_ptr(), tensor.data_ptr() + extent(tensor) * tensor.itemsize, id(tensor))
        for tensor in tensors
        if type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
        if not (tensor.is_meta or tensor.is_nested) and tensor.numel()
    )
    found: set[int] = set()
    furthest_end = furthest_id = 0  # of the span that reaches furthest so far
    for start, end, tensor_id in spans:
        if start < furthest_end:
            found |= {tensor_id, furthest_id}
        if end > furthest_end:
            furthest_end, furthest_id = end, tensor_id
    return found


def _matching(model: Module, patterns: Sequence[str]) -> set[Module]:
    """Returns the modules whose names, or last parts of them, match, and all that those hold."""
    named = list(model.named_modules(remove_duplicate=False))
    found: set[Module] = set()
    for pattern in patterns:
        matches = [
            module
            for name, module in named
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
        ]
        if not matches:
            raise ValueError(f"skip has {pattern!r}, which matches no module of the model")
        found.update(*(module.modules() for module in matches))
    return found


class _Holders:
    """Which modules hold each tensor, which are special, and which tensors share memory."""

    def __init__(self, model: Module, skip: Sequence[str]) -> None:
        self.modules: dict[int, list[Module]] = defaultdict(list)
        tensors = {}
        for module in model.modules():
            for tensor in *module.parameters(recurse=False), *module.buffers(recurse=False):
                self.modules[id(tensor)].append(module)
                tensors[id(tensor)] = tensor
        self.skipped = _matching(model, skip)
        self.adapters = _adapters.find(model)
        self.heads = _heads.find(model, self.adapters)
        self.vocabulary_heads = _vocabularies.find_heads(model, self.adapters)
        self.overlapping = _overlapping(tensors.values())


def _is_dense_float(weight: Tensor) -> bool:
    return weight.dtype in FLOATS and weight.layout is torch.strided


def _suits_8_bits(layer: Any) -> bool:
    """Returns whether a convolution can be quantised.

    Each tap takes whole blocks of channels, and its weights have to begin a panel.
    """
    fills_panels = layer.out_channels % PANEL_ROWS == 0 or math.prod(layer.kernel_size) == 1
    return layer.groups == 1 and layer.in_channels >= BLOCK and fills_panels


def _choose(
    prefix: str, module: Module, format: WeightFormat, holders: _Holders
) -> list[Choice] | str:
    """Returns how to quantise all of a layer's matrices, or the reason to quantise none."""
    if any(isinstance(value, Tensor) and value.dim() > 1 for value in vars(module).values()):
        return _COMPUTED
    is_convolution = isinstance(module, _frozen.CONVOLUTIONS)
    stacks = _experts.stacks_of(module)
    is_transposed = (_experts.is_transposed if stacks else _frozen.is_transposed_linear)(module)
    choices = []
    for name, weight in (stacks or matrices_of(module)).items():
        sharers = holders.modules[id(weight)]
        is_looked_up = any(isinstance(sharer, torch.nn.Embedding) for sharer in sharers)
        is_sensitive = is_looked_up or not holders.vocabulary_heads.isdisjoint(sharers)
        own_format = INT8_WEIGHTS if is_sensitive or is_convolution else format
        choice = Choice(prefix + name, weight, own_format, is_transposed, bool(stacks))
        is_skipped = not holders.skipped.isdisjoint(sharers)
        if type(weight) is Quantised:
            names = {own_format.name}
            if module in holders.vocabulary_heads:  # which may have been loaded in 4 bits
                names.add(format.name)
            if is_skipped or weight.form.format.name not in names:
                raise ValueError(f"{choice.name} is already quantised to {weight.form.format.name}")
        elif type(weight) is not Parameter or not _is_dense_float(weight):
            return _NOT_FLOATS
        elif is_skipped:
            return SKIPPED
        elif not holders.adapters.isdisjoint(sharers) or holders.heads.issuperset(sharers):
            return ADAPTER
        elif is_convolution and not _suits_8_bits(module):
            return _NARROW
        elif weight.dim() != 2 and not (is_convolution or stacks):
            return _NOT_FLOATS
        elif any(getattr(sharer, "max_norm", None) is not None for sharer in sharers):
            return _WRITTEN
        elif id(weight) in holders.overlapping:
            return _SHARED
        else:
            choices.append(choice)
    # By the size in float32, so that a state dict fits the same model in any dtype.
    saving = sum(4 * choice.weight.numel() - choice.nbytes for choice in choices)
    shrinks = saving > 0 and all(choice.weight.numel() for choice in choices)
    return _SMALL if choices and not shrinks else choices


def checked_patterns(skip: Iterable[str]) -> list[str]:
    is_collection = isinstance(skip, Iterable) and not isinstance(skip, str)
    patterns = list(skip) if is_collection else []
    if not (is_collection and all(isinstance(pattern, str) for pattern in patterns)):
        raise TypeError(f"skip must be a list of names or patterns, but got {skip!r}")
    return patterns


def reasons_not_frozen(model: Module) -> dict[str, str | None]:
    return {name: _why_not_frozen(module) for name, module in model.named_modules()}


def choose_among(
    model: Module, weights: str, skip: Sequence[str], reasons: dict[str, str | None]
) -> dict[int, Choice]:
    """Chooses among the layers that have no reason yet, and gives one to those that it leaves.

    The choices are keyed by the ids of their weights.
    """
    holders = _Holders(model, skip)
    chosen: dict[int, Choice] = {}
    for name, module in model.named_modules():
        if reasons[name] is None:
            found = _choose(name + "." * bool(name), module, WEIGHT_FORMATS[weights], holders)
            if isinstance(found, str):
                reasons[name] = found
                continue
            for choice in found:
                chosen.setdefault(id(choice.weight), choice)
    return chosen


def choose(model: Module, weights: str, skip: Sequence[str]) -> dict[str, Choice]:
    """Returns how `freeze` would quantise a model, by each name of each weight."""
    chosen = choose_among(model, weights, skip, reasons_not_frozen(model))
    named = model.named_parameters(remove_duplicate=False)
    return {name: chosen[id(weight)] for name, weight in named if id(weight) in chosen}
