"""The back end of `torch.compile`. docs/architecture.md follows a graph through its passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import Graph, GraphModule

from ..nn._quantised import Quantised
from . import fakes, graphs, running, substitutions, tracing
from .decompositions import DECOMPOSITIONS
from .running import Compiled


def backend(
    module: GraphModule, inputs: Sequence[Any], mode: str = "default", options: Any = None
) -> Callable[..., Any]:
    """Dynamo finds this through an entry point. Each of PyTorch's modes gives the same code."""
    tracing.check_mode(mode)
    if options:
        raise ValueError(f"the opforge back end takes no options, but got {options}")

    def prepare(graph: Graph) -> None:
        fakes.correct_dtypes(graph)
        if graphs.addresses_input_storage(graph):
            tracing.guard_storage_offsets(module)

    tracing.fix_steady_floats(module)
    tracing.guard_every_tensor()
    tracing.guard_by_attribute(module, Quantised, "summary")
    substitutions.substitute(module)
    try:
        run = tracing.through_autograd(
            module,
            inputs,
            decompositions=DECOMPOSITIONS,
            prepare=prepare,
            forward=Compiled,
            backward=partial(Compiled, is_backward=True),
        )
    except tracing.DYNAMO_SIGNALS:
        raise
    except Exception as error:  # AOTAutograd cannot trace all that eager mode can run
        substitutions.restore(module)
        reason = running.reason_for(error)

        def run(*args: Any) -> Any:
            return running.run_on_torch(module, args, reason)

    tracing.release_floats()
    return run
