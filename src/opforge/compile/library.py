"""The nodes that run on our hand-written kernels. Each has a *body*, as an eager operator has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..dispatch import costs, routing
from ..dispatch.operators import OPERATORS
from ..ops.attention import _attention
from ..ops.gemm import _grouped
from ..ops.quantised import _quantised
from ..ops.rows import _embedding
from ..runtime import recording
from ..runtime.plans import Layout
from ..spec.attention import HEADS_FIRST, SEQUENCE_FIRST, Operands, Options
from ..spec.epilogues import Epilogue
from ..spec.formulas import ADJACENT, REPEATED, Formula, Term
from ..spec.quantised import Format
from . import tracing
from .graphs import arguments, fake, packet
from .sizes import View, hint, is_ordinary, memory_order, shape_of

aten = torch.ops.aten
Body = Callable[..., Any]

NO_KERNEL = "the back end has no kernel for this operator"
_OTHER_TENSORS = f"{NO_KERNEL} on such tensors"

# Where PyTorch only matches our product, a smaller one is not worth leaving the plan for.
_LEAST_WORK_TO_LEAVE = 1 << 24


class Failure:
    """Stands for the int64 that a kernel sets if an index is out of range."""


@dataclass(frozen=True)
class Fused:
    """The target of a node that stands for several. Calling it calls its body."""

    name: str
    body: Body
    may_overwrite: bool = False  # its last argument, with its result

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, backend: Any, *args: Any) -> Any:
        return self.body(backend, *args)


class LaidOut:
    """The target of a node whose body gets the `Layout` of its result before its arguments."""

    @property
    def __name__(self) -> str:
        raise NotImplementedError


def are_alike(*nodes: Any) -> bool:
    """Tensors of one dtype, which the kernels take."""
    fakes = list(map(fake, nodes))
    if not all(is_ordinary(each) and hint(each.numel()) != 0 for each in fakes):
        return False
    return {each.dtype for each in fakes} in [{each} for each in routing.KERNEL_DTYPES]


def activation_of(node: Node) -> str | None:
    """Its name as a step of an epilogue, if it can be one."""
    if packet(node) in (aten.relu, aten.silu, aten.tanh, aten.gelu):
        return packet(node).__name__ + "_tanh" * (node.kwargs.get("approximate") == "tanh")
    return "relu6" if packet(node) is aten.hardtanh and node.args[1:] == (0, 6) else None


def fused(name: str) -> Callable[[Body], Fused]:
    return lambda body: Fused(name, body)


embedding_backward = Fused(
    "embedding_dense_backward+residual", _embedding.embedding_backward.body, may_overwrite=True
)


@fused("rms_norm")
def rms_norm(backend: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return backend.layer_norm_forward(x, 1, gain, None, eps, None, False)[0]


def order_of(node: Node) -> tuple[int, ...]:
    """Of the result's axes in memory, with the last one last."""
    last = fake(node).dim() - 1
    return (*(axis for axis in memory_order(fake(node)) if axis != last), last)


@fused("rotary")
def rotary(backend: Any, x: Tensor, cos: Tensor, sin: Tensor, order: tuple[int, ...]) -> Tensor:
    operands = [each.expand(x.shape).permute(order) for each in (x, cos, sin)]
    inverse = [order.index(axis) for axis in range(len(order))]
    return backend.rotary_product(*operands, False, False).permute(inverse)


# output *= total / total, for operands (totals, output)
_SPOILED = Formula(
    (
        Term("load", torch.float32, constant=0),
        Term("truediv", torch.float32, (0, 0)),
        Term("load", torch.float32, constant=1),
        Term("mul", torch.float32, (1, 2)),
    ),
    stores=((1, 3),),
    steps=(REPEATED, ADJACENT),
    outer_axes=3,
)


@fused("attention")
def attention(
    backend: Any, query: Tensor, key: Tensor, value: Tensor, bias: Any, scale: float, joins: bool
) -> Tensor:
    """`key` is transposed. A row whose scores are all -inf gives NaN, as a softmax does.

    If it `joins` the heads, the result is (batch, queries, heads, features).
    """
    order = SEQUENCE_FIRST if joins else HEADS_FIRST
    call = Operands(query, key.mT, value, bias), Options(scale, order=order)
    _attention.check_forward(*call)
    output, _, totals = backend.attention_forward(*call)
    layout = output.shape, totals.expand(output.shape).stride(), output.stride()
    table = [each for axes in layout for each in reversed(axes)]
    backend.evaluate(_SPOILED, table, recording.View(None, torch.int64), totals, output)
    return output.transpose(1, 2) if joins else output


@dataclass(frozen=True)
class Product:
    """Takes (input, weight, bias, the epilogue's tensor). With `sizes`, the weight is quantised."""

    sizes: tuple[int, ...] = ()
    epilogue: Epilogue = ()

    @property
    def __name__(self) -> str:
        name = f"linear_int{self.sizes[2]}" if self.sizes else "linear"
        return "+".join([name, *self.epilogue])

    def followed_by(self, step: str) -> "Product":
        return replace(self, epilogue=(*self.epilogue, step))

    def __call__(self, backend: Any, x: Tensor, weight: Tensor, bias: Any, other: Any) -> Tensor:
        if not self.sizes:
            return backend.matmul(x, weight, bias, None, self.epilogue, other)
        form, first = Format(*self.sizes[:3]), self.sizes[3]
        _quantised.check_linear(x, weight, bias, *self.sizes)
        return backend.quantised_linear(x, weight, form, first, bias, self.epilogue, other)


def as_hinted(node: Node) -> Tensor:
    shape, strides = [*map(hint, fake(node).shape)], [*map(hint, fake(node).stride())]
    return torch.empty_strided(shape, strides, dtype=fake(node).dtype, device="meta")


def _product_refusal(left: Node, right: Node, has_bias: bool) -> str | None:
    operands = as_hinted(left), as_hinted(right)
    reason = costs.stock_product_loses(*operands, has_bias)
    is_small = costs.product_work(operands[0].shape[-2], operands[1]) < _LEAST_WORK_TO_LEAVE
    is_close = reason in (costs.EVEN, costs.TOO_SMALL, costs.UNMEASURED)
    return None if is_small and is_close else reason


def _suits(node: Node) -> bool:
    """Whether kernels take its tensors: floats, and after the first also masks and indices."""
    fakes = [fake(each) for each in node.all_input_nodes if isinstance(fake(each), Tensor)]
    dtypes = [each.dtype for each in fakes]
    if not fakes or not all(map(is_ordinary, fakes)) or dtypes[0] not in routing.KERNEL_DTYPES:
        return False
    return {*dtypes} <= {*routing.KERNEL_DTYPES, *routing.INDEX_DTYPES}


def as_product(node: Node) -> tuple[Any, ...] | None:
    """The target and the arguments of a `Product` that does the same."""
    args = arguments(node)
    if node.target is _quantised.linear.overload:
        is_usual = _suits(node) and are_alike(node) and all(type(each) is int for each in args[3:])
        return (Product(args[3:]), *args[:3], None) if is_usual else None
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs or not _suits(node):
        return None
    bias, left, right = (None, *args)[-3:]
    assert left and right
    if bias and shape_of(bias) != shape_of(node)[1:]:
        return None
    if not are_alike(node, *node.all_input_nodes):
        return None
    if _product_refusal(left, right, bool(bias)):
        return None
    return Product(), left, right, bias, None


def _looked_up(backend: Any, packed: Tensor, indices: Any, failed: Tensor, *fields: Any) -> Tensor:
    _quantised.check_packed(packed, form := Format(*fields[:3]), packed)
    return backend.quantised_rows(packed, form, indices, fields[3], failed)


def _by_groups(backend: Any, left: Tensor, right: Tensor, ends: Tensor, failed: Tensor) -> Tensor:
    _grouped.check_operands(left, right, ends)
    return backend.grouped_product(left, right, ends, None, left.dtype, failed)


def _column_sums(backend: Any, x: Tensor, axes: int) -> Tensor:
    return backend.column_sums(x.view(x.shape[:axes].numel(), x.shape[axes:].numel()))


def _copied(backend: Any, x: Tensor, strides: Sequence[int]) -> Tensor:
    return backend.converted(x, x.dtype, strides)


def _leading_axes(node: Node, dim: Sequence[int] | None) -> int:
    """How many axes a sum covers, if they are the first of a contiguous tensor. Otherwise 0."""
    x = fake(node.args[0])
    axes = sorted(each % max(x.dim(), 1) for each in dim or ())
    is_plain = x.dtype is fake(node).dtype and hint(x.numel()) and View.of(x).is_contiguous()
    return len(axes) if is_plain and axes == [*range(len(axes))] else 0


class Lowering(NamedTuple):
    name: str
    body: Body
    args: Sequence[Any]
    is_settled: bool = True  # or else the body may still find that PyTorch is faster


def lowering(node: Node) -> Lowering | str:
    """Or the reason why there is none."""
    target, args = node.target, arguments(node)
    if isinstance(target, Fused | Product):
        return Lowering(target.__name__, target, args)
    if isinstance(target, LaidOut):
        own = View.of(fake(node))
        return Lowering(target.__name__, target, (Layout(own.shape, own.strides, own.dtype), *args))
    if not isinstance(target, tracing.Overload):
        return NO_KERNEL
    given = tracing.by_name(target, args, node.kwargs)
    if target is _quantised.values.overload and is_ordinary(fake(node)):
        has_indices = args[1] is None or fake(args[1]).dtype is torch.int64
        if has_indices and fake(node).dtype in routing.KERNEL_DTYPES:
            extended = *args[:2], Failure(), *args[2:]
            return Lowering(f"embedding_int{args[4]}", _looked_up, extended)
    if target is _grouped.grouped_product.overload and are_alike(*args[:2]):
        return Lowering("grouped_mm", _by_groups, (*args, Failure()))
    if not _suits(node):
        return _OTHER_TENSORS if node.all_input_nodes else NO_KERNEL
    if target is aten.sum.dim_IntList and (axes := _leading_axes(node, given["dim"])):
        return Lowering("sum", _column_sums, (args[0], axes))
    if target is aten.clone.default:
        return Lowering("clone", _copied, (args[0], View.of(fake(node)).strides))
    is_product = packet(node) in (aten.mm, aten.addmm, aten.bmm)
    if is_product and (reason := _product_refusal(args[-2], args[-1], len(args) == 3)):
        return reason
    declared = OPERATORS.get(f"{target.namespace}::{tracing.schema_name(target)}")
    if not (declared and declared.has_body):
        return NO_KERNEL
    planned = declared.planned
    values = list(given.values())
    return Lowering(planned.name(values), planned.body, values, is_settled=is_product)
