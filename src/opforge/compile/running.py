"""A compiled graph: the passes that make its program, and what a call of it does."""

import copy
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ..dispatch import routing
from ..dispatch.planning import Declined, settings
from ..program.fallback import reason_for, run_on_torch
from ..program.kinds import Kinds
from ..program.records import TorchCall, references
from ..program.runners import MOST_BINDINGS, Binding, Runner
from ..program.stages import BadIndex
from ..program.tensors import Mispredicted
from ..runtime import internals
from . import adapters, caches, fakes, fusion, images, layouts, patterns, tracing, writes
from .lowering import lower
from .symbols import Symbols

# A graph that owns its weights has passes of its own around the products.
BEFORE_PRODUCTS = (
    writes.find_writes,
    patterns.drop_copies,
    patterns.find_activations,
    patterns.find_rms_norms,
    patterns.find_rotaries,
    patterns.find_attention,
    patterns.share_heads,
    caches.attend_in_place,
    patterns.find_tied_gradients,
    adapters.move_scales,
    images.find_convolutions,
    layouts.keep_channels_last,
)
AFTER_PRODUCTS = writes.keep_old_values, fusion.fuse
PASSES = *BEFORE_PRODUCTS, patterns.find_products, *AFTER_PRODUCTS


def runner_for(graph: Graph, constants: Any, is_backward: bool = False) -> Runner:
    """Compiles a graph, which it changes. Its `get_attr` nodes name attributes of `constants`."""
    fakes.forget_generator_states(graph)
    symbols = Symbols(graph)
    for run_pass in PASSES:
        run_pass(graph)
    kinds = Kinds()
    program = lower(graph, constants, symbols, kinds)
    if is_backward and program.written_inputs:
        raise Declined("a backward pass changes a tensor in place")
    # Dynamo has guarded a forward pass's inputs. A hook may have changed what that saved.
    return Runner(program, kinds, owns_inputs=is_backward)


def _bind(runner: Runner, symbols: Sequence[Any], settings: Hashable) -> list[Binding | str]:
    """Returns the binding for these sizes or why there is none, in a list that a run may change."""
    try:
        return [runner.bind(symbols, settings)]
    except Exception as error:
        return [reason_for(error)]


def _relies_on_fakes(runner: Runner) -> bool:
    """Returns whether a step or a view needs a result of PyTorch to be as tracing predicted."""
    program = runner.program
    results = references([work.results for work in program.work if isinstance(work, TorchCall)])
    return any(result.buffer in program.relied_on for result in results)


class Compiled(tracing.Boxed):
    """A graph of aten operators from AOTAutograd. What its program cannot run, PyTorch does."""

    def __init__(self, module: GraphModule, is_backward: bool = False) -> None:
        super().__init__()
        self._module = module
        self._is_backward = is_backward
        self.runner: Runner | None = None
        self._reason = routing.failure
        try:
            if not self._reason:
                self.runner = runner_for(copy.deepcopy(module.graph), module, is_backward)
                self._entry_for = lru_cache(MOST_BINDINGS)(partial(_bind, self.runner))
        except Exception as error:  # even a fault of ours must not cost the user their answer
            self._reason = reason_for(error)
        # Until one run has borne out the fakes of PyTorch's results, we must be able to start over.
        self._is_proven = not (self.runner and _relies_on_fakes(self.runner))

    def __call__(self, args: list[Any]) -> Any:
        if internals.has_autocast():  # whose casts the graph already has
            with internals.without_autocast():
                return self._run(args)
        return self._run(args)

    def _run(self, args: list[Any]) -> Any:
        runner = self.runner
        if runner is None or routing.cpu_mode() is None:
            return run_on_torch(self._module, args, self._reason or routing.failure or "forced")
        if internals.is_transformed():  # Dynamo does not guard a tensor's tangent
            return run_on_torch(self._module, args, routing.TRANSFORMED)
        entry = self._entry_for(runner.symbols_of(args), settings())
        if isinstance(binding := entry[0], str):
            return run_on_torch(self._module, args, binding)
        try:
            tensors = runner.prepare(binding, args)
        except Mispredicted as error:
            return run_on_torch(self._module, args, str(error))
        generator_state = None if self._is_proven else torch.get_rng_state()
        if frees_args := self._is_backward and self._is_proven:
            args.clear()
        try:
            outputs = runner.run(binding, tensors)
        except BadIndex:
            if frees_args:
                raise
            reason = "an index is out of range"  # for PyTorch's own error
        except Mispredicted as error:
            reason = entry[0] = str(error)
            self._is_proven = False
            if frees_args:
                raise
        else:
            self._is_proven = True
            return outputs
        # The runner has undone its writes, so PyTorch starts from the same inputs.
        if generator_state is not None:
            torch.set_rng_state(generator_state)
        return run_on_torch(self._module, args, reason)
