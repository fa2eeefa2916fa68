"""Runs an exported graph operator by operator: on fake tensors to trace it, or on real ones."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..program.records import leaves, mapped, torch_operator
from . import schema
from .schema import tagged

# Takes an operator and the description of its first result, and returns what to call for it.
Substitute = Callable[[Any, dict[str, Any] | None], Any]

_KEYWORD = 2  # the kind of an argument that is passed by name
_WEIGHTS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}


class _Name(NamedTuple):
    """Stands for an input of the graph, or for the result of a node."""

    text: str


def _branch(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _repeat(condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    while condition(*carried, *others)[0]:
        carried = body(*carried, *others)
    return carried


def _with_grad_mode(is_enabled: bool, body: Any, *operands: Any) -> Any:
    with torch.set_grad_enabled(is_enabled and torch.is_grad_enabled()):
        return body(*operands)


def _with_autocast(*args: Any) -> Any:
    device, dtype, is_enabled, _, body, *operands = args
    with torch.autocast(device, dtype, is_enabled, cache_enabled=False):
        return body(*operands)


def _check(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


_OWN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch.ops.higher_order.cond": _branch,
    "torch.ops.higher_order.while_loop": _repeat,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_grad_mode,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.export.access_subclass_inner_tensor.default": getattr,
    "torch.ops.aten._assert_scalar.default": _check,
    # The signature has checked the dtypes, and strides are ours to choose.
    "torch.ops.aten._assert_tensor_metadata.default": lambda *_, **__: None,
}
# What a graph may call for its arithmetic on sizes.
_SIZE_FUNCTIONS = {
    **{f"_operator.{name}": getattr(operator, name) for name in operator.__all__ if name != "call"},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    **{f"torch.{name}": getattr(torch, name) for name in vars(torch) if "sym_" in name[:5]},
}


def _function(target: str) -> Callable[..., Any]:
    if found := _OWN_FUNCTIONS.get(target) or _SIZE_FUNCTIONS.get(target):
        return found
    namespace, _, name = target.removeprefix("torch.ops.").partition(".")
    if namespace == "higher_order":
        raise schema.Unsupported(f"it has the higher-order operator {name}")
    if found := torch_operator(f"{namespace}::{name}"):
        return found
    raise schema.Unsupported(f"it calls {target}, so import the library that defines that first")


def _argument(union: dict[str, Any]) -> Any:
    tag, value = tagged(union)
    if tag in _PARSERS:
        return _PARSERS[tag](value)
    if tag[:-1] in _PARSERS:  # a plural
        return list(map(_PARSERS[tag[:-1]], value))
    raise schema.Unsupported(f"it has an argument of the kind {tag.removeprefix('as_')}")


_PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["as_int", "as_bool", "as_string", "as_int_list"], lambda value: value),
    **dict.fromkeys(["as_sym_int", "as_sym_bool", "as_sym_float", "as_optional_tensor"], _argument),
    "as_none": lambda _: None,
    "as_float": float,
    "as_complex": lambda value: complex(float(value["real"]), float(value["imag"])),
    "as_name": _Name,
    "as_tensor": lambda value: _Name(value["name"]),
    "as_scalar_type": schema.DTYPES.__getitem__,
    "as_layout": schema.LAYOUTS.__getitem__,
    "as_memory_format": schema.MEMORY_FORMATS.__getitem__,
    "as_device": lambda value: torch.device(value["type"], value["index"]),
    "as_graph": lambda value: _Graph(value["graph"]),
}


class _Node(NamedTuple):
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Any]

    @staticmethod
    def of(node: dict[str, Any]) -> "_Node":
        args, kwargs = [], {}
        for given in node["inputs"]:
            if given["kind"] == _KEYWORD:
                kwargs[given["name"]] = _argument(given["arg"])
            else:
                args.append(_argument(given["arg"]))
        return _Node(_function(node["target"]), args, kwargs, [*map(_argument, node["outputs"])])


def _names_in(nested: Any) -> list[_Name]:
    return [leaf for leaf in leaves(nested, _Name) if type(leaf) is _Name]


class _Graph:
    def __init__(self, graph: dict[str, Any]) -> None:
        self._descriptions = graph["tensor_values"]
        self._inputs = list(map(_argument, graph["inputs"]))
        self._nodes = list(map(_Node.of, graph["nodes"]))
        self._outputs = list(map(_argument, graph["outputs"]))
        last_uses = {
            name: index for index, node in enumerate(self._nodes) for name in _names_in(node[1:])
        }
        used = {*_names_in([node[1:3] for node in self._nodes]), *_names_in(self._outputs)}
        self.uses_input = [type(name) is not _Name or name in used for name in self._inputs]
        self._freed: list[list[_Name]] = [[] for _ in self._nodes]
        for name in last_uses.keys() - _names_in(self._outputs):
            self._freed[last_uses[name]].append(name)

    def run(self, substitute: Substitute, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._inputs, inputs, strict=True))

        def value_of(argument: Any) -> Any:
            if type(argument) is _Graph:
                return lambda *operands: argument.run(substitute, operands)
            return values[argument] if type(argument) is _Name else argument

        for node, freed in zip(self._nodes, self._freed, strict=True):
            names = leaves(node.results, _Name)
            first = self._descriptions.get(names[0].text) if names and names[0] else None
            args, kwargs = mapped(value_of, (node.args, node.kwargs), _Name)
            results = leaves(substitute(node.function, first)(*args, **kwargs))
            values.update(zip(names, results, strict=False))
            for name in freed:
                values.pop(name, None)
        return mapped(value_of, self._outputs, _Name)


class ExportedGraph:
    """A program's graph as a function of its weights and of the leaves of its arguments."""

    def __init__(self, module: dict[str, Any]) -> None:
        self._graph = _Graph(module["graph"])
        self._sources: list[str | None] = []  # for each input, its weight or None for an argument
        positions = {}
        for kind, spec in map(tagged, module["signature"]["input_specs"]):
            if kind not in (*_WEIGHTS, "user_input", "constant_input"):
                raise schema.Unsupported(f"it has an input of the kind {kind}")
            source = spec[_WEIGHTS[kind]] if kind in _WEIGHTS else None
            if kind != "constant_input":
                positions[source or _argument(spec["arg"])] = len(self._sources)
            self._sources.append(source)
        self._targets: list[int | None] = []  # for each output, the input that it overwrites
        for kind, spec in map(tagged, module["signature"]["output_specs"]):
            if kind == "user_input_mutation":
                self._targets.append(positions[_Name(spec["user_input_name"])])
            elif kind in ("buffer_mutation", "parameter_mutation"):
                self._targets.append(positions[spec[_WEIGHTS[kind.removesuffix("_mutation")]]])
            elif kind == "user_output":
                self._targets.append(None)
            else:
                raise schema.Unsupported(f"it has an output of the kind {kind}")

    def unused_arguments(self) -> list[int]:
        """Returns the leaves of the arguments that no node reads."""
        pairs = zip(self._sources, self._graph.uses_input, strict=True)
        are_used = [is_used for source, is_used in pairs if source is None]
        return [leaf for leaf, is_used in enumerate(are_used) if not is_used]

    def run(
        self,
        weights: Mapping[str, Any],
        arguments: Sequence[Any],
        substitute: Substitute = lambda function, _: function,
    ) -> list[Any]:
        """Returns the leaves of the result."""
        given = iter(arguments)
        inputs = [next(given) if name is None else weights[name] for name in self._sources]
        outputs = list(zip(self._targets, self._graph.run(substitute, inputs), strict=True))
        for target, value in outputs:
            if target is not None:
                inputs[target].copy_(value)
        return [value for target, value in outputs if target is None]
