"""Says whether the parts of transformers that we stand in for are still its own."""

from collections.abc import Iterable
from typing import Any

from transformers.generation import GenerationMixin


def is_original(function: Any) -> bool:
    """Returns whether transformers wrote it. A wrapper can copy a name, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.")


def has_general_methods(model: Any, names: Iterable[str]) -> bool:
    """Returns whether a model has these methods as all models do, with no override and no patch."""
    for name in names:
        general = getattr(GenerationMixin, name, None)
        own = getattr(model, name, None)
        if getattr(own, "__func__", own) is not general or not is_original(general):
            return False
    return True


def has_original_methods(kind: type) -> bool:
    """Returns whether nobody has patched one of transformers' classes, or a base of it."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith("transformers."))
    return all(
        is_original(value) for base in bases for value in vars(base).values() if callable(value)
    )
