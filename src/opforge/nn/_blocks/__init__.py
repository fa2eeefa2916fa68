"""`compile_blocks`, which traces one of each kind of a model's repeated blocks."""

from typing import TypeVar

from torch.nn import Module

from ...dispatch import explaining
from .._stand_ins import is_frozen
from .calling import CompiledBlock
from .finding import repeated_blocks

Model = TypeVar("Model", bound=Module)


def _obstacle(block: Module) -> str | None:
    if "forward" in vars(block) and not is_frozen(block):
        return "another library has replaced its forward"
    return "it has no forward" if type(block).forward is Module.forward else None


def compile_blocks(model: Model) -> Model:
    """Compiles the model's repeated blocks in place, or all of it if it has none.

    Blocks of one kind share their code, so the wait does not grow with the number of layers.
    Sizes are dynamic. Under `explain()`, it records what it has found.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    for block in repeated_blocks(model) or [model]:
        label = f"compile_blocks {type(block).__name__}"
        if reason := _obstacle(block):
            explaining.record(label, "torch", reason)
            continue
        CompiledBlock(block).attach()
        role = "the model has no repeated blocks" if block is model else "it is a repeated block"
        explaining.record(label, "cpu", role)
    return model
