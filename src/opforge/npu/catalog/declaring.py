"""Declares an operator of the device: a schema above a formula. All else follows from those two.

- The formula's parameters are the arguments that we support. Any other must keep its default,
  unless it is `ignored`.
- `Annotated[Tensor, dtypes, *shapes]` and `Literal[...]` are checked before the formula runs. A
  shape is such as "... T H" or "1 N", and a name has one size throughout a call.
- The formula runs on CPU tensors that share the arguments' memory, and its results have no
  derivative. On a tracer's tensors it is the fake kernel, so it may read values only where
  `has_values`. One that `is_composite` runs on the device's tensors instead, and so gets the
  derivatives of the operators that it calls.
- The first paragraph of its docstring is its row in docs/npu-operators.md.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import torch
from torch import Tensor

from ...dispatch.checks import FLOATS, INDICES, ArgumentError, has_memory
from ...dispatch.declaring import declare
from ...dispatch.operators import OPERATORS
from ..bindings import _internals

Formula = TypeVar("Formula", bound=Callable[..., Any])

FLOAT, INDEX = FLOATS, INDICES
INT8 = (torch.int8,)
CODES = torch.int8, torch.int32  # an int32 holds eight codes of 4 bits
MASK = torch.bool, torch.int8, torch.uint8
ANY = ()


def _matched_sizes(shape: str, tensor: Tensor, sizes: dict[str, int]) -> dict[str, int] | None:
    """Returns the `sizes` with those that this tensor adds, or None if it does not fit."""
    axes = shape.removeprefix("...").split()
    sizes = sizes.copy()
    if len(axes) > tensor.dim() or (len(axes) < tensor.dim() and not shape.startswith("...")):
        return None
    for axis, size in zip(axes, tensor.shape[tensor.dim() - len(axes) :], strict=True):
        if size != (int(axis) if axis.isdigit() else sizes.setdefault(axis, size)):
            return None
    return sizes


def check_tensor(
    name: str, tensor: Tensor, sizes: dict[str, int], dtypes: Sequence[torch.dtype], *shapes: str
) -> None:
    """Raises unless it has one of the dtypes and shapes, and adds its axes' names to `sizes`."""
    has_memory(name, tensor)
    if dtypes and tensor.dtype not in dtypes:
        raise ArgumentError(
            f"{name} must be {' or '.join(map(str, dtypes))}, but got {tensor.dtype}"
        )
    for shape in shapes or ["..."]:
        if (found := _matched_sizes(shape, tensor, sizes)) is not None:
            return sizes.update(found)
    spelled = (", ".join(str(sizes.get(axis, axis)) for axis in shape.split()) for shape in shapes)
    expected = " or ".join(f"({text})" for text in spelled)
    raise ArgumentError(f"{name} must have shape {expected}, but got {tuple(tensor.shape)}")


def require(holds: Any, name: str, rule: str, found: Any) -> None:
    """Raises "`name` must `rule`, but got `found`" unless the condition holds."""
    if not holds:
        shown = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else repr(found)
        raise ArgumentError(f"{name} must {rule}, but got {shown}")


@dataclass(frozen=True)
class CheckedFormula:
    """A formula that checks its arguments against its annotations before it runs."""

    text: str  # of the schema
    formula: Callable[..., Any]
    ignored: str  # the arguments that may have any value, with spaces between them

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The default of every argument, in order. One that is required has None."""
        return {argument.name: argument.default_value for argument in self._arguments}

    @property
    def _arguments(self) -> list[Any]:
        return _internals.parse_schema(self.text).arguments

    @cached_property
    def _hints(self) -> dict[str, Any]:
        """The annotation of each supported argument. With `**others`, all are supported."""
        found = inspect.signature(self.formula).parameters
        rest = dict.fromkeys(self.defaults if "others" in found else ())
        return rest | {
            name: parameter.annotation for name, parameter in found.items() if name != "others"
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs
        sizes: dict[str, int] = {}
        for name, value in given.items():
            hint = self._hints.get(name)
            if name not in self._hints and name not in self.ignored.split():
                default = self.defaults[name]
                is_default = not isinstance(value, Tensor) and (value == default or value == [])
                require(
                    is_default, name, f"be {default!r}, since opforge supports nothing else", value
                )
            elif get_origin(hint) is Literal:
                require(value in get_args(hint), name, f"be one of {get_args(hint)}", value)
            elif get_origin(hint) is Annotated and value is not None:
                check_tensor(name, value, sizes, *get_args(hint)[1:])
        return self.formula(**{name: given[name] for name in self._hints if name in given})

    def row(self) -> str:
        """Returns the operator's row in docs/npu-operators.md."""
        meaning = " ".join((inspect.getdoc(self.formula) or "").partition("\n\n")[0].split())
        optional = [argument.name for argument in self._arguments if argument.has_default_value()]
        taken = ", ".join(f"`{option}`" for option in optional if option in self._hints)
        if "others" in inspect.signature(self.formula).parameters:
            taken = "Those of the main operator"
        ignored = ", ".join(f"`{option}`" for option in self.ignored.split())
        name = self.text.partition("(")[0]
        return f"| `{name}` | {meaning} | {taken} | {ignored} |"


def device_operator(
    schema: str, *, namespace: str = "npu", is_composite: bool = False, ignored: str = ""
) -> Callable[[Formula], Formula]:
    """Returns a decorator that declares the operator, and leaves the formula as it is."""

    def add(formula: Formula) -> Formula:
        text = " ".join(schema.split())
        checked = CheckedFormula(text, formula, ignored)
        declare(f"{namespace}::{text}", is_composite=is_composite)(checked)
        return formula

    return add


def catalog() -> list[CheckedFormula]:
    """Returns the formulas of all these operators, in the order of their declarations."""
    functions = (operator.function for operator in OPERATORS.values())
    return [function for function in functions if isinstance(function, CheckedFormula)]
