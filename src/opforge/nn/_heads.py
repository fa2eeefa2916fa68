"""Finds the small linear layers that make a model's decisions, which stay in float.

A classifier's head is what people train on top of a model, and a router's rounding would send
tokens to other experts. Quantising either would save next to nothing.
"""

from collections import Counter
from collections.abc import Iterator

from torch.nn import Linear, Module, ModuleDict, ModuleList
from torch.nn.parameter import is_lazy

from . import _experts

# With more outputs, as a language model's head has, it would take much of the time of a token.
_MOST_OUTPUTS = 1024
_MOST_SHARE = 0.05  # of the model's parameters, for all heads together


def _heads(layers: list[Linear], total: int) -> Iterator[Linear]:
    """Yields the smallest layers whose shape is unique, and whose result no layer could take."""
    shapes = Counter((layer.out_features, layer.in_features) for layer in layers)
    widths = {layer.in_features for layer in layers}
    room = _MOST_SHARE * total
    for layer in sorted(layers, key=lambda layer: layer.out_features * layer.in_features):
        outputs, inputs = layer.out_features, layer.in_features
        if outputs <= _MOST_OUTPUTS and outputs not in widths and shapes[outputs, inputs] == 1:
            room -= outputs * inputs
            if room >= 0:
                yield layer


def _count_experts(module: Module) -> int | None:
    """Returns the size of its stacks, or its length if it is a list of modules of one kind."""
    if isinstance(module, ModuleList | ModuleDict):
        return len(module) if len({*map(type, module.children())}) == 1 else None
    return next(map(len, _experts.stacks_of(module).values()), None)


def _routers(block: Module) -> Iterator[Linear]:
    """Yields the layers beside a block's experts that have an output for each of them."""
    counts = {child: _count_experts(child) for child in block.children()}
    if sizes := set(counts.values()) - {None}:
        for child, count in counts.items():
            for layer in () if count else (child, *child.children()):
                if isinstance(layer, Linear) and layer.out_features in sizes:
                    yield layer


def find(model: Module, adapters: set[Module]) -> set[Module]:
    """Returns the heads and the routers. The answer does not depend on the model's adapters."""
    modules = [module for module in model.modules() if module not in adapters]
    routers = {layer for module in modules for layer in _routers(module)}
    layers = [module for module in modules if isinstance(module, Linear) and module not in routers]
    weights = {id(weight): weight for module in modules for weight in module.parameters(False)}
    total = sum(weight.numel() for weight in weights.values() if not is_lazy(weight))
    return routers | set(_heads(layers, total))
