"""A recording of the operators that a function called, and how two become one with open sizes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..compile import tracing
from ..dispatch.planning import Declined
from ..program.records import leaves

INPUT = "input"  # the target of a call whose argument is the key of one of the caller's tensors
CONSTANT = "constant"  # the target of a call whose argument is a tensor's values, as nested lists

_VARIES = "its Python code does not run the same operators at every step and length"


class Result(NamedTuple):
    """Stands for what the call with this number returned."""

    number: int


class Geometry(NamedTuple):
    """How a tensor lies. The offset counts from the first element of the memory's first owner."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype


class Call(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # a `Geometry`, or a sequence of them


class Recording(NamedTuple):
    """A functional list of calls. Only those that end it may write, each to a whole input."""

    calls: list[Call]
    outputs: list[Result]
    conditions: list[tuple[Result, bool]]  # the truth values that Python read, and acted on

    @property
    def inputs(self) -> list[Any]:
        """Returns the keys of the tensors that it uses, in the order of its program's inputs."""
        return [call.args[0] for call in self.calls if call.target is INPUT]


class OpenSize(NamedTuple):
    """The product of a number and of some terms, each of which is a symbol plus a constant."""

    factor: int
    terms: tuple[tuple[int, int], ...]

    def at(self, symbols: Sequence[Any]) -> Any:
        return self.factor * math.prod(symbols[index] + more for index, more in self.terms)


def _products(symbols: int) -> Iterator[OpenSize]:
    """Yields each product of distinct symbols. A symbol may be one larger, as a sink makes it."""
    for additions in itertools.product((None, 0, 1), repeat=symbols):
        terms = [(index, more) for index, more in enumerate(additions) if more is not None]
        yield OpenSize(1, tuple(terms))


class _Merger:
    """Merges values from two recordings, which were made with these values of the symbols."""

    def __init__(self, first: Sequence[int], second: Sequence[int]) -> None:
        self._products = [(size, size.at(first), size.at(second)) for size in _products(len(first))]

    def _size(self, first: int, second: int) -> OpenSize:
        for size, one, other in self._products:
            factor, rest = divmod(first, one)
            if factor > 0 and not rest and second == factor * other:
                return size._replace(factor=factor)
        raise Declined(_VARIES)

    def value(self, first: Any, second: Any) -> Any:
        kind = type(first)
        if kind is not type(second):
            raise Declined(_VARIES)
        if first == second or (kind is float and math.isnan(first) and math.isnan(second)):
            return first
        if kind is int:
            return self._size(first, second)
        if kind is dict and first.keys() == second.keys():
            return {name: self.value(first[name], second[name]) for name in first}
        if kind in (tuple, list, Geometry) and len(first) == len(second):
            return getattr(kind, "_make", kind)(map(self.value, first, second))
        raise Declined(_VARIES)

    def call(self, first: Call, second: Call) -> Call:
        if first == second:
            return first
        try:
            merged = Call(*map(self.value, first, second))
            _check_only_sizes_are_open(merged)
        except Declined:
            raise Declined(
                f"its call of {first.target} varies with the step or the length"
            ) from None
        return merged


def _check_only_sizes_are_open(call: Call) -> None:
    """Declines arithmetic with a symbol, by which a model would take a capacity for a length."""
    target = call.target
    may_be_open = tracing.size_parameters(target) if isinstance(target, tracing.Overload) else []
    named = tracing.by_name(target, call.args, call.kwargs) if may_be_open else {"": call.args}
    for name, value in named.items():
        if name not in may_be_open and OpenSize in map(type, leaves(value, OpenSize)):
            raise Declined(_VARIES)


def generalised(
    first: Recording, second: Recording, symbols: tuple[Sequence[int], Sequence[int]]
) -> Recording:
    """Returns one recording for all values of some symbols, given those of two recordings.

    It raises `Declined` if they differ in anything but sizes that are in proportion to the symbols.
    """
    if len(first.calls) != len(second.calls) or first[1:] != second[1:]:
        raise Declined(_VARIES)
    return first._replace(calls=list(map(_Merger(*symbols).call, first.calls, second.calls)))
