"""Declares an operator: a name above a function. Each declaration adds one `Operator` record.

The name begins with a namespace, which says who calls the operator:

    opforge::    PyTorch's dispatcher, as `torch.ops.opforge`. A schema follows the name. It is
                 in `opforge.ops` too, unless the name begins with an underscore.
    aten::       `accelerate()`, in place of PyTorch's operator of that name.
    graph::      a compiled graph, for a node that stands for several of PyTorch's.
    internal::   our own Python code.

An operator of any other namespace is only recorded, for the npu device to register. Exported and
compiled programs hold names and schemas, so only those of `internal::` may change after a release.

The function gets every argument by position, with the schema's defaults filled in. If its first
parameter is `backend`, it is a *body*: it checks the arguments and calls that back end. For the CPU
a body runs once for each guard, on tensors without memory, so it may take views but not compute.
Any other function is plain Python that runs in every call, and usually calls other operators.
"""

from collections.abc import Callable
from typing import Any

from . import attribution, defining
from .operators import OPERATORS, Function, Operator


def declare(text: str, **options: Any) -> Callable[[Function], Operator]:
    """Returns a decorator that replaces a function with its record, whose fields are `options`."""

    def add(function: Function) -> Operator:
        operator = Operator(text, function, **options)
        if operator.name in OPERATORS:
            raise ValueError(f"{operator.name} is declared twice")
        if operator.namespace == "opforge":
            defining.define(operator)
        elif operator.namespace == "aten":
            attribution.covered.add(operator.__name__)
        OPERATORS[operator.name] = operator
        return operator

    return add
