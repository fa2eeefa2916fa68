"""The back end of `torch.compile`. docs/architecture.md follows a graph through its passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import Graph, GraphModule

from ..dispatch.planning import Declined
from ..nn._quantised import Quantised
from ..program.fallback import reason_for, run_on_torch
from ..program.tensors import Overlapping
from . import adapters, fakes, graphs, substitutions, symbols, tracing, writes
from .decompositions import DECOMPOSITIONS
from .running import Compiled
from .sizes import has_overlapping_windows, is_ordinary, is_whole


def _forward(traced: GraphModule, passes: list[Compiled], module: GraphModule) -> Compiled:
    """Adds a compiled forward pass to `passes`, and guards any offsets that it depends on.

    AOTAutograd may rebuild a view of an input that was written to from the offset and the strides
    of our result. Those are right only for an input that is laid out as a new tensor would be.
    """
    viewed = tracing.written_and_viewed_inputs(module.graph)
    if not all(is_whole(graphs.fake(node)) for node in viewed):
        raise Declined("the graph writes to part of a storage, and returns a view of it")
    if viewed or graphs.addresses_input_storage(module.graph):
        tracing.guard_storage_offsets(traced)
    passes.append(Compiled(module))
    return passes[-1]


def _prepare(graph: Graph) -> None:
    """Takes a graph before it is split into a forward and a backward pass."""
    fakes.correct_dtypes(graph)
    adapters.save_masks_only(graph)


def _check_results(module: GraphModule) -> None:
    """Declines a graph for which AOTAutograd would give wrong gradients."""
    for node in module.graph.output_node().all_input_nodes:
        result: Any = node.meta.get("example_value")
        if is_ordinary(result) and result.requires_grad and has_overlapping_windows(result):
            raise Declined("a result that needs a gradient has overlapping windows")


def _eagerly(module: GraphModule, reason: str) -> Callable[..., Any]:
    substitutions.restore(module)
    return lambda *args: run_on_torch(module, args, reason)


def _unless_overlapping(run: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """Returns a function that runs Dynamo's own graph if a written input overlaps another.

    Dynamo does not guard against that, and a functional graph would miss the write in the other.
    """

    def call(*args: Any) -> Any:
        try:
            return run(*args)
        except Overlapping as error:
            reason = str(error)
        return run_on_torch(module, args, reason)

    return call


def backend(
    module: GraphModule, inputs: Sequence[Any], mode: str = "default", options: Any = None
) -> Callable[..., Any]:
    """Compiles a graph for Dynamo, which finds this by an entry point. Modes change nothing."""
    tracing.check_mode(mode)
    if options:
        raise ValueError(f"the opforge back end takes no options, but got {options}")

    tracing.fix_steady_floats(module)
    tracing.guard_every_tensor()
    tracing.guard_by_attribute(module, Quantised, "summary")
    substitutions.substitute(module)
    passes: list[Compiled] = []
    try:
        _check_results(module)
        run = tracing.through_autograd(
            module,
            inputs,
            decompositions=DECOMPOSITIONS,
            prepare=_prepare,
            protect=writes.protect_saved_tensors,
            forward=partial(_forward, module, passes),
            backward=partial(Compiled, is_backward=True),
        )
    except tracing.DYNAMO_SIGNALS:
        raise
    except tracing.DEPENDS_ON_DATA:
        run = _eagerly(module, symbols.DEPENDS_ON_DATA)
    except Exception as error:  # AOTAutograd cannot trace all that eager mode can run
        run = _eagerly(module, reason_for(error))
    tracing.release_floats()
    if any(forward.runner and forward.runner.program.written_inputs for forward in passes):
        return _unless_overlapping(run, module)
    return run
