"""A compiled graph: the passes that it goes through, and what a call of it does."""

import copy
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule

from ..dispatch import explaining, routing
from ..dispatch.checks import ArgumentError
from ..dispatch.planning import Declined, settings
from ..runtime import internals
from ..runtime.errors import KernelError
from . import fakes, fusion, images, layouts, patterns, tracing
from .graphs import fake
from .lowering import Call, Lowered, references
from .schedule import Schedule
from .sizes import SYMBOLIC, View, hint, size_of
from .stages import BadIndex, Mispredicted, Native, OnTorch, Sizes, conformer, reader, tuple_getter

PASSES = (
    patterns.drop_copies,
    patterns.find_activations,
    patterns.find_rms_norms,
    patterns.find_rotaries,
    patterns.find_attention,
    patterns.share_heads,
    patterns.find_tied_gradients,
    images.find_convolutions,
    layouts.keep_channels_last,
    patterns.find_epilogues,
    fusion.fuse,
)

DEPENDS_ON_DATA = "a size depends on the values in a tensor"
_MOST_INSTANCES = 256  # of one graph, each for other sizes


def _measures(value: Any) -> list[tuple[Any, Callable[[Any], Any]]]:
    """Its sizes, each with the way to read that from a real argument."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return []
    sizes = [(each, lambda it, axis=axis: it.size(axis)) for axis, each in enumerate(value.shape)]
    strides = [
        (each, lambda it, axis=axis: it.stride(axis)) for axis, each in enumerate(value.stride())
    ]
    return [*sizes, *strides, (value.storage_offset(), torch.Tensor.storage_offset)]


class _Symbols:
    """Where a call's arguments show the value of each symbol."""

    def __init__(self, module: GraphModule) -> None:
        inputs = list(enumerate(map(fake, module.graph.find_nodes(op="placeholder"))))
        self.hints: dict[Any, Any] = {}
        direct = [at for at, each in inputs if self._is_new(each)]
        self._direct = tuple_getter(direct)
        self._measured = [
            (at, read)
            for at, each in inputs
            for size, read in _measures(each)
            if self._is_new(size)
        ]
        for node in module.graph.nodes:
            for value in tracing.leaves(fake(node)):
                sizes = map(size_of, [value, *(size for size, _ in _measures(value))])
                if not all(
                    each.free_symbols <= self.hints.keys()
                    for each in sizes
                    if isinstance(each, sympy.Basic)
                ):
                    raise Declined(DEPENDS_ON_DATA)

    def _is_new(self, value: Any) -> bool:
        is_symbol = isinstance(value, SYMBOLIC) and isinstance(size_of(value), sympy.Symbol)
        if is_new := is_symbol and size_of(value) not in self.hints and hint(value) is not None:
            self.hints[size_of(value)] = sympy.sympify(hint(value))
        return is_new

    def of(self, args: Sequence[Any]) -> tuple[Any, ...]:
        if not self._measured:
            return self._direct(args)
        return (*self._direct(args), *[read(args[at]) for at, read in self._measured])


class _Executable:
    def __init__(self, module: GraphModule, is_backward: bool) -> None:
        if any(tracing.writes(node.target) for node in module.graph.nodes):
            raise Declined("the graph changes a tensor in place")
        fakes.forget_generator_states(module.graph)
        self.symbols = _Symbols(module)
        for each in PASSES:
            each(module.graph)
        graph, sizes = Lowered(module, self.symbols.hints), Sizes()
        self.stages = [
            (OnTorch(it, graph, sizes) if isinstance(it, Call) else Native(it, graph, sizes), freed)
            for it, freed in Schedule(graph, frees_inputs=is_backward).stages
        ]
        # Dynamo has guarded a forward pass's inputs. A hook may have changed what that saved.
        unguarded = graph.buffers[: graph.inputs] if is_backward else []
        self.conformers = [
            (each.buffer, conformer(each, graph, sizes)) for each in unguarded if type(each) is View
        ]
        self.trusts_calls = any(
            result.buffer in graph.relied_on
            for work in graph.work
            if isinstance(work, Call)
            for result in references(work.results)
        )
        self.others = [
            graph.constants.get(each) for each in range(graph.inputs, len(graph.buffers))
        ]
        self.outputs = reader(graph.outputs, graph, sizes)
        self.evaluate = tracing.as_function(list(self.symbols.hints), list(sizes.places))


def reason_for(error: Exception) -> str:
    """Returns why PyTorch has to run a graph that we failed to compile or to plan."""
    if isinstance(error, Declined | ArgumentError):
        return getattr(error, "reason", "") or routing.UNUSUAL
    if isinstance(error, KernelError):
        return routing.give_up(error)
    reason = f"opforge could not compile it: {error!r}"
    warnings.warn(f"PyTorch will run a graph, since {reason}", RuntimeWarning, stacklevel=1)
    return reason


def run_on_torch(module: GraphModule, args: Sequence[Any], reason: str) -> Any:
    with explaining.running("a whole graph", "torch", reason):
        return module(*args)


class Compiled(tracing.Boxed):
    """A functional graph of aten operators. What we cannot run of it, PyTorch does."""

    def __init__(self, module: GraphModule, is_backward: bool = False) -> None:
        super().__init__()
        self._module = module
        self._is_backward = is_backward
        self._instances: dict[Hashable, Any] = {}
        self._executable = None
        self._reason = routing.failure
        try:
            if not self._reason:
                copied = GraphModule(module, copy.deepcopy(module.graph))
                self._executable = _Executable(copied, is_backward)
        except Exception as error:  # even a fault of ours must not cost the user their answer
            self._reason = reason_for(error)
        # Until one run has borne out the fakes of PyTorch's results, we must be able to start over.
        self._is_proven = not (self._executable and self._executable.trusts_calls)

    def _instance(self, own: _Executable, symbols: Sequence[Any], now: Hashable) -> Any:
        """The values of its sizes and its bound stages, or the reason why these are PyTorch's."""
        try:
            values = own.evaluate(*symbols)
            return values, [(stage.bind(values, now), freed) for stage, freed in own.stages]
        except Exception as error:
            return reason_for(error)

    def __call__(self, args: list[Any]) -> Any:
        if tracing.has_autocast():  # whose casts the graph already has
            with tracing.without_autocast():
                return self._run(args)
        return self._run(args)

    def _run(self, args: list[Any]) -> Any:
        own = self._executable
        if own is None or routing.cpu_mode() is None:
            return run_on_torch(self._module, args, self._reason or routing.failure or "forced")
        if internals.is_transformed():  # Dynamo does not guard a tensor's tangent
            return run_on_torch(self._module, args, routing.TRANSFORMED)
        key = own.symbols.of(args), settings()
        if (instance := self._instances.get(key)) is None:
            if len(self._instances) >= _MOST_INSTANCES:
                self._instances.clear()
            instance = self._instances[key] = self._instance(own, *key)
        if type(instance) is str:
            return run_on_torch(self._module, args, instance)
        values, stages = instance
        tensors = [*args, *own.others]
        try:
            for buffer, conform in own.conformers:
                tensors[buffer] = conform(tensors[buffer], values)
        except Mispredicted as error:
            return run_on_torch(self._module, args, str(error))
        generator_state = None if self._is_proven else torch.get_rng_state()
        if frees_args := self._is_backward and self._is_proven:
            args.clear()
        try:
            for run, freed in stages:
                run(tensors)
                for buffer in freed:
                    tensors[buffer] = None
        except BadIndex:
            if frees_args:
                raise
            reason = "an index is out of range"  # for PyTorch's own error
        except Mispredicted as error:
            reason = self._instances[key] = str(error)
            self._is_proven = False
            if frees_args:
                raise
        else:
            self._is_proven = True
            return own.outputs(tensors, values)
        if generator_state is not None:
            torch.set_rng_state(generator_state)
        return run_on_torch(self._module, args, reason)
