"""The back end of `torch.compile`. docs/architecture.md follows a graph through its passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from ..nn._quantised import Quantised
from . import substitutions, tracing
from .decompositions import DECOMPOSITIONS
from .running import Compiled


def backend(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Dynamo finds this through an entry point."""
    if settings:
        raise ValueError(f"the opforge back end takes no mode or options, but got {settings}")
    tracing.fix_steady_floats(module)
    tracing.guard_every_tensor()
    tracing.guard_by_attribute(module, Quantised, "summary")
    substitutions.substitute(module)
    run = tracing.through_autograd(
        module, inputs, Compiled, partial(Compiled, is_backward=True), DECOMPOSITIONS
    )
    tracing.release_floats()
    return run
