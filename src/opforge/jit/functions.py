"""`@kernel` and `@routine`: Python functions that run once, over traced values, to emit code.

Positional parameters are run-time values: pointers first, then scalars. The dtype of each
pointer, whether it is None, and the keyword arguments select a specialisation. Scalars may be
grouped in a NamedTuple, whose fields the caller passes one by one.
"""

import ctypes
import hashlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from llvmlite import ir

from ..runtime import sources
from ..runtime import threads as pool
from . import cache as disk
from . import compiler, runtime
from .failures import attempting
from .pointers import Pointer
from .targets import Target, target
from .teams import launched
from .values import (
    ADDRESS,
    FLOAT32,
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


@cache
def _machine_facts() -> tuple[Any, ...]:
    """All that tracing may read about this machine besides the target, such as cache sizes."""
    return sorted(torch.cpu.get_capabilities().items()), pool.runs_teams_at_once()


def _link_entry(symbol: str, entry: disk.Entry) -> None:
    callees = {callee: _addresses[callee] for callee in entry.callees}
    _addresses[symbol] = compiler.link(entry.code, symbol, runtime.addresses(target()) | callees)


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
    def __init__(self, body: Callable[..., None]) -> None:
        if body.__closure__:
            raise TypeError("captured variables would escape the cache key; pass them by keyword")
        self.body = body
        positional = body.__code__.co_varnames[: body.__code__.co_argcount]
        kinds = [body.__annotations__[name] for name in positional]
        self._pointer_count = sum(kind in (Pointer, Pointer | None) for kind in kinds)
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
    """Code that kernels call. It is compiled once for all of them, with registers of its own."""

    def __call__(self, *arguments: Any, **constants: Any) -> None:
        pointers, scalars = arguments[: self._pointer_count], arguments[self._pointer_count :]
        variant = tuple(pointer and pointer.dtype for pointer in pointers), tuple(constants.items())
        values = [unify(scalar)[0] for scalar in scalars]
        if [value.ir.type for value in values] != self._scalar_types:
            raise TypeError(f"wrong scalar arguments for {self.body.__name__}")
        builder().module.callees[self, *variant] = None
        call(
            self._symbol(*variant), VOID, *(each.ir for each in [*filter(None, pointers), *values])
        )

    def _trace(self, module: ir.Module, symbol: str, dtypes: Dtypes, constants: Constants) -> None:
        types = [ADDRESS for dtype in dtypes if dtype] + self._scalar_types
        function = define(module, symbol, VOID, types)
        with tracing(function):
            arguments = iter(function.args)
            pointers = [dtype and Pointer(next(arguments), dtype) for dtype in dtypes]
            self.body(*pointers, *self._grouped(arguments), **dict(constants))


class kernel(_Function):
    """Code that Python launches. Its first parameter is the `Team`; callers pass a thread count.

    Tensors arrive as bare addresses: shapes, strides and devices are the caller's to check.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        super().__init__(body)
        self._entries: dict[tuple[Any, ...], tuple[Any, Callable[..., bytes]]] = {}

    def __call__(self, threads: int, *arguments: Any, **constants: Any) -> None:
        tensors, scalars = arguments[: self._pointer_count], arguments[self._pointer_count :]
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        _launch(*self._entry(dtypes, constants), threads, scalars, *addresses)

    def prepare(self, threads: int, *arguments: Any, **constants: Any) -> Callable[..., None]:
        """Takes dtypes for tensors. The result launches on the addresses of those present."""
        dtypes, scalars = arguments[: self._pointer_count], arguments[self._pointer_count :]
        return partial(_launch, *self._entry(dtypes, constants), threads, scalars)

    def _entry(self, dtypes: Sequence[Any], constants: dict[str, Any]) -> tuple[Any, Any]:
        key = (target(), *dtypes, *constants.items())
        if (found := self._entries.get(key)) is None:
            address = _addresses[self._link(tuple(dtypes), tuple(constants.items()))]
            # Every thread gets one block of 8-byte slots: the thread count, pointers, scalars.
            slots = ["Q" if dtype else "8x" for dtype in dtypes]
            slots += ["f4x" if each == FLOAT32 else "q" for each in self._scalar_types]
            # It releases the GIL. Bytes pass as their address, and faster if no type is declared.
            entry = ctypes.CFUNCTYPE(ctypes.c_int32)(address)
            found = self._entries[key] = entry, struct.Struct("@q" + "".join(slots)).pack
        return found

    def _trace(self, module: ir.Module, symbol: str, dtypes: Dtypes, constants: Constants) -> None:
        with launched(module, symbol) as (team, block):
            words = Pointer(block, torch.int64)
            types = [*(ADDRESS for _ in dtypes), *self._scalar_types]
            slots = (builder().load((words + at).ir, typ=each) for at, each in enumerate(types, 1))
            addresses = [next(slots) for _ in dtypes]
            pointers = [
                each and Pointer(at, each) for at, each in zip(addresses, dtypes, strict=True)
            ]
            self.body(team, *pointers, *self._grouped(slots), **dict(constants))


def _launch(entry: Any, pack: Any, threads: int, scalars: Sequence[Any], *addresses: int) -> None:
    if entry(pack(threads if pool.has_workers else 1, *addresses, *scalars)):
        raise RuntimeError("PyTorch's thread pool failed to run a kernel")
