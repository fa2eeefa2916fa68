"""Finds the blocks that a model repeats."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator

from torch.nn import Module, Sequential


def kind_of(block: Module) -> Hashable:
    """Returns the classes and the shapes within a module, which blocks of one kind share."""
    classes = [(name, type(module)) for name, module in block.named_modules()]
    return *classes, *((name, weight.shape) for name, weight in block.named_parameters())


def _could_be_block(module: Module) -> bool:
    """Returns whether it has a forward, and layers with weights. One layer alone gains nothing."""
    has_layers = any(any(True for _ in child.parameters()) for child in module.children())
    return has_layers and type(module).forward is not Module.forward


def _family(block: Module) -> object:
    """Returns its class. A `Sequential` could be anything, so its contents count too."""
    return kind_of(block) if type(block) is Sequential else type(block)


def _repeated_families(parent: Module) -> set[object]:
    """Returns those of the children that are of one kind, and whose names differ by a number."""
    children = [(name, child) for name, child in parent.named_children() if _could_be_block(child)]
    keys = {child: (re.sub(r"\d+", "", name), kind_of(child)) for name, child in children}
    counts = Counter(keys.values())
    return {_family(child) for child, key in keys.items() if counts[key] > 1}


def repeated_blocks(model: Module) -> list[Module]:
    """Returns the outermost modules of the families that are repeated anywhere in the model.

    So they include a first block that differs a little from the rest, as T5's and ResNet's do.
    """
    families = set().union(*map(_repeated_families, model.modules()))

    def within(parent: Module) -> Iterator[Module]:
        for child in parent.children():
            yield from [child] if _family(child) in families else within(child)

    return list(dict.fromkeys(within(model)))
