"""Traces an exported graph for one kind of sizes, and compiles that. Importing this is slow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compile import fakes, graphs, owning, substitutions, symbols, tracing
from ..compile.decompositions import DECOMPOSITIONS
from ..dispatch.planning import Declined
from ..program.expressions import evaluate
from . import schema
from .interpreting import ExportedGraph
from .signatures import FixedInput, Signature, TensorInput
from .variants import Variant
from .weights import Weights, as_exported


def _substitute(function: Any, result: dict[str, Any] | None) -> Any:
    if result is None:
        return function
    strides = schema.examples(result["strides"])
    return substitutions.for_exported(function, strides, schema.DTYPES[result["dtype"]])


def compiled(
    graph: ExportedGraph, signature: Signature, weights: Weights, examples: Sequence[int]
) -> Variant:
    """Returns the variant that serves these values of the symbols, and most others like them."""
    mode, sizes = tracing.new_symbols(examples)
    names = list(weights.layouts)

    def fake_argument(input: TensorInput) -> Tensor:
        shape = [evaluate(size, sizes) for size in input.shape]
        return tracing.new_fake(mode, shape, input.strides(shape), 0, input.dtype)

    tensors = [fake_argument(input) for input in signature.inputs if type(input) is TensorInput]
    stored = [
        tracing.new_fake(mode, layout.shape, layout.stride(), 0, layout.dtype)
        for layout in weights.layouts.values()
    ]

    def run(*inputs: Any) -> list[Any]:
        given = iter(inputs[len(sizes) :])

        def leaf(input: Any) -> Any:
            if type(input) is TensorInput:
                return next(given)
            return input.value if type(input) is FixedInput else evaluate(input.size, inputs)

        arguments = list(map(leaf, signature.inputs))
        own = as_exported(dict(zip(names, given, strict=True)), weights.quantised)
        return graph.run(own, arguments, _substitute)

    try:
        with torch.inference_mode(False), torch.no_grad():
            module = tracing.functional_graph(
                run, mode, [*sizes, *tensors, *stored], DECOMPOSITIONS
            )
    except tracing.DEPENDS_ON_DATA as error:
        raise Declined(symbols.DEPENDS_ON_DATA) from error
    if graphs.addresses_input_storage(module.graph):
        raise Declined("the graph finds elements of an input by their place in its storage")
    fakes.correct_dtypes(module.graph)
    placeholders = module.graph.find_nodes(op="placeholder")[len(sizes) + len(tensors) :]
    owned = dict(zip(placeholders, names, strict=True))
    return Variant(*owning.compiled(module, owned, weights.storages))
