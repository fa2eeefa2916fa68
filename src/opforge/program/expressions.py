"""Sizes that are known only in a call, as expressions of the program's symbols."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

_INFIX: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda *conditions: all(conditions),
    "or": lambda *conditions: any(conditions),
}
_FROM_MATH = "floor ceil trunc sqrt log2 sin cos tan sinh cosh tanh asin acos atan"
FUNCTIONS = _INFIX | {
    **{function.__name__: function for function in (min, max, abs, round, float)},
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "not": operator.not_,
    "where": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}
_SYMBOL = "symbol"

# Each function of a size, with the names of the classes that SymPy and PyTorch have for it.
_CLASSES = {
    "+": "Add",
    "*": "Mul",
    "/": "IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "Pow PowByNatural FloatPow",
    "&": "BitwiseFn_bitwise_and",
    "|": "BitwiseFn_bitwise_or",
    "^": "BitwiseFn_bitwise_xor",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "==": "Equality",
    "!=": "Unequality",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "min": "Min",
    "max": "Max",
    "abs": "Abs",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "TruncToInt",
    "round": "RoundToInt RoundDecimal",
    "float": "ToFloat",
    "where": "Where",
}
CLASS_FUNCTIONS = {name: function for function, names in _CLASSES.items() for name in names.split()}
CLASS_FUNCTIONS |= {f"OpaqueUnaryFn_{function}": function for function in FUNCTIONS}


class SizeExpression:
    """One of `FUNCTIONS` applied to sizes, or a symbol. Two are equal if they print alike."""

    __slots__ = "_text", "function", "operands"

    def __init__(self, function: str, *operands: "Size") -> None:
        self.function = function
        self.operands = operands
        if function == _SYMBOL:
            self._text = f"s{operands[0]:d}"
        elif function in _INFIX:
            self._text = f" {function} ".join(map(_bracketed, operands))
        elif function in FUNCTIONS:
            self._text = f"{function}({', '.join(map(repr, operands))})"
        else:
            raise ValueError(f"a size has the unknown function {function!r}")

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return type(other) is SizeExpression and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


Size = Any  # a number or a `SizeExpression`


def _bracketed(size: Size) -> str:
    is_infix = type(size) is SizeExpression and size.function in _INFIX
    return f"({size!r})" if is_infix else repr(size)


def symbol(number: int) -> SizeExpression:
    return SizeExpression(_SYMBOL, number)


def product(factors: Iterable[Size]) -> Size:
    """Returns the product of integer sizes, in a form that does not depend on their order."""
    factors = list(factors)
    symbolic = sorted((factor for factor in factors if type(factor) is SizeExpression), key=repr)
    number = math.prod(factor for factor in factors if type(factor) is not SizeExpression)
    return SizeExpression("*", number, *symbolic) if symbolic else number


def evaluate(size: Size, symbols: Sequence[Any]) -> Any:
    """Returns the value of one size. `SizeTable` is the faster for many."""
    if type(size) is not SizeExpression:
        return size
    if size.function == _SYMBOL:
        return symbols[size.operands[0]]
    return FUNCTIONS[size.function](*[evaluate(operand, symbols) for operand in size.operands])


Values = Sequence[Any]  # what `SizeTable.evaluate` returns
Getter = Callable[[Sequence[Any]], tuple[Any, ...]]


def tuple_getter(indices: Sequence[int]) -> Getter:
    """Returns an `operator.itemgetter` that gives a tuple for any number of indices."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda items: tuple([items[index] for index in indices])


class SizeTable:
    """Numbers the sizes that a program needs, and computes each of them once for a call."""

    def __init__(self, symbols: int) -> None:
        self._indices: dict[Hashable, int] = {symbol(number): number for number in range(symbols)}
        self._constants: list[Any] = []  # for each size after the symbols, or None
        self._operations: list[tuple[int, Callable[..., Any], Getter]] = []

    def index(self, size: Size) -> int:
        """Returns where the values will have this size."""
        is_constant = type(size) is not SizeExpression
        key = repr(size) if is_constant else size  # which tells 1 from 1.0
        if key not in self._indices:
            if not is_constant:
                operands = tuple_getter([self.index(operand) for operand in size.operands])
                self._operations.append((len(self._indices), FUNCTIONS[size.function], operands))
            self._constants.append(size if is_constant else None)
            self._indices[key] = len(self._indices)
        return self._indices[key]

    def getter(self, sizes: Sequence[Size]) -> Getter:
        """Returns a function from the values to these sizes."""
        if any(type(size) is SizeExpression for size in sizes):
            return tuple_getter([self.index(size) for size in sizes])
        constants = tuple(sizes)
        return lambda _: constants

    def evaluate(self, symbols: Sequence[Any]) -> Values:
        values = [*symbols, *self._constants]
        for index, function, operands in self._operations:
            values[index] = function(*operands(values))
        return values
