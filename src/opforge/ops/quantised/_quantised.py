"""Operators on a quantised matrix, which they take as its bytes and its rows, depth and bits.

`bits` is the number of a weight format, which for the first formats was their width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend, CpuBackend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...dispatch.planning import Unplanned
from ...runtime import internals
from ...runtime.plans import Layout
from ...spec.convolution import Convolution
from ...spec.epilogues import Epilogue
from ...spec.quantised import (
    FORMATS_BY_NUMBER,
    INT8_WEIGHTS,
    PANEL_ROWS,
    QuantisedForm,
    format_name,
)
from ...spec.recurrent import Cell
from ..conv import _convolution
from ..rnn import _rnn


def checked_form(packed: Tensor, rows: int, depth: int, bits: int, beside: Tensor) -> QuantisedForm:
    """Checks that `packed` holds a matrix of these sizes, or one with more rows."""
    if bits not in FORMATS_BY_NUMBER:
        raise check.ArgumentError(f"bits must be one of {[*FORMATS_BY_NUMBER]}, but got {bits}")
    if rows < 1 or depth < 1:
        raise check.ArgumentError(f"rows and depth must be positive, but got {(rows, depth)}")
    form = QuantisedForm.from_numbers(rows, depth, bits)
    check.buffer("packed", packed, torch.uint8, form.nbytes, beside)
    if packed.stride() != (1,):
        raise check.ArgumentError("packed must have one dimension, and be contiguous")
    return form


def _check_first(first: int, rows: int) -> None:
    if first % PANEL_ROWS or not 0 <= first < rows:
        raise check.ArgumentError(f"first must be a row that begins a panel, but got {first}")


def _checked_product(
    input: Tensor, packed: Tensor, bias: Tensor | None, rows: int, depth: int, bits: int, first: int
) -> QuantisedForm:
    given = check.present(bias=bias)
    check.alike(input=input, **given)
    form = checked_form(packed, rows, depth, bits, input)
    _check_first(first, rows)
    check.shape((*input.shape[:-1], depth), input=input)
    check.shape((rows - first,), **given)
    return form


@declare(
    "opforge::_quantised_linear(Tensor input, Tensor packed, Tensor? bias, int rows, int depth,"
    " int bits, int first) -> Tensor",
    label=lambda *args: f"linear_{format_name(args[-2])}",
    cpu_only=True,
)
def linear(
    backend: Backend,
    input: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    rows: int,
    depth: int,
    bits: int,
    first: int,
    epilogue: Epilogue = (),
    operand: Tensor | None = None,
) -> Tensor:
    """Returns input @ weight[first:rows].T + bias, and in a graph applies an epilogue to that."""
    form = _checked_product(input, packed, bias, rows, depth, bits, first)
    return backend.quantised_linear(input, packed, form, first, bias, epilogue, operand)


@linear.register_fake
def _product_like(
    input: Tensor, packed: Tensor, bias: Tensor | None, rows: int, depth: int, bits: int, first: int
) -> Tensor:
    _checked_product(input, packed, bias, rows, depth, bits, first)
    return input.new_empty(*input.shape[:-1], rows - first)


def _checked_gradient(grad: Tensor, packed: Tensor, *numbers: int) -> QuantisedForm:
    rows, depth, bits, first = numbers
    check.floats(grad=grad)
    form = checked_form(packed, rows, depth, bits, grad)
    _check_first(first, rows)
    check.shape((*grad.shape[:-1], rows - first), grad=grad)
    return form


@declare(
    "opforge::_quantised_linear_backward(Tensor grad, Tensor packed, int rows, int depth, int bits,"
    " int first) -> Tensor",
    label=lambda *args: f"linear_{format_name(args[-2])}_backward",
    cpu_only=True,
)
def linear_backward(
    backend: Backend,
    grad: Tensor,
    packed: Tensor,
    rows: int,
    depth: int,
    bits: int,
    first: int,
    epilogue: Epilogue = (),
    operand: Tensor | None = None,
) -> Tensor:
    """Returns grad @ weight[first:rows], and in a graph applies an epilogue to that."""
    form = _checked_gradient(grad, packed, rows, depth, bits, first)
    return backend.quantised_linear_backward(grad, packed, form, first, epilogue, operand)


@linear_backward.register_fake
def _gradient_like(grad: Tensor, packed: Tensor, *numbers: int) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], _checked_gradient(grad, packed, *numbers).depth)


@linear.derivative()
def _linear_grads(
    grad_output: Tensor, packed: Tensor, rows: int, depth: int, bits: int, first: int, needs: Any
) -> Grads:
    """Passes the gradient through the rounding of the input unchanged."""
    grads = {"bias": grad_output[None].flatten(0, -2).sum(0)} if "bias" in needs else {}
    if "input" in needs:
        grads["input"] = linear_backward(grad_output, packed, rows, depth, bits, first)
    return grads


def checked_convolution(
    input: Tensor, packed: Tensor, bias: Tensor | None, shape: Sequence[int], *options: Any
) -> tuple[Convolution, Layout]:
    """Checks a call of `convolution`. Returns its description and the result's layout."""
    given = check.present(bias=bias)
    check.alike(input=input, **given)
    how, result = _convolution.checked(input, shape, *options)
    if how.taps > 1 and shape[0] % PANEL_ROWS:
        raise check.ArgumentError(f"shape must begin with whole panels, but got {list(shape)}")
    checked_form(packed, how.taps * shape[0], shape[1], INT8_WEIGHTS.number, input)
    check.shape(shape[:1], **given)
    is_last = input.dim() == 4 and internals.is_channels_last(input)
    return how, _convolution.images_layout(result, input.dtype, is_last)


@declare(
    "opforge::_quantised_convolution(Tensor input, Tensor packed, Tensor? bias, int[] shape,"
    " int[] stride, int[] padding, int[] dilation) -> Tensor",
    label="convolution_int8",
    cpu_only=True,
)
def convolution(
    backend: Backend, input: Tensor, packed: Tensor, bias: Any, *options: Any
) -> Tensor:
    """Convolves with a weight of this `shape`. Autograd, above it, differentiates stock's call."""
    how, layout = checked_convolution(input, packed, bias, *options)
    images = backend.quantised_convolution(_convolution.as_images(input), packed, bias, how, layout)
    return _convolution.like(input, images)


@convolution.register_fake
def _convolved_like(input: Tensor, *others: Any) -> Tensor:
    shape, strides, _ = checked_convolution(input, *others)[1]
    return _convolution.like(input, input.new_empty_strided(shape, strides))


def _rows_label(like: Tensor, packed: Tensor, indices: Tensor | None, *numbers: int) -> str:
    return f"{'rows' if indices is None else 'embedding'}_{format_name(numbers[-1])}"


@declare("internal::quantised_rows", label=_rows_label, cpu_only=True)
def _rows(
    backend: Backend,
    like: Tensor,
    packed: Tensor,
    indices: Tensor | None,
    rows: int,
    depth: int,
    bits: int,
) -> Tensor:
    """Returns rows of the matrix in the dtype of `like`, which is there to pick the back end."""
    check.floats(dtype=like)
    form = checked_form(packed, rows, depth, bits, like if indices is None else indices)
    return backend.quantised_rows(packed, form, indices, like.dtype)


def check_not_meta(name: str, tensor: Tensor, packed: Tensor) -> None:
    """Refuses meta indices, for which PyTorch's lookups would return uninitialised memory."""
    if tensor.is_meta and not packed.is_meta:
        raise check.ArgumentError(
            f"a quantised weight on {packed.device} got {name} on the meta device. A state dict"
            " leaves out buffers that are not persistent, such as position_ids, so loading it does"
            " not fill them. Build the model on the CPU, or under accelerate.init_empty_weights(),"
            " which keeps its buffers there"
        )


@declare(
    "opforge::_quantised_rows(Tensor packed, Tensor? indices, int rows, int depth, int bits,"
    " ScalarType dtype) -> Tensor"
)
def values(
    packed: Tensor, indices: Tensor | None, rows: int, depth: int, bits: int, dtype: torch.dtype
) -> Tensor:
    """Returns weight[indices], or without indices the whole weight."""
    if indices is not None:
        if indices.dtype not in (torch.int64, torch.int32):
            raise check.ArgumentError(f"indices must be int64 or int32, but got {indices.dtype}")
        check.has_memory("indices", indices)
        indices = indices.long()
        for end in map(int, indices.aminmax()) if indices.numel() else ():
            if not 0 <= end < rows:
                raise IndexError(f"index out of range: indices has {end}, of {rows} rows")
    return _rows(packed.new_empty(0, dtype=dtype), packed, indices, rows, depth, bits)


@values.register_fake
def _values_like(
    packed: Tensor, indices: Tensor | None, rows: int, depth: int, bits: int, dtype: torch.dtype
) -> Tensor:
    if indices is not None:  # a call with any meta tensor comes here
        check_not_meta("indices", indices, packed)
    return packed.new_empty(*((rows,) if indices is None else indices.shape), depth, dtype=dtype)


@declare(
    "internal::quantised_recurrence",
    label=lambda cell, *args: f"{cell.name}_{format_name(args[-1])}",
    cpu_only=True,
)
def recurrence(
    backend: CpuBackend,
    cell: Cell,
    sizes: Any,
    tensors: Sequence[Tensor],
    flags: Any,
    shapes: Sequence[Sequence[int]],
    bits: int,
) -> Any:
    """Runs `_rnn.infer` with bytes in place of each matrix. `shapes` are the parameters' own."""
    x = tensors[0]
    first = len(tensors) - len(shapes)
    stand_ins = list(tensors)
    for index, shape in enumerate(shapes, first):
        if len(shape) == 2:
            checked_form(tensors[index], shape[0], shape[1], bits, x)
            stand_ins[index] = x.new_empty(shape)
        elif tensors[index].dtype is torch.uint8:
            raise Unplanned
    stack, options = _rnn.plannable_stack(cell, sizes, stand_ins, flags)
    stack = stack._replace(params=tensors[first:], weight_format=FORMATS_BY_NUMBER[bits])
    return _rnn.infer_stack(backend, stack, options, flags)


declare(
    "graph::quantised_linear",
    label=lambda *args: "+".join([f"linear_{format_name(args[5])}", *args[-2]]),
)(linear.body)
declare(
    "graph::quantised_linear_backward",
    label=lambda *args: "+".join([f"linear_{format_name(args[4])}_backward", *args[-2]]),
)(linear_backward.body)


@declare("graph::quantised_rows", label=lambda *args: f"embedding_{format_name(args[4])}")
def _rows_in_graph(
    backend: Backend,
    packed: Tensor,
    indices: Tensor | None,
    rows: int,
    depth: int,
    bits: int,
    dtype: torch.dtype,
    failed: Tensor,
) -> Tensor:
    """Returns `values`, and sets `failed` if an index is out of range."""
    form = checked_form(packed, rows, depth, bits, packed)
    return backend.quantised_rows(packed, form, indices, dtype, failed)
