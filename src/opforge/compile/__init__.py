"""The back end of `torch.compile`. docs/architecture.md follows a graph through its passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from ..dispatch.planning import Declined
from ..nn._quantised import Quantised
from . import fakes, graphs, running, substitutions, tracing
from .decompositions import DECOMPOSITIONS
from .running import Compiled
from .sizes import has_overlapping_windows, is_ordinary, is_whole


def _forward(traced: GraphModule, module: GraphModule) -> Compiled:
    """Compiles a forward pass, and guards the inputs' offsets if it depends on them.

    AOTAutograd may rebuild a view of an input that was written to from the offset and the strides
    of our result. Those are right only for an input that is laid out as a new tensor would be.
    """
    viewed = tracing.written_and_viewed_inputs(module.graph)
    if not all(is_whole(graphs.fake(each)) for each in viewed):
        raise Declined("the graph writes to part of a storage, and returns a view of it")
    if viewed or graphs.addresses_input_storage(module.graph):
        tracing.guard_storage_offsets(traced)
    return Compiled(module)


def _check_results(module: GraphModule) -> None:
    """Declines a graph for which AOTAutograd would give wrong gradients."""
    for node in module.graph.output_node().all_input_nodes:
        result: Any = node.meta.get("example_value")
        if is_ordinary(result) and result.requires_grad and has_overlapping_windows(result):
            raise Declined("a result that needs a gradient has overlapping windows")


def _eagerly(module: GraphModule, reason: str) -> Callable[..., Any]:
    substitutions.restore(module)
    return lambda *args: running.run_on_torch(module, args, reason)


def backend(
    module: GraphModule, inputs: Sequence[Any], mode: str = "default", options: Any = None
) -> Callable[..., Any]:
    """Dynamo finds this through an entry point. Each of PyTorch's modes gives the same code."""
    tracing.check_mode(mode)
    if options:
        raise ValueError(f"the opforge back end takes no options, but got {options}")

    tracing.fix_steady_floats(module)
    tracing.guard_every_tensor()
    tracing.guard_by_attribute(module, Quantised, "summary")
    substitutions.substitute(module)
    try:
        _check_results(module)
        run = tracing.through_autograd(
            module,
            inputs,
            decompositions=DECOMPOSITIONS,
            prepare=fakes.correct_dtypes,
            forward=partial(_forward, module),
            backward=partial(Compiled, is_backward=True),
        )
    except tracing.DYNAMO_SIGNALS:
        raise
    except tracing.DEPENDS_ON_DATA:
        run = _eagerly(module, running.DEPENDS_ON_DATA)
    except Exception as error:  # AOTAutograd cannot trace all that eager mode can run
        run = _eagerly(module, running.reason_for(error))
    tracing.release_floats()
    return run
