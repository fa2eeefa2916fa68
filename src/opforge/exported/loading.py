"""`load`, and the function that it returns."""

import copy
import io
import os
import threading
import zipfile
from collections.abc import Callable, Hashable, Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import routing
from ..dispatch.planning import settings
from ..program.fallback import reason_for, run_on_torch
from ..program.runners import MOST_BINDINGS, Binding, Runner
from ..program.strided import has_strides
from ..program.tensors import Mispredicted, Overlapping
from ..runtime import internals
from . import archives, variants
from .interpreting import ExportedGraph
from .schema import Unsupported
from .signatures import Signature, TensorInput
from .variants import Variant
from .weights import Weights

_TOO_MANY = f"{variants.MOST_VARIANTS} traces have not covered its sizes"
_NEEDS_GRADIENT = "an input needs a gradient; call the program under torch.no_grad()"
_UNUSUAL_TENSOR = "an input is of a tensor subclass, or is lazily negated or conjugated"
_CONSTANTS = frozenset([type(None), bool, int, float, str])

_tracing_lock = threading.RLock()  # tracing changes global state


class _Ready(NamedTuple):
    """A variant with its weights."""

    variant: Variant
    runner: Runner
    weights: list[Tensor]


class _Route(NamedTuple):
    """How to run the calls whose arguments lie alike. Without a binding, PyTorch runs them."""

    symbols: tuple[int, ...]
    copied: list[tuple[int, tuple[int, ...]]]  # the leaves that need other strides, with those
    reason: str = ""
    ready: Any = None
    binding: Binding | None = None


def _key(leaf: Any) -> Any:
    """Returns all that the checks and the route of a call may depend on, for one of its leaves."""
    kind = type(leaf)
    if not isinstance(leaf, Tensor):
        return (kind, repr(leaf)) if kind in _CONSTANTS else kind
    try:  # the dispatch keys tell the device, and whether it is lazily negated
        return kind, leaf.shape, leaf.stride(), leaf.dtype, internals.keys_of(leaf)
    except RuntimeError:  # it has no strides, and the signature will refuse it
        return kind


class LoadedProgram:
    """An exported program on opforge's kernels. It is called as the exported module is."""

    def __init__(self, archive: archives.Archive) -> None:
        self._graph = ExportedGraph(archive.description["graph_module"])
        self._signature = Signature(archive.description)
        unused = self._graph.unused_arguments()
        if unused and (examples := archives.example_inputs(archive)):
            self._signature.note_repeats(examples, unused)
        self._archive = archive._replace(tensors={}, examples=archive.examples if unused else b"")
        self._weights = Weights(archive)
        inputs = enumerate(self._signature.inputs)
        self._tensors = [leaf for leaf, input in inputs if type(input) is TensorInput]
        # These two go by the classes of the sizes. A string says why there will be no more.
        self._variants: dict[Hashable, list[_Ready]] = {}
        self._failures: dict[Hashable, str] = {}
        self._routes: dict[Hashable, _Route] = {}
        self._lock = threading.RLock()  # for the above, and for calls that change a weight

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = self._signature.leaves(args, kwargs)
        if not internals.has_autocast():
            return self._signature.results.built(iter(self._run(leaves)))
        with internals.without_autocast():  # the graph has its own casts
            return self._signature.results.built(iter(self._run(leaves)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "LoadedProgram":
        with self._lock, torch.inference_mode(False):
            tensors = copy.deepcopy(self._weights.values())
        return LoadedProgram(self._archive._replace(tensors=tensors))

    def __reduce__(self) -> Any:
        raise TypeError("a loaded program cannot be pickled; load its file in each process")

    def _run(self, leaves: Sequence[Any]) -> list[Any]:
        if self._signature.repeats:
            self._signature.symbols_of(leaves)
            self._signature.check_repeats(leaves)
        if reason := _obstacle(leaves):
            self._signature.symbols_of(leaves)
            return self._on_torch(leaves, reason)
        key = settings(), *map(_key, leaves)
        if (route := self._routes.get(key)) is None:
            symbols = self._signature.symbols_of(leaves)
            try:
                route = self._route(key, symbols, leaves)
            except Exception as error:  # even a fault of ours must not cost the user their answer
                outputs = self._on_torch(leaves, reason_for(error, warns=False))
                # PyTorch has not raised, so the inputs were not to blame.
                self._failures[variants.size_classes(symbols)] = reason_for(error)
                return outputs
        symbols, copied, reason, ready, binding = route
        if binding is None:
            return self._on_torch(leaves, reason)
        given = _with_strides(leaves, copied) if copied else leaves
        inputs = [*symbols, *[given[leaf] for leaf in self._tensors], *ready.weights]
        runner = ready.runner
        written = runner.program.written_inputs
        try:
            if not written:
                return runner.run(binding, runner.prepare(binding, inputs))
            if copied:  # which could hide that an input is written to, or overlaps one that is
                raise Overlapping("the program writes in place, and an input has other strides")
            with self._lock, torch.no_grad():
                outputs = runner.run(binding, runner.prepare(binding, inputs))
            torch.autograd.graph.increment_version([inputs[buffer] for buffer in written])
            return outputs
        except (Mispredicted, Overlapping) as error:  # and the inputs are as they were
            return self._on_torch(leaves, str(error))

    def _on_torch(self, leaves: Sequence[Any], reason: str) -> list[Any]:
        def run(*given: Any) -> list[Any]:
            with torch.inference_mode(False):
                weights = self._weights.originals()
            outputs = self._graph.run(weights, given)
            owned = {x.untyped_storage().data_ptr() for x in weights.values() if type(x) is Tensor}
            return [_unshared(output, owned) for output in outputs]

        given = _with_strides(leaves, self._copies(leaves))
        versions = [internals.version_of(own) for own in given]
        with self._lock:
            outputs = run_on_torch(run, given, reason)
        for leaf, own, version in zip(leaves, given, versions, strict=True):
            if own is not leaf and internals.version_of(own) != version:
                leaf.copy_(own)
        return outputs

    def _copies(self, leaves: Sequence[Any]) -> list[tuple[int, tuple[int, ...]]]:
        inputs = self._signature.inputs
        wanted = [(leaf, inputs[leaf].strides(leaves[leaf].shape)) for leaf in self._tensors]
        return [(leaf, own) for leaf, own in wanted if not has_strides(leaves[leaf], own)]

    def _route(self, key: Hashable, symbols: tuple[int, ...], leaves: Sequence[Any]) -> _Route:
        route = _Route(symbols, self._copies(leaves))
        if not all(_is_plain(leaves[leaf]) for leaf in self._tensors):
            return route._replace(reason=_UNUSUAL_TENSOR)
        ready = self._ready_for(route.symbols)
        if isinstance(ready, str):
            route = route._replace(reason=ready)
        else:
            try:
                binding = ready.runner.bind(ready.runner.symbols_of(route.symbols), settings())
                route = route._replace(ready=ready, binding=binding)
            except Exception as error:
                route = route._replace(reason=reason_for(error))
        with self._lock:
            if len(self._routes) >= MOST_BINDINGS:
                del self._routes[next(iter(self._routes))]
            self._routes[key] = route
        return route

    def _known(self, symbols: Sequence[int]) -> _Ready | str | None:
        classes = variants.size_classes(symbols)
        known = self._variants.get(classes, [])
        serving = (ready for ready in known if ready.variant.serves(symbols))
        full = _TOO_MANY if len(known) >= variants.MOST_VARIANTS else None
        return next(serving, None) or self._failures.get(classes, full)

    def _ready_for(self, symbols: Sequence[int]) -> _Ready | str:
        """Returns the variant that serves these sizes, or why there is none."""
        if found := self._known(symbols):
            return found
        classes = variants.size_classes(symbols)
        with _tracing_lock:
            if found := self._known(symbols):  # another thread was making it
                return found
            variant = self._new_variant(symbols)
            with self._lock:
                weights = self._weights.inputs(variant.weights)
            ready = _Ready(variant, Runner(variant.program), weights)
            self._variants.setdefault(classes, []).append(ready)
            return ready

    def _new_variant(self, symbols: Sequence[int]) -> Variant:
        variant, index = variants.cached(self._archive.digest, symbols)
        if variant is None:
            from .compiling import compiled

            variant = compiled(self._graph, self._signature, self._weights, symbols)
            variants.store(variant, self._archive.digest, symbols, index)
        return variant


def _obstacle(leaves: Sequence[Any]) -> str | None:
    """Returns why PyTorch has to run a call, whatever its sizes are."""
    if routing.cpu_mode() is None:
        return routing.failure or "forced"
    if internals.needs_grad(*leaves):
        return _NEEDS_GRADIENT
    return "something follows the operators that run" if internals.is_observed() else None


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in routing.PLAIN_TYPES and not (tensor.is_neg() or tensor.is_conj())


def _with_strides(leaves: Sequence[Any], copies: Sequence[tuple[int, Any]]) -> list[Any]:
    given = list(leaves)
    with torch.inference_mode(False):  # so that a copy counts the writes to it
        for leaf, strides in copies:
            given[leaf] = leaves[leaf].new_empty_strided(leaves[leaf].shape, strides)
            given[leaf].copy_(leaves[leaf])
    return given


def _unshared(output: Any, storages: set[int]) -> Any:
    """Copies an output that is a view of a weight, which the caller could otherwise change."""
    has_storage = type(output) is Tensor and internals.has_storage(output)
    return (
        output.clone()
        if has_storage and output.untyped_storage().data_ptr() in storages
        else output
    )


def _opened(program: Any) -> IO[bytes]:
    if isinstance(program, str | os.PathLike):
        return open(program, "rb")
    if not isinstance(program, torch.export.ExportedProgram):
        kind = type(program).__name__
        raise TypeError(f"program must be a path or an ExportedProgram, but got {kind}")
    torch.export.save(program, buffer := io.BytesIO())
    return buffer


def load(program: "str | os.PathLike[str] | torch.export.ExportedProgram") -> Callable[..., Any]:
    """Returns a function that runs a program from `torch.export` on opforge's kernels.

    It takes the exported module's arguments, and has its own copy of the weights. Its first call
    compiles the program, or finds that in the kernel cache.
    """
    name = os.fspath(program) if isinstance(program, str | os.PathLike) else "the program"
    with _opened(program) as file:
        try:
            return LoadedProgram(archives.read(file))
        except Unsupported as error:
            raise ValueError(f"cannot load {name}: {error}") from None
        except (zipfile.BadZipFile, *_DAMAGE) as error:
            fault = f"it is damaged, or is not from torch.export.save ({error!r})"
            raise ValueError(f"cannot load {name}: {fault}") from error


_DAMAGE = ValueError, LookupError, EOFError, OSError, RuntimeError, OverflowError
