"""`@kernel` and `@routine`: Python functions that run once, over traced values, to emit code.

Positional parameters are run-time values: pointers first, then scalars. The dtype of each
pointer, whether it is None, and the keyword arguments select a specialisation. Scalars may be
grouped in a NamedTuple, whose fields the caller passes one by one. A kernel that has no scalars may
end in `*pointers`.
"""

import hashlib
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache
from itertools import islice
from typing import Any

import torch
from llvmlite import ir

from ..runtime import recording, sources
from ..runtime import threads as pool
from ..runtime.plans import Code
from . import cache as disk
from . import compiler, runtime
from .failures import attempting
from .pointers import Pointer
from .targets import Target, target
from .teams import launched
from .values import (
    ADDRESS,
    FLOAT32,
    INT64,
    VOID,
    Float,
    Int,
    Value,
    builder,
    call,
    define,
    tracing,
    unify,
)

Dtypes = tuple[torch.dtype | None, ...]
Constants = tuple[tuple[str, Any], ...]

_addresses: dict[str, int] = {}
_provided: dict[str, int] = {}


@cache
def _machine_facts() -> tuple[Any, ...]:
    """All that tracing may read about this machine besides the target, such as cache sizes."""
    return sorted(torch.cpu.get_capabilities().items()), pool.runs_teams_at_once()


def provide(name: str, address: int) -> None:
    """Lets functions that are linked from now on refer to this address, by `imported(name)`."""
    _provided[name] = address


def _link_entry(symbol: str, entry: disk.Entry) -> None:
    callees = {callee: _addresses[callee] for callee in entry.callees}
    imports = runtime.addresses(target()) | _provided | callees
    _addresses[symbol] = compiler.link(entry.code, symbol, imports)


def _link_cached(symbol: str) -> bool:
    if symbol not in _addresses:
        entry = disk.read(symbol)
        if entry is None or not all(map(_link_cached, entry.callees)):
            return False
        try:
            _link_entry(symbol, entry)
        except RuntimeError:  # it is then compiled again, and replaced
            return False
    return True


def _is_group(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple)


class _Function(ABC):
    def __init__(self, body: Callable[..., Any]) -> None:
        if body.__closure__:
            raise TypeError("captured variables would escape the cache key; pass them by keyword")
        self.body = body
        positional = body.__code__.co_varnames[: body.__code__.co_argcount]
        kinds = [body.__annotations__[name] for name in positional]
        self._pointer_count = sum(kind in (Pointer, Pointer | None) for kind in kinds)
        if body.__code__.co_flags & inspect.CO_VARARGS:
            self._pointer_count = sys.maxsize
        self._scalar_kinds = [kind for kind in kinds if kind in (Int, Float) or _is_group(kind)]
        self._scalar_types = [
            field.__metadata__[0]
            for kind in self._scalar_kinds
            for field in (kind.__annotations__.values() if _is_group(kind) else [kind])
        ]
        self._symbols: dict[tuple[Target, Dtypes, Constants], str] = {}
        self.specialisations: set[tuple[Dtypes, Constants]] = set()

    @abstractmethod
    def _trace(self, module: ir.Module, symbol: str, dtypes: Dtypes, constants: Constants) -> None:
        """Defines `symbol` in `module`."""

    def _grouped(self, scalars: Iterable[Any]) -> list[Any]:
        values = map(Value, scalars)
        return [
            kind(*islice(values, len(kind._fields))) if _is_group(kind) else next(values)
            for kind in self._scalar_kinds
        ]

    def _symbol(self, dtypes: Dtypes, constants: Constants) -> str:
        """A name that changes with anything that the machine code rests on."""
        key = target(), dtypes, constants
        if key not in self._symbols:
            name = self.body.__name__
            origin: object
            if digest := sources.digest_for(self.body.__globals__.get("__file__")):
                origin = digest, self.body.__module__, self.body.__qualname__, _machine_facts()
            else:  # it may have read anything, so only tracing it tells what it is
                origin = str(self._module(dtypes, constants, name))
            recipe = repr((origin, key, compiler.VERSION))
            self._symbols[key] = f"{name}.{hashlib.sha256(recipe.encode()).hexdigest()[:32]}"
        return self._symbols[key]

    def _module(self, dtypes: Dtypes, constants: Constants, symbol: str = "") -> ir.Module:
        module = ir.Module()
        module.callees = {}
        self._trace(module, symbol or self._symbol(dtypes, constants), dtypes, constants)
        return module

    def _link(self, dtypes: Dtypes, constants: Constants) -> str:
        """Makes a specialisation callable, from the cache if possible, and returns its symbol."""
        with pool.build_lock, attempting(f"build {self.body.__name__}"):
            self.specialisations.add((dtypes, constants))
            symbol = self._symbol(dtypes, constants)
            if not _link_cached(symbol):
                module = self._module(dtypes, constants)
                callees = [routine._link(*variant) for routine, *variant in module.callees]
                entry = disk.Entry(compiler.object_code(module, target()), callees)
                _link_entry(symbol, entry)
                disk.write(symbol, entry)
            return symbol

    def assembly(self, dtypes: Dtypes, constants: Constants = ()) -> str:
        """The machine code of a specialisation for the current target, which need not run here."""
        with pool.build_lock:
            return compiler.assembly(self._module(dtypes, constants), target())


class routine(_Function):
    """Code that kernels call. It is compiled once for all of them, with registers of its own.

    It may return an int64.
    """

    @property
    def _result_type(self) -> Any:
        return VOID if self.body.__annotations__.get("return") is None else INT64

    def __call__(self, *arguments: Any, **constants: Any) -> Value:
        pointers, scalars = arguments[: self._pointer_count], arguments[self._pointer_count :]
        variant = tuple(pointer and pointer.dtype for pointer in pointers), tuple(constants.items())
        values = [unify(scalar)[0] for scalar in scalars]
        if [value.ir.type for value in values] != self._scalar_types:
            raise TypeError(f"wrong scalar arguments for {self.body.__name__}")
        builder().module.callees[self, *variant] = None
        given = [builder().bitcast(each.ir, ADDRESS) for each in pointers if each]
        symbol = self._symbol(*variant)
        return Value(call(symbol, self._result_type, *given, *(each.ir for each in values)))

    def address(self, *dtypes: torch.dtype, **constants: Any) -> int:
        """That of a specialisation, as a C function."""
        return _addresses[self._link(dtypes, tuple(constants.items()))]

    def _trace(self, module: ir.Module, symbol: str, dtypes: Dtypes, constants: Constants) -> None:
        types = [ADDRESS for dtype in dtypes if dtype] + self._scalar_types
        function = define(module, symbol, self._result_type, types)
        with tracing(function):
            arguments = iter(function.args)
            pointers = [dtype and Pointer(next(arguments), dtype) for dtype in dtypes]
            result = self.body(*pointers, *self._grouped(arguments), **dict(constants))
            if result is not None:
                builder().ret(result.ir)


class kernel(_Function):
    """Code that a plan launches. Its first parameter is the `Team`; callers pass a thread count.

    Tensors arrive as bare addresses: shapes, strides and devices are the caller's to check.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        super().__init__(body)
        self._codes: dict[tuple[Any, ...], Code] = {}
        self._conversions = [float if each == FLOAT32 else int for each in self._scalar_types]

    def __call__(self, threads: int, *arguments: Any, **constants: Any) -> None:
        """Adds a launch to the plan that is being recorded."""
        tensors, scalars = arguments[: self._pointer_count], arguments[self._pointer_count :]
        code = self.build(*[None if each is None else each.dtype for each in tensors], **constants)
        numbers = [kind(each) for kind, each in zip(self._conversions, scalars, strict=True)]
        recording.launch(code, threads if pool.has_workers else 1, tensors, numbers)

    def build(self, *dtypes: torch.dtype | None, **constants: Any) -> Code:
        key = (target(), *dtypes, *constants.items())
        if (code := self._codes.get(key)) is None:
            address = _addresses[self._link(dtypes, tuple(constants.items()))]
            code = self._codes[key] = Code(self.body.__name__.strip("_"), address)
        return code

    def _trace(self, module: ir.Module, symbol: str, dtypes: Dtypes, constants: Constants) -> None:
        """Every thread gets one block of 8-byte words: the thread count, pointers, scalars."""
        with launched(module, symbol) as (team, block):
            words = Pointer(block, torch.int64)
            types = [*(ADDRESS for _ in dtypes), *self._scalar_types]
            slots = (builder().load((words + at).ir, typ=each) for at, each in enumerate(types, 1))
            addresses = [next(slots) for _ in dtypes]
            pointers = [
                each and Pointer(at, each) for at, each in zip(addresses, dtypes, strict=True)
            ]
            self.body(team, *pointers, *self._grouped(slots), **dict(constants))
