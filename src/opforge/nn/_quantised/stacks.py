"""The products, views and writes of a stack, which has a quantised matrix for each expert.

Its handlers go in front of those that the other modules have for a single matrix.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...dispatch.checks import FLOATS, axis
from ...ops.quantised import _experts
from ...runtime import internals
from .requantising import requantised
from .tensors import FUNCTIONS, OPERATORS, Handler, Quantised, ReadOnly, read_as_floats

aten = torch.ops.aten


def is_stack(weight: Any) -> bool:
    return type(weight) is Quantised and weight.stack_size > 0


def times_chosen(stack: Any, input: Tensor, indices: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies each row by the matrix that its index chooses, transposed or not."""
    sizes = stack.stack_size, *stack.form.numbers()
    return _experts.product(input, stack.packed, bias, indices, *sizes)


def _can_multiply(input: Tensor, rank: int, stack: Any) -> bool:
    if not (is_stack(stack) and stack.is_transposed) or isinstance(input, ReadOnly):
        return False
    is_plain = input.layout is torch.strided and not input.is_nested and input.dim() == rank
    return is_plain and input.dtype == stack.dtype and input.shape[-1] == stack.form.depth


def _grouped_mm(input: Tensor, stack: Any, offs: Any = None, *others: Any) -> Any:
    if offs is None or not _can_multiply(input, 2, stack) or offs.shape != stack.shape[:1]:
        return NotImplemented
    if any(other is not None for other in others):
        return NotImplemented
    ends = offs.long()
    sizes = ends.diff(prepend=ends.new_zeros(1), append=ends.new_full((1,), input.shape[0]))
    indices = torch.repeat_interleave(sizes, output_size=input.shape[0])  # refuses negative sizes
    return times_chosen(stack, input[:, None], indices[:, None]).squeeze(1)


def _bmm(input: Tensor, stack: Any) -> Any:
    """Skips rows of zeros, which is what Llama 4 gives the experts that a token has not chosen."""
    if not _can_multiply(input, 3, stack) or input.shape[0] != stack.stack_size:
        return NotImplemented
    experts = torch.arange(stack.stack_size, device=input.device)[:, None]
    return times_chosen(stack, input, experts.where(input.abs().amax(-1) != 0, stack.stack_size))


def _selected(stack: Quantised, dim: int, index: Any) -> Any:
    count = stack.stack_size
    if axis(dim, stack) or type(index) is not int or not -count <= index < count:
        return NotImplemented
    matrix = stack.matrix(index % count)
    # The two have different tensors for their bytes, so neither would learn of the other's reads.
    read_as_floats[stack.packed] = read_as_floats[matrix.packed] = True
    return matrix


def _permuted(stack: Quantised, order: Sequence[int]) -> Any:
    if [axis(dim, stack) for dim in order] != [0, 2, 1]:
        return NotImplemented
    return stack.part(0, stack.stop, transposed=True)


def _transposed(stack: Quantised, *dims: int) -> Any:
    is_swap = {axis(dim, stack) for dim in dims} == {1, 2}
    return _permuted(stack, (0, 2, 1)) if is_swap else NotImplemented


def _reshaped(stack: Quantised, shape: Sequence[int], **_: Any) -> Any:
    """Keeps the bytes if the shape stays, as it does on the way from `matmul` to `bmm`."""
    return stack.part(0, stack.stop) if tuple(shape) == stack.shape else NotImplemented


def _on_values(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


def _requantised(stack: Quantised, values: Any) -> Quantised:
    """Returns the values as a stack like this one. Each matrix takes them as a single one would."""
    has_format = is_stack(values) and values.form.format == stack.form.format
    if has_format and values.is_transposed == stack.is_transposed:
        return values
    if values.shape != stack.shape:
        return Quantised.stack_of(values, stack.form.format, stack.is_transposed)
    matrices = []
    for index, own_values in enumerate(values):
        matrix = stack.matrix(index)
        if stack.packed in read_as_floats:
            read_as_floats[matrix.packed] = True
        matrices.append(requantised(matrix, own_values))
    return Quantised.joined(matrices, len(matrices))


def _copy(copy: Handler, stack: Quantised, values: Tensor, *others: Any) -> Any:
    if not internals.needs_grad(values):  # or else `copy` refuses them
        values = values if values.dtype in FLOATS else values.to(stack.dtype)
        values = _requantised(stack, values.expand(stack.shape))
    return copy(stack, values, *others)


@internals.hidden_from_dynamo
def _set_data(set_data: Handler, stack: Quantised, values: Tensor) -> None:
    if values.dim() == 3 and values.numel() and values.dtype in FLOATS:  # or else it refuses them
        values = _requantised(stack, values.detach())
    set_data(stack, values)


def _add(table: dict[Any, Handler], key: Any, handler: Handler) -> None:
    """Gives `handler` the calls whose first argument is a stack."""
    usual = table.get(key, _on_values)
    table[key] = lambda first, *args, **kwargs: (handler if is_stack(first) else usual)(
        first, *args, **kwargs
    )


_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

_add(FUNCTIONS, _SET_DATA, partial(_set_data, FUNCTIONS[_SET_DATA]))
_OPERATORS: dict[Any, Handler] = {
    aten.copy_.default: partial(_copy, OPERATORS[aten.copy_.default]),
    aten.select.int: _selected,
    aten.permute.default: _permuted,
    aten.transpose.int: _transposed,
    aten.expand.default: _reshaped,
    aten.view.default: _reshaped,
    aten.t.default: _on_values,
    aten.slice.Tensor: _on_values,
    aten.embedding.default: _on_values,
}
for _operator, _handler in _OPERATORS.items():
    _add(OPERATORS, _operator, _handler)
OPERATORS.update({aten.bmm.default: _bmm, internals.GROUPED_MM: _grouped_mm})
