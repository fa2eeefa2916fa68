"""Finds the output layers that score a vocabulary, which stay in 8 bits as embeddings do.

Only shapes are consulted, so a model on the `meta` device gets the same answer.
"""

from collections import Counter

from torch.nn import Embedding, Linear, Module

from . import _adapters

# A head and its embedding may differ by this share of their rows, for padding and special tokens.
_MOST_DIFFERENCE = 1 / 64
_MARK = "_opforge_takes_any_format"


def find_heads(model: Module, adapters: set[Module]) -> set[Module]:
    """Returns the linear layers that have an output for each row of an embedding.

    Each needs an embedding of its own. That rules out a layer which every block repeats, and which
    happens to be as wide as a table of positions is long.
    """
    modules = [module for module in model.modules() if module not in adapters]
    lengths = [module.num_embeddings for module in modules if isinstance(module, Embedding)]
    shapes = {
        module: (module.out_features, module.in_features)
        for module in modules
        if isinstance(module, Linear)
    }
    counts = Counter(shapes.values())

    def count_embeddings(outputs: int) -> int:
        return sum(abs(length - outputs) <= _MOST_DIFFERENCE * length for length in lengths)

    return {layer for layer, shape in shapes.items() if counts[shape] <= count_embeddings(shape[0])}


def mark_heads(model: Module) -> None:
    """Lets the heads of a model in 4 bits load any format. State dicts may have them in 4 or 8."""
    for head in find_heads(model, _adapters.find(model)):
        vars(head)[_MARK] = True


def takes_any_format(module: Module) -> bool:
    return _MARK in vars(module)
