"""Finds the Python code that a recording ran, and notices later if any of it has been replaced."""

import gc
import operator
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any

# We trust the code of these packages to depend only on the model, its inputs and what it names.
_LIBRARIES = {
    *("torch", "transformers", "peft", "opforge"),
    *("einops", "huggingface_hub", "kernels", "packaging", "typing_extensions"),
}
_STANDARD = sys.stdlib_module_names - {"random", "unittest"}
# Through these, built-in functions that no tracing sees can give another value in every call.
_CHANGING = frozenset(["random", "time", "environ", "getenv", "open"])
_DEEPEST_NAME = 4  # as in `torch.nn.functional.silu`


def _package(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


def is_trusted(module_name: Any) -> bool:
    package = _package(module_name)
    is_named_tuple = package.startswith("namedtuple_")  # whose constructor has globals of its own
    return package in _LIBRARIES or package in _STANDARD or is_named_tuple


def _is_importing(frame: FrameType) -> bool:
    """Returns whether a frame is part of an import that began after the recording did."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code is CodeLog.run.__code__:
            break
        if _package(caller.f_globals.get("__name__")) == "importlib":
            return True
    return False


@contextmanager
def _tracing(function: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


def unwatched() -> Any:
    """Returns the context for code that a replay runs too, or that is our own."""
    return _tracing(None)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Holds back the garbage collector and the user's signal handlers until a block has ended.

    A recording would take their code for the model's, and collecting takes as long as compiling.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    held = {number: own for number, own in handlers.items() if callable(own)}
    if held.get(signal.SIGINT) is signal.default_int_handler:
        del held[signal.SIGINT]
    with ExitStack() as received, ExitStack() as restoring:
        if gc.isenabled():
            restoring.callback(gc.enable)
            gc.disable()
        for number, own in held.items():
            restoring.callback(signal.signal, number, own)
            defer: Any = received.callback
            signal.signal(number, partial(defer, own))
        yield


class CodeLog:
    """The functions that have run within `run`."""

    def __init__(self, own_modules: Collection[str]) -> None:
        """`own_modules` are those that define the model's classes, whose code may run too."""
        self._own_modules = own_modules
        self.own_code: set[CodeType] = set()
        self.globals_of: dict[CodeType, dict[str, Any]] = {}

    def run(self, function: Callable[[], Any], decline: Callable[[str], Any]) -> Any:
        """Runs a function, but calls `decline` before any other code can have an effect."""

        def note(frame: FrameType, event: str, _: Any) -> None:
            if (code := frame.f_code) not in self.globals_of:
                name = frame.f_globals.get("__name__")
                if not (is_trusted(name) or name in self._own_modules or _is_importing(frame)):
                    decline(f"it calls {name}.{code.co_qualname}, which is no part of the model")
                if name in self._own_modules:
                    for changing in _CHANGING.intersection(code.co_names):
                        decline(f"{code.co_qualname} uses {changing}")
                    self.own_code.add(code)
                self.globals_of[code] = frame.f_globals

        with _tracing(note):
            return function()


def _count_names(namespace: Mapping[Any, Any]) -> int:
    return len(namespace) - ("__slotnames__" in namespace)  # which copying adds to a class


class Bindings:
    """What the names in some library code refer to, as globals, attributes and methods."""

    def __init__(self, log: CodeLog, classes: Collection[type]) -> None:
        ran = {
            code: found
            for code, found in log.globals_of.items()
            if _package(found.get("__name__")) in _LIBRARIES
        }
        self._names = {
            name for code in (*ran, *log.own_code) for name in (code.co_name, *code.co_names)
        }
        self._seen: set[int] = set()
        self._namespaces: list[Mapping[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sized: list[Mapping[Any, Any]] = []  # in which a new name could hide another
        for found in ran.values():
            self._add(found, found.keys() & self._names, id(found), _DEEPEST_NAME)
        for code in log.own_code:  # whose own globals are in the model's fingerprint
            for value in map(log.globals_of[code].get, code.co_names):
                if isinstance(value, ModuleType | type):
                    self._follow(value, _DEEPEST_NAME)
        for kind in classes:
            self._follow(kind, _DEEPEST_NAME)
        self._sizes = list(map(_count_names, self._sized))

    def _add(self, namespace: Mapping[Any, Any], keys: Any, identity: int, depth: int) -> bool:
        if identity in self._seen:
            return False
        self._seen.add(identity)
        is_ours = _package(namespace.get("__name__")) == "opforge"  # whose tables are only caches
        for key in list(keys):
            self._namespaces.append(namespace)
            self._keys.append(key)
            self._values.append(namespace[key])
            if depth and not (is_ours and type(namespace[key]) is dict):
                self._follow(namespace[key], depth - 1)
        return True

    def _follow(self, value: Any, depth: int) -> None:
        """Adds the attributes of a library's module, class or object, or the items of a table."""
        if type(value) is dict:
            if self._add(value, value, id(value), 0):
                self._sized.append(value)
        elif isinstance(value, ModuleType):
            if _package(value.__name__) in _LIBRARIES:
                found = vars(value)
                self._add(found, found.keys() & self._names, id(found), depth)
        elif isinstance(value, type):
            for kind in value.__mro__:
                if _package(kind.__module__) in _LIBRARIES:
                    methods = vars(kind)
                    if self._add(methods, methods.keys() & self._names, id(kind), depth):
                        self._sized.append(methods)
        elif isinstance(value, Mapping) and _package(type(value).__module__) in _LIBRARIES:
            self._follow(type(value), depth)  # a registry, such as that of attention functions
            self._add(vars(value), vars(value), id(value), depth)

    def are_unchanged(self) -> bool:
        try:
            present = map(operator.getitem, self._namespaces, self._keys)
            are_same = all(map(operator.is_, present, self._values))
        except KeyError:
            return False
        return are_same and list(map(_count_names, self._sized)) == self._sizes
