"""The parts of a program: views of its buffers, steps, calls of PyTorch, symbols and guards."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..runtime import internals
from ..spec.formulas import Formula
from .expressions import Size, SizeExpression

FORMULA = "formula"  # the operator of a step whose kernel is generated


class BufferView(NamedTuple):
    """Part of a buffer. The offset counts elements from the buffer's first."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0


# A kernel sets this int64 if an index is out of range. It belongs to no buffer.
FAILED = BufferView(-1, torch.int64, (), ())


class Held(NamedTuple):
    """A buffer that is no ordinary CPU tensor, and that only PyTorch gets to see."""

    buffer: int


class Alias(NamedTuple):
    """An output that is a view. It is a tensor object of its own, as in eager mode."""

    view: BufferView
    is_detached: bool  # whether autograd must not take it for a view


class TorchCall(NamedTuple):
    """A call that goes through PyTorch's dispatcher."""

    name: str  # what `explain()` calls it
    reason: str  # why it is no step
    # A name such as "aten::sum.dim_IntList". What has none, such as the higher-order `torch.cond`,
    # is the function itself, and then the program cannot be saved.
    operator: str | Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # whole buffers, nested as what the operator returns is
    writes: tuple[int, ...] = ()  # as in a `Step`
    undo: "TorchCall | None" = None


class Step(NamedTuple):
    """A call of one of our operators' bodies, which becomes a plan once the sizes are known.

    The arguments of a `FORMULA` are the formula, its table, `FAILED` and the operands that it
    reads. The table says how each operand lies, so their views and its results have no axes.
    """

    name: str  # what `explain()` calls it
    operator: str  # a key of `dispatch.operators.OPERATORS`, or `FORMULA`
    args: tuple[Any, ...]  # constants, sizes and views
    results: tuple[BufferView | None, ...]  # where each goes, or None if it is not needed
    writes: tuple[int, ...] = ()  # the buffers that already held values, and that it changes
    undo: TorchCall | None = None  # puts those values back if later work fails

    @property
    def views(self) -> list[Any]:
        """Returns its views in the order of its plan's slots."""
        return references((self.args, self.results))

    @property
    def may_fail(self) -> bool:
        """Returns whether it checks indices."""
        if self.operator == FORMULA:
            return any(term.operator == "offset" for term in self.args[0].terms)
        return FAILED in self.views


Work = Step | TorchCall


class Measure(NamedTuple):
    """A number that a call's inputs show."""

    input: int
    kind: str = "value"  # for an input that is a number, or "size", "stride" or "storage_offset"
    axis: int | None = None

    def of(self, inputs: Any) -> Any:
        value = inputs[self.input]
        if self.kind == "value":
            return value
        if self.kind == "storage_offset":
            return value.storage_offset()
        return value.size(self.axis) if self.kind == "size" else value.stride(self.axis)

    def __str__(self) -> str:
        axis = "" if self.axis is None else self.axis
        return f"%{self.input}" + ("" if self.kind == "value" else f".{self.kind}({axis})")


class Symbol(NamedTuple):
    """A number that may differ from call to call."""

    source: Measure
    example: Any  # a typical value, by which lifetimes are decided


class Guard(NamedTuple):
    """A fact that the program relies on, beside the layouts of its inputs."""

    subject: Measure | SizeExpression
    expected: Size = True

    def __str__(self) -> str:
        return str(self.subject) + ("" if self.expected is True else f" == {self.expected}")


def mapped(function: Callable[[Any], Any], nested: Any, leaf: Any = ()) -> Any:
    """Applies a function to all that is in lists, tuples and dictionaries, or is a `leaf`."""
    if isinstance(nested, leaf) or not isinstance(nested, list | tuple | dict):
        return function(nested)
    if isinstance(nested, dict):
        return {key: mapped(function, part, leaf) for key, part in nested.items()}
    parts = [mapped(function, part, leaf) for part in nested]
    return parts if isinstance(nested, list) else getattr(nested, "_make", tuple)(parts)


def leaves(nested: Any, leaf: Any = (BufferView, Held, Formula)) -> list[Any]:
    """Returns all that is in lists, tuples and dictionaries, or is a `leaf`."""
    found: list[Any] = []
    mapped(found.append, nested, leaf)
    return found


def references(nested: Any) -> list[BufferView | Held]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, BufferView | Held)]


def torch_operator(name: str) -> Any:
    """Returns the overload in `torch.ops` that has this name, or None."""
    namespace, _, short_name = name.partition("::")
    try:
        found = internals.find_overload(getattr(torch.ops, namespace), short_name)
    except AttributeError:
        return None
    return found if isinstance(found, type(torch.ops.aten.alias.default)) else None
