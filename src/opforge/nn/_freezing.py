"""`freeze`: which layers it takes, which weights it quantises, and why it leaves the others."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import ParametrizationList

from ..dispatch import explaining
from ..dispatch.checks import FLOATS
from ..runtime import internals, memory
from ..spec.quantised import BITS, BLOCK, PANEL_ROWS, Format
from . import _adapters, _frozen, _modules, _state_dicts
from ._quantised import Quantised, become, extent

Model = TypeVar("Model", bound=Module)

_OTHER_KIND = "freeze has no kernel for this kind of layer"
_SUBCLASS = "it is a subclass, which may use its weights in its own way"
_REPLACED = "something has replaced its forward"
_COMPUTED = "a hook or a parametrization computes its weights"
_NOT_FLOATS = "its weights are not plain floating-point tensors"
_SMALL = "its weights are too small to shrink"
_NARROW = "it is grouped, or its channels do not suit the kernels in 8 bits"
_WRITTEN = "max_norm rewrites its weights"
_PROJECTED = "an LSTM with projections has no kernel"
_ADAPTER = "it is an adapter, or one of the few layers that are being trained"
_SHARED = "its weights share memory with another tensor"

# Their forward is stock's even when they are frozen, but they may have quantised weights.
_UNCHANGED = torch.nn.Embedding, _modules.GRU, _modules.GRUCell, internals.OUTPUT_PROJECTION


def _matrices(module: Module) -> dict[str, Tensor]:
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return {
        name: each
        for name, each in own
        if not torch.nn.parameter.is_lazy(each) and each.dim() > 1 and "bias" not in name
    }


def _why_not_frozen(module: Module) -> str | None:
    if _frozen.is_frozen(module) or type(module) in _UNCHANGED:
        return None
    if isinstance(module, ParametrizationList):
        return _COMPUTED
    if not _frozen.stand_in(module):
        return _SUBCLASS if isinstance(module, (*_frozen.KINDS, *_UNCHANGED)) else _OTHER_KIND
    if getattr(module, "proj_size", 0):
        return _PROJECTED
    return None if _frozen.has_original_forward(module) else _REPLACED


class _Choice(NamedTuple):
    name: str
    weight: Tensor
    bits: int
    is_turned: bool

    @property
    def form(self) -> Format:
        rows, depth, *window = self.weight.shape[:: -1 if self.is_turned else 1]
        return Format(rows * math.prod(window), depth, self.bits)


def _overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """Returns the ids of the tensors whose range of addresses meets another's."""
    spans = sorted(
        (tensor.data_ptr(), tensor.data_ptr() + extent(tensor) * tensor.itemsize, id(tensor))
        for tensor in tensors
        if type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
        if not (tensor.is_meta or tensor.is_nested) and tensor.numel()
    )
    found: set[int] = set()
    furthest_end = furthest_id = 0
    for start, end, tensor_id in spans:
        if start < furthest_end:
            found |= {tensor_id, furthest_id}
        if end > furthest_end:
            furthest_end, furthest_id = end, tensor_id
    return found


class _Holders:
    """Which modules hold each tensor, which are adapters, and which tensors share memory."""

    def __init__(self, model: Module) -> None:
        self.modules: dict[int, list[Module]] = defaultdict(list)
        tensors = {}
        for module in model.modules():
            for tensor in *module.parameters(recurse=False), *module.buffers(recurse=False):
                self.modules[id(tensor)].append(module)
                tensors[id(tensor)] = tensor
        self.adapters = _adapters.find(model)
        self.overlapping = _overlapping(tensors.values())


def _is_dense_float(weight: Tensor) -> bool:
    return weight.dtype in FLOATS and weight.layout is torch.strided


def _suits_8_bits(layer: Any) -> bool:
    """Each tap takes whole blocks of channels, and its weights have to begin a panel."""
    fills_panels = layer.out_channels % PANEL_ROWS == 0 or math.prod(layer.kernel_size) == 1
    return layer.groups == 1 and layer.in_channels >= BLOCK and fills_panels


def _choose(prefix: str, module: Module, bits: int, holders: _Holders) -> list[_Choice] | str:
    """A layer's matrices are quantised together, or there is a reason why none is."""
    matrices, choices = _matrices(module), []
    if any(isinstance(each, Tensor) and each.dim() > 1 for each in vars(module).values()):
        return _COMPUTED
    for name, weight in matrices.items():
        sharers = holders.modules[id(weight)]
        is_looked_up = any(isinstance(each, torch.nn.Embedding) for each in sharers)
        is_window = isinstance(module, _frozen.CONVOLUTIONS)
        own_bits = 8 if is_looked_up or is_window else bits
        choice = _Choice(prefix + name, weight, own_bits, _frozen.is_conv1d(module))
        if type(weight) is Quantised:
            if weight.form.bits != choice.bits:
                raise ValueError(f"{choice.name} is already quantised to int{weight.form.bits}")
        elif type(weight) is not Parameter or not _is_dense_float(weight):
            return _NOT_FLOATS
        elif not holders.adapters.isdisjoint(sharers):
            return _ADAPTER
        elif is_window and not _suits_8_bits(module):
            return _NARROW
        elif weight.dim() != 2 and not is_window:
            return _NOT_FLOATS
        elif any(getattr(each, "max_norm", None) is not None for each in sharers):
            return _WRITTEN
        elif id(weight) in holders.overlapping:
            return _SHARED
        elif not weight.is_meta and not weight.isfinite().all():
            raise ValueError(
                f"{choice.name} cannot be quantised: it has values that are not finite"
            )
        else:
            choices.append(choice)
    # By the size in float32, so that a state dict fits the same model in any dtype.
    saving = sum(4 * each.weight.numel() - each.form.nbytes for each in choices)
    return (
        _SMALL
        if choices and (saving <= 0 or not all(each.weight.numel() for each in choices))
        else choices
    )


def _quantised(choice: _Choice) -> Quantised:
    try:
        return Quantised.of(*choice[1:])
    except ValueError as error:
        raise ValueError(f"{choice.name} cannot be quantised: {error}") from None


def _quantise(model: Module, bits: int, reasons: dict[str, str | None]) -> None:
    """Adds to `reasons`. Nothing is changed until every weight has its bytes."""
    holders, chosen = _Holders(model), dict[int, _Choice]()
    for name, module in model.named_modules():
        if reasons[name] is None:
            found = _choose(name + "." * bool(name), module, bits, holders)
            if isinstance(found, str):
                reasons[name] = found
                continue
            for choice in found:
                chosen.setdefault(id(choice.weight), choice)
    ready = [(each.weight, _quantised(each)) for each in chosen.values()]
    for weight, quantised in ready:
        become(weight, quantised)
    for name, module in model.named_modules():
        if is_adapter := reasons[name] is _ADAPTER:
            _adapters.mark(module)
        # An adapter may be given a state dict in which it was quantised.
        if is_adapter or Quantised in map(type, module.parameters(recurse=False)):
            _state_dicts.attach(module)
    memory.return_to_system()


def _report(name: str, module: Module, reason: str | None) -> None:
    matrices = _matrices(module).values()
    bits = {each.form.bits for each in matrices if type(each) is Quantised}
    label = f"freeze {name or 'the model'} ({type(module).__name__})"
    if bits:
        explaining.record(label, "cpu", f"its weights are int{max(bits)}")
    elif matrices and (reason or _frozen.is_frozen(module)):
        explaining.record(
            label, "torch" if reason else "cpu", reason or "it reads its weights in place"
        )


def freeze(model: Model, weights: str | None = None) -> Model:
    """Puts `model` in eval mode, and its layers on our kernels.

    By default the layers keep their parameters, which may be changed afterwards in any way. With
    `weights="int8"` or `"int4"`, their matrices and the embeddings are quantised in place. Under
    `explain()`, it records what became of each layer.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    if weights not in (None, *BITS):
        raise ValueError(f'weights must be None, "int8" or "int4", but got {weights!r}')
    modules = dict(model.named_modules())
    reasons = {name: _why_not_frozen(module) for name, module in modules.items()}
    frozen = [module for name, module in modules.items() if reasons[name] is None]
    if weights:
        _quantise(model, BITS[weights], reasons)
    for module in frozen:
        # A quantised matrix takes its own product over, and every wrapper costs Dynamo guards.
        is_served = type(_matrices(module).get("weight")) is Quantised
        if (stand_in := _frozen.stand_in(module)) and not is_served:
            stand_in(module).attach()
    for name, module in modules.items() if explaining.recorders else ():
        _report(name, module, reasons[name])
    return model.eval()
