"""The run-time parameters of a kernel or a routine, and how they are passed as flat words.

A parameter's annotation says what it takes:

    Int, int, Float       a scalar
    Pointer, Address      a tensor from a planner, or a pointer from traced code; either may be None
    Sequence[Address]     any number of those, as `*pointers` is
    a NamedTuple          a record whose fields are any of these

The dtypes of the pointers select a specialisation. Those of a sequence are listed as one tuple.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

from .pointers import Pointer
from .values import ADDRESS, FLOAT32, INT64, Float, Int, Operand, Type, Value

# A field of a record that holds a tensor in the planner, and a `Pointer` in the kernel.
Address: TypeAlias = Annotated[Any, ADDRESS]

Dtypes = tuple[Any, ...]

_POINTERS = Sequence[Address]
_WORD_TYPES: dict[Any, Type] = {
    Int: INT64,
    int: INT64,
    Value: INT64,
    Operand: INT64,
    Float: FLOAT32,
    Address: ADDRESS,
    Pointer: ADDRESS,
    Pointer | None: ADDRESS,
}


class _Record(NamedTuple):
    kind: Any
    fields: list[Any]
    has_only_scalars: bool


def _parsed(annotation: Any) -> Any:
    """Returns the LLVM type of one word, `_POINTERS`, or a record of these."""
    if annotation == _POINTERS:
        return _POINTERS
    if annotation in _WORD_TYPES:
        return _WORD_TYPES[annotation]
    fields = [*map(_parsed, annotation.__annotations__.values())]
    return _Record(annotation, fields, all(field in (INT64, FLOAT32) for field in fields))


def _leaves(parameters: Sequence[Any]) -> Iterator[Any]:
    for parameter in parameters:
        yield from _leaves(parameter.fields) if type(parameter) is _Record else [parameter]


def flat_dtypes(dtypes: Dtypes) -> list[Any]:
    """Returns the dtype of each pointer, in the order in which the pointers are passed."""
    return [dtype for entry in dtypes for dtype in (entry if type(entry) is tuple else [entry])]


class Signature:
    def __init__(self, body: Callable[..., Any], skipped: int) -> None:
        """Reads the positional parameters of `body`, other than the first `skipped`."""
        code = body.__code__
        names = code.co_varnames[skipped : code.co_argcount]
        self._name = body.__name__
        self._parameters = [_parsed(body.__annotations__[name]) for name in names]
        self._is_variadic = bool(code.co_flags & inspect.CO_VARARGS)
        self.scalar_types = [leaf for leaf in _leaves(self._parameters) if leaf in (INT64, FLOAT32)]

    def flatten(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns the dtypes, the pointers and the scalars among the arguments."""
        parameters = self._parameters
        if self._is_variadic:
            parameters = parameters + [ADDRESS] * (len(arguments) - len(parameters))
        if len(arguments) != len(parameters):
            raise TypeError(f"{self._name} takes {len(parameters)} arguments, not {len(arguments)}")
        dtypes: list[Any] = []
        pointers: list[Any] = []
        scalars: list[Any] = []
        self._collect(parameters, arguments, dtypes, pointers, scalars)
        return dtypes, pointers, scalars

    def _collect(
        self,
        parameters: Sequence[Any],
        arguments: Sequence[Any],
        dtypes: list[Any],
        pointers: list[Any],
        scalars: list[Any],
    ) -> None:
        for parameter, argument in zip(parameters, arguments, strict=True):
            if parameter is INT64 or parameter is FLOAT32:
                scalars.append(argument)
            elif parameter is ADDRESS:
                dtypes.append(None if argument is None else argument.dtype)
                pointers.append(argument)
            elif parameter is _POINTERS:
                dtypes.append(tuple(None if own is None else own.dtype for own in argument))
                pointers += argument
            elif type(argument) is not parameter.kind:
                wanted, given = parameter.kind.__name__, type(argument).__name__
                raise TypeError(f"{self._name} takes a {wanted}, but got a {given}")
            elif parameter.has_only_scalars:
                scalars += argument
            else:
                self._collect(parameter.fields, argument, dtypes, pointers, scalars)

    def rebuild(
        self, dtypes: Dtypes, addresses: Iterator[Any], scalars: Iterator[Any]
    ) -> list[Any]:
        """Returns the body's arguments, given an LLVM value for each pointer and each scalar."""
        entries = iter(dtypes)

        def pointers(entry: Any) -> Any:
            if type(entry) is tuple:
                return tuple(map(pointers, entry))
            address = next(addresses)
            return entry and Pointer(address, entry)

        def argument(parameter: Any) -> Any:
            if type(parameter) is _Record:
                return parameter.kind(*map(argument, parameter.fields))
            if parameter is ADDRESS or parameter is _POINTERS:
                return pointers(next(entries))
            return Value(next(scalars))

        return [*map(argument, self._parameters), *map(pointers, entries)]
