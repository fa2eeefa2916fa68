"""Gives an operator the form of a Python function."""

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pkgutil import walk_packages
from typing import Any

import torch

from ..dispatch import routing
from ..dispatch.checks import ArgumentError
from ..dispatch.operators import Operator, declared_in
from ..runtime import internals

# The position at which Python callers may pass `approximate`, which the schema takes by keyword.
_APPROXIMATE_AT = {"npu_gelu": 1, "npu_gelu_backward": 2}
# The arguments that `out=` stands for, where it is a tuple.
_OUTS = {
    **dict.fromkeys(["npu_apply_adam", "npu_apply_adam_w"], ("var", "m", "v")),
    "npu_fused_infer_attention_score": ("attention_out", "softmax_lse"),
}


def keywords_for_schema(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Moves to `kwargs` what Python may pass in ways that the schema has not. Returns the rest."""
    if "out" in kwargs and kwargs["out"] is None:
        del kwargs["out"]
    if name in _OUTS and "out" in kwargs:
        out = kwargs.pop("out")
        names = _OUTS[name]
        if not isinstance(out, tuple | list) or len(out) != len(names):
            raise ArgumentError(f"out must be a tuple of tensors, ({', '.join(names)})")
        kwargs.update(zip(names, out, strict=True))
    if _APPROXIMATE_AT.get(name) == len(args) - 1 and "approximate" not in kwargs:
        kwargs["approximate"] = args[-1]
        return args[:-1]
    return args


def _nodes(values: Iterable[Any]) -> Iterator[Any]:
    """Yields the autograd node of each tensor, within lists too."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _nodes(value)
        elif isinstance(value, torch.Tensor):
            yield value.grad_fn


def _forbid_recovery(results: Iterable[Any], arguments: Iterable[Any]) -> None:
    """Marks the nodes that a call made, so that its backward pass raises if a kernel fails."""
    seen = {None, *_nodes(arguments)}
    waiting = list(_nodes(results))
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            node.metadata[routing.MUST_RAISE] = True
            waiting += [following for following, _ in node.next_functions]


def _function(name: str, operator: Operator) -> Callable[..., Any]:
    """Returns the Python function for all the overloads of an operator's name."""
    packet = getattr(torch.ops.opforge, name)
    schemas = [internals.schema(getattr(packet, overload)) for overload in packet.overloads()]
    takes_self = "(Tensor self" in schemas[0]

    def call(*args: Any, **kwargs: Any) -> Any:
        if takes_self and "input" in kwargs and "self" not in kwargs:
            kwargs["self"] = kwargs.pop("input")
        args = keywords_for_schema(name, args, kwargs)
        if internals.is_exporting_onnx():
            return operator(*args, **kwargs)
        result = packet(*args, **kwargs)
        if not torch.compiler.is_compiling() and routing.forcing and routing.is_forced():
            _forbid_recovery([result], [*args, *kwargs.values()])
        return result

    call.__name__ = call.__qualname__ = name
    call.__doc__ = "\n".join(schemas)
    return call


def public_functions(package: str) -> dict[str, Callable[..., Any]]:
    """Imports every module of the package, and returns the public operators as functions."""
    for module in walk_packages(import_module(package).__path__, f"{package}."):
        import_module(module.name)
    functions = {}
    for operator in declared_in("opforge"):
        name = operator.__name__
        if (operator.is_public or not name.startswith("_")) and name not in functions:
            functions[name] = _function(name, operator)
    return functions
