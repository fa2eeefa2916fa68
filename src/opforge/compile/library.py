"""Finds, for a node, the declared operator whose body does the same on our kernels.

A pass that fuses nodes makes the operator's record the target of the node that replaces them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..dispatch import costs, routing
from ..dispatch.operators import OPERATORS, Operator
from ..ops.gemm import _grouped
from ..ops.quantised import _quantised
from ..program.records import FAILED
from ..runtime.plans import Layout
from . import tracing
from .graphs import arguments, fake, first_input, packet
from .sizes import SymbolicView, hint, is_contiguous, is_ordinary, memory_order, shape_of

aten = torch.ops.aten

NO_KERNEL = "the back end has no kernel for this operator"
_OTHER_TENSORS = f"{NO_KERNEL} on such tensors"

LINEAR = OPERATORS["graph::linear"]
_QUANTISED_PRODUCTS = {
    _quantised.linear.overload: OPERATORS["graph::quantised_linear"],
    _quantised.linear_backward.overload: OPERATORS["graph::quantised_linear_backward"],
}
PRODUCTS = LINEAR, *_QUANTISED_PRODUCTS.values()

# Where PyTorch only matches our product, a smaller one is not worth leaving the plan for.
_LEAST_WORK_TO_LEAVE = 1 << 24


class BodyCall(NamedTuple):
    """A node as a call of a declared operator's body."""

    name: str  # what `explain()` calls it
    operator: str  # a key of `OPERATORS`
    args: Sequence[Any]
    is_settled: bool  # whether the cost model has no more to say, in the body, against our kernel


def are_alike(*nodes: Any) -> bool:
    """Returns whether all are tensors with elements, of one dtype that the kernels take."""
    tensors = list(map(fake, nodes))
    if not all(is_ordinary(tensor) and hint(tensor.numel()) != 0 for tensor in tensors):
        return False
    dtypes = {tensor.dtype for tensor in tensors}
    return len(dtypes) == 1 and dtypes.pop() in routing.KERNEL_DTYPES


def order_of(node: Node) -> tuple[int, ...]:
    """Returns the result's axes in the order of memory, except that the last one stays last."""
    last = fake(node).dim() - 1
    return (*(axis for axis in memory_order(fake(node)) if axis != last), last)


def as_hinted(node: Node) -> Tensor:
    """Returns a meta tensor with the node's layout in the call that is being compiled."""
    tensor = fake(node)
    shape = list(map(hint, tensor.shape))
    strides = list(map(hint, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def _product_refusal(left: Node, right: Node, has_bias: bool) -> str | None:
    """Returns the reason to leave a matrix product to PyTorch, if there is one."""
    operands = as_hinted(left), as_hinted(right)
    reason = costs.stock_product_loses(*operands, has_bias)
    is_small = costs.product_work(operands[0].shape[-2], operands[1]) < _LEAST_WORK_TO_LEAVE
    is_close = reason in (costs.EVEN, costs.TOO_SMALL, costs.UNMEASURED)
    return None if is_small and is_close else reason


def _suits_kernels(node: Node) -> bool:
    """Returns whether its tensors are floats or, after the first, also masks and indices."""
    tensors = [value for value in map(fake, node.all_input_nodes) if isinstance(value, Tensor)]
    dtypes = [tensor.dtype for tensor in tensors]
    if not tensors or not all(map(is_ordinary, tensors)) or dtypes[0] not in routing.KERNEL_DTYPES:
        return False
    return {*dtypes} <= {*routing.KERNEL_DTYPES, *routing.INDEX_DTYPES}


def as_product(node: Node, is_packed: Callable[[Node], bool]) -> tuple[Any, ...] | None:
    """Returns one of `PRODUCTS` and its arguments, with no epilogue yet, if it does the same.

    The cost model has no say about a product whose right operand `is_packed`.
    """
    args = arguments(node)
    if node.target in _QUANTISED_PRODUCTS:
        has_sizes = all(type(size) is int for size in args[-4:])
        is_usual = _suits_kernels(node) and are_alike(node) and has_sizes
        return (_QUANTISED_PRODUCTS[node.target], *args, (), None) if is_usual else None
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    bias, left, right = (None, *args)[-3:]
    assert left and right
    if not are_alike(node, *node.all_input_nodes):
        return None
    if bias and shape_of(bias) != shape_of(node)[1:]:
        return None
    if not is_packed(right) and _product_refusal(left, right, bool(bias)):
        return None
    return LINEAR, left, right, bias, (), None


def _leading_axes(node: Node, dim: Sequence[int] | None) -> int:
    """Returns how many axes a sum covers, if they are the first of a contiguous tensor, or 0."""
    x = fake(node.args[0])
    axes = sorted(axis % max(x.dim(), 1) for axis in dim or ())
    is_plain = x.dtype is fake(node).dtype and hint(x.numel()) and is_contiguous(first_input(node))
    return len(axes) if is_plain and axes == [*range(len(axes))] else 0


def _call(name: str, *args: Any, is_settled: bool = True) -> BodyCall:
    return BodyCall(OPERATORS[name].planned.name(args), name, args, is_settled)


def body_call(node: Node) -> BodyCall | str:
    """Returns the call that computes the node on our kernels, or the reason why there is none."""
    target = node.target
    args = arguments(node)
    if isinstance(target, Operator):
        if target.takes_layout:
            result = SymbolicView.of(fake(node))
            args = Layout(result.shape, result.strides, result.dtype), *args
        return _call(target.name, *args)
    if not isinstance(target, tracing.Overload):
        return NO_KERNEL

    # These two read their tensors' values in Python. In a graph, their kernels check them.
    if target is _quantised.values.overload and is_ordinary(fake(node)):
        has_indices = args[1] is None or fake(args[1]).dtype is torch.int64
        if has_indices and fake(node).dtype in routing.KERNEL_DTYPES:
            return _call("graph::quantised_rows", *args, FAILED)
    if target is _grouped.grouped_product.overload and are_alike(*args[:2]):
        return _call("graph::grouped_product", *args, FAILED)

    if not _suits_kernels(node):
        return _OTHER_TENSORS if node.all_input_nodes else NO_KERNEL
    given = tracing.by_name(target, args, node.kwargs)
    if target is aten.sum.dim_IntList and (axes := _leading_axes(node, given["dim"])):
        return _call("graph::column_sums", args[0], axes)
    if target is aten.clone.default:
        return _call("graph::copy", args[0], SymbolicView.of(fake(node)).strides)
    is_product = packet(node) in (aten.mm, aten.addmm, aten.bmm)
    if is_product and (reason := _product_refusal(args[-2], args[-1], len(args) == 3)):
        return reason
    name = f"{target.namespace}::{tracing.schema_name(target)}"
    if name not in OPERATORS or not OPERATORS[name].has_body:
        return NO_KERNEL
    return _call(name, *given.values(), is_settled=is_product)
