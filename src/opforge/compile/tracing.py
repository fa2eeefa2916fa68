"""Every private part of Dynamo and AOTAutograd that the back end uses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._ops import OpOverload as Overload
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

aten, leaves = torch.ops.aten, tree_leaves

# PyTorch's own formulas for these are made of operators that we fuse.
_DECOMPOSED = [
    getattr(aten, name)
    for name in """addcdiv addcmul elu elu_backward hardsigmoid hardswish hardtanh_backward
    leaky_relu_backward stack""".split()
]


def through_autograd(
    module: GraphModule, inputs: Sequence[Any], forward: Any, backward: Any
) -> Callable[..., Any]:
    """The two compilers get functional graphs of aten operators, and return boxed functions."""
    return aot_autograd(
        fw_compiler=lambda graph, _: forward(graph),
        bw_compiler=lambda graph, _: backward(graph),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=get_decompositions(_DECOMPOSED),
    )(module, inputs)


def guard_by_attribute(module: GraphModule, kind: type, attribute: str) -> None:
    """For inputs of a tensor subclass whose metadata this one attribute sums up.

    Dynamo's own guards call `__tensor_flatten__` twice for each, in Python, in every call.
    """
    found = [each.meta["grapharg"] for each in module.graph.nodes if "grapharg" in each.meta]
    sources = dict.fromkeys(each.source for each in found if type(each.example) is kind)
    if not sources or not (context := TracingContext.try_get()):
        return

    def is_slow(guard: Any) -> bool:
        source = guard.originating_source
        if type(source).__name__ == "SubclassAttrListSource":
            return source.base in sources
        return source in sources and guard.create_fn_name() == "TENSOR_SUBCLASS_METADATA_MATCH"

    guards = context.guards_context.dynamo_guards
    kept = [each for each in guards if not is_slow(each)]
    guards.clear()
    guards.update(
        kept,
        [AttrSource(each, attribute).make_guard(GuardBuilder.EQUALS_MATCH) for each in sources],
    )


class Boxed:
    """Its call takes one list of arguments, and empties it, so that they can be freed."""

    def __init__(self) -> None:
        self._boxed_call = True  # on the instance, where a wrapper copies it from


def schema_name(overload: Any) -> str:
    """Such as "mm" or "gru.input"."""
    return overload.name().partition("::")[2]


def writes(target: Any) -> bool:
    return isinstance(target, Overload) and target._schema.is_mutable


def may_alias(target: Any) -> bool:
    """Whether a result may share memory with the first argument."""
    return target is aten._unsafe_view.default or (isinstance(target, Overload) and target.is_view)


def by_name(overload: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """All of a call's arguments, with the defaults."""
    parameters = overload._schema.arguments
    given = {each.name: value for each, value in zip(parameters, args, strict=False)} | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def as_function(symbols: Sequence[Any], expressions: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    """From the values of the symbols to those of the expressions."""
    text = PythonPrinter().doprint
    source = f"lambda {', '.join(map(text, symbols))}: [{', '.join(map(text, expressions))}]"
    return eval(source, {"math": math, "torch": torch})
