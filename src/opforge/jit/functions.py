"""`@kernel` and `@routine`: Python functions that run once, over traced values, to emit code.

Positional parameters are run-time values, in any order: pointers, scalars, and named records of
them, which callers pass whole. `signatures.py` has the annotations. The dtype of each pointer,
whether it is None, and the keyword arguments select a specialisation. The `repr` of a keyword
argument goes into the key of the kernel cache, so it must be the same in every process.
"""

import ctypes
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from ..runtime import recording, sources
from ..runtime import threads as pool
from ..runtime.plans import Code, Split
from . import cache as disk
from . import compiler, counters, runtime
from .failures import attempting
from .pointers import Pointer
from .signatures import Dtypes, Signature, flat_dtypes
from .targets import Target, target
from .teams import Team
from .values import ADDRESS, FLOAT32, INT64, VOID, Value, builder, call, define, tracing, unify

Constants = tuple[tuple[str, Any], ...]

_addresses: dict[str, int] = {}
_provided: dict[str, int] = {counters.NAME: ctypes.addressof(counters.executed)}


def provide(name: str, address: int) -> None:
    """Lets functions that are linked from now on refer to this address, by `imported(name)`."""
    _provided[name] = address


def _link_entry(symbol: str, entry: disk.CachedObject) -> None:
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


class _Function(ABC):
    def __init__(self, body: Callable[..., Any], skipped: int = 0) -> None:
        if body.__closure__:
            raise TypeError("captured variables would escape the cache key; pass them by keyword")
        self.body = body
        self._signature = Signature(body, skipped)
        self._symbols: dict[tuple[Target, Dtypes, Constants], str] = {}
        self.specialisations: set[tuple[Dtypes, Constants]] = set()

    @abstractmethod
    def _trace(self, module: ir.Module, symbol: str, dtypes: Dtypes, constants: Constants) -> None:
        """Defines `symbol` in `module`."""

    def _symbol(self, dtypes: Dtypes, constants: Constants) -> str:
        """Returns a name that changes with anything that the machine code rests on."""
        key = target(), dtypes, constants
        if key not in self._symbols:
            name = self.body.__name__
            origin: object
            if digest := sources.digest_for(self.body.__globals__.get("__file__")):
                function = self.body.__module__, self.body.__qualname__
                origin = digest, function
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
                entry = disk.CachedObject(compiler.object_code(module, target()), callees)
                _link_entry(symbol, entry)
                disk.write(symbol, entry)
            return symbol

    def assembly(self, dtypes: Dtypes, constants: Constants = ()) -> str:
        """Returns a specialisation's assembly for the current target, which need not run here."""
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
        dtypes, pointers, scalars = self._signature.flatten(arguments)
        variant = tuple(dtypes), tuple(constants.items())
        values = [unify(scalar)[0] for scalar in scalars]
        if [value.ir.type for value in values] != self._signature.scalar_types:
            raise TypeError(f"wrong scalar arguments for {self.body.__name__}")
        builder().module.callees[self, *variant] = None
        given = [builder().bitcast(pointer.ir, ADDRESS) for pointer in pointers if pointer]
        symbol = self._symbol(*variant)
        return Value(call(symbol, self._result_type, *given, *(value.ir for value in values)))

    def address(self, *dtypes: torch.dtype, **constants: Any) -> int:
        """Returns the address of a specialisation, which is a C function."""
        return _addresses[self._link(dtypes, tuple(constants.items()))]

    def _trace(self, module: ir.Module, symbol: str, dtypes: Dtypes, constants: Constants) -> None:
        present = flat_dtypes(dtypes)
        types = [ADDRESS for dtype in present if dtype] + self._signature.scalar_types
        function = define(module, symbol, self._result_type, types)
        with tracing(function):
            words = iter(function.args)
            addresses = [dtype and next(words) for dtype in present]
            arguments = self._signature.rebuild(dtypes, iter(addresses), words)
            result = self.body(*arguments, **dict(constants))
            if result is not None:
                builder().ret(result.ir)


class kernel(_Function):
    """Code that a plan launches. Its first parameter is the `Team`.

    In that place callers pass a number of threads, or a `Split` if those are to claim tasks.
    Tensors arrive as bare addresses: shapes, strides and devices are the caller's to check.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        super().__init__(body, skipped=1)
        self._codes: dict[tuple[Any, ...], Code] = {}
        types = self._signature.scalar_types
        self._conversions = [float if kind == FLOAT32 else int for kind in types]

    def __call__(self, threads: int | Split, *arguments: Any, **constants: Any) -> None:
        """Adds a launch to the plan that is being recorded."""
        dtypes, tensors, scalars = self._signature.flatten(arguments)
        code = self.build(*dtypes, **constants)
        numbers = [kind(scalar) for kind, scalar in zip(self._conversions, scalars, strict=True)]
        split = threads if isinstance(threads, Split) else Split(threads)
        if not pool.has_workers:
            split = split._replace(threads=1)
        recording.launch(code, split, tensors, numbers)

    def build_for(self, *arguments: Any, **constants: Any) -> None:
        """Compiles what a launch with these arguments would run, so that none has to wait later."""
        self.build(*self._signature.flatten(arguments)[0], **constants)

    def build(self, *dtypes: Any, **constants: Any) -> Code:
        """Compiles the specialisation for pointers of these dtypes."""
        key = (target(), *dtypes, *constants.items())
        if (code := self._codes.get(key)) is None:
            address = _addresses[self._link(dtypes, tuple(constants.items()))]
            code = self._codes[key] = Code(self.body.__name__.strip("_"), address)
        return code

    def _trace(self, module: ir.Module, symbol: str, dtypes: Dtypes, constants: Constants) -> None:
        """Defines a function of a block of words, and of the `Team`'s thread, index and size.

        The block has the launch's `Split`, its pointers and its scalars.
        """
        function = define(module, symbol, VOID, [ADDRESS, INT64, INT64, INT64])
        with tracing(function):
            thread, index, size = map(Value, function.args[1:])
            words = Pointer(function.args[0], torch.int64) + len(Split._fields)
            address_types = [ADDRESS] * len(flat_dtypes(dtypes))
            types = address_types + self._signature.scalar_types
            slots = (builder().load((words + at).ir, typ=kind) for at, kind in enumerate(types))
            addresses = [next(slots) for _ in address_types]
            arguments = self._signature.rebuild(dtypes, iter(addresses), slots)
            self.body(Team(index, size, thread), *arguments, **dict(constants))
