"""Finds the layers that are being trained beside a model's own, which have to stay in float."""

import torch
from torch.nn import Module, Parameter

# The attributes in which PEFT's wrappers keep what they wrap.
_WRAPPED = "base_model", "model", "base_layer", "original_module"
# Matrices that need gradients count as adapters while they are under this share of all.
_MOST_TRAINED = 0.25
# Set on an adapter, which would no longer be a minority of the floats once the rest is quantised.
_MARK = "_opforge_is_adapter"


def _is_from_peft(module: Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _base_modules(module: Module) -> set[Module]:
    """Returns the modules that can be reached without entering one of PEFT's additions."""
    found = {module}
    is_wrapper = _is_from_peft(module)
    for name, child in module.named_children():
        if not is_wrapper or name in _WRAPPED or _is_from_peft(child):
            found |= _base_modules(child)
    return found


def _trained_minority(model: Module) -> set[Module]:
    """Returns the layers that need gradients, if nearly all others were told not to.

    Embeddings do not count, since large ones are often fixed in models that have no adapter.
    """
    matrices = [
        (module, weight)
        for module in model.modules()
        for weight in module.parameters(recurse=False)
        if type(weight) is Parameter and weight.dim() > 1
        if not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
    ]
    trained = [(module, weight) for module, weight in matrices if weight.requires_grad]
    total = sum(weight.numel() for _, weight in matrices)
    is_minority = sum(weight.numel() for _, weight in trained) < _MOST_TRAINED * total
    return {module for module, _ in trained} if is_minority else set()


def find(model: Module) -> set[Module]:
    """Returns what PEFT added, the few layers that need gradients, and those that are marked."""
    modules = set(model.modules())
    marked = {module for module in modules if _MARK in vars(module)}
    return (modules - _base_modules(model)) | _trained_minority(model) | marked


def mark(module: Module) -> None:
    vars(module)[_MARK] = True
