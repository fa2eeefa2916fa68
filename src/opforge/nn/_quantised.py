"""A quantised weight. It has the shape and the dtype of the original, but holds only its bytes.

Products and lookups read the bytes, and any other operator gets the values that they stand for. So
a model's own code can go on using the weight. A write replaces all of it, or raises.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from ..backends.reference.quantised import quantise
from ..dispatch import routing
from ..dispatch.checks import ArgumentError
from ..ops import _quantised
from ..ops._rnn_layer import sizes_of
from ..runtime import internals
from ..runtime.memory import dense_strides
from ..spec.quantised import PANEL_ROWS, VERSION, Format
from ..spec.recurrent import GRU, LSTM, Cell

aten = torch.ops.aten

_NO_WRITE = (
    "{} cannot change a weight that opforge.freeze has quantised, or a view of one. Replace all of"
    " it with weight.copy_(values) or load_state_dict, or change the model before you freeze it"
)
_NO_GRADIENT = (
    "a weight that opforge.freeze has quantised has no gradient. Train the model before you freeze"
    " it, or train an adapter beside the weight"
)


class _ReadOnly(Tensor):
    """Values that refuse a write, which would otherwise go to a temporary copy and be lost."""

    def values_held(self) -> Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return f"quantised {self.values_held()!r}"

    def numpy(self, *, force: bool = False) -> Any:
        array = self.values_held().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.values_held().tolist()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func in _FUNCTIONS
            and (result := _FUNCTIONS[func](*args, **kwargs)) is not NotImplemented
        ):
            return result
        with internals.without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (
            func in _OPERATORS
            and (result := _OPERATORS[func](*args, **kwargs)) is not NotImplemented
        ):
            return result
        if any(isinstance(each, _ReadOnly) for each in internals.written_by(func, args, kwargs)):
            raise RuntimeError(_NO_WRITE.format(func))
        # In inference mode, a composite arrives whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        result = func(*with_values(args), **with_values(kwargs))
        if func.is_view:
            with torch.inference_mode(args[0].is_inference()):
                return internals.map_only(Tensor, _View, result)
        return result


def with_values(nested: Any) -> Any:
    return internals.map_only(_ReadOnly, lambda each: each.values_held(), nested)


class _View(_ReadOnly):
    """Any view of a quantised weight that no kernel can read."""

    held: Tensor

    def __new__(cls, held: Tensor) -> "_View":
        self = internals.wrapper(cls, held.shape, held.stride(), held.dtype, held.device)
        self.held = held
        return self

    def values_held(self) -> Tensor:
        return self.held

    def __tensor_flatten__(self) -> Any:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "_View":
        return _View(inner["held"])


class Quantised(_ReadOnly):
    """The rows from `first` to `stop` of a packed matrix, or if `is_turned`, their transpose.

    A convolution's weight has a `window` of taps, and each tap has a matrix's worth of rows.
    """

    packed: Tensor
    form: Format
    first: int
    stop: int
    is_turned: bool
    window: tuple[int, ...]
    summary: str  # of those five, which a compiled graph compares faster than it could them

    def __new__(
        cls,
        packed: Tensor,
        form: Format,
        dtype: torch.dtype,
        is_turned: bool,
        span: Any = None,
        window: tuple[int, ...] = (),
    ) -> "Quantised":
        first, stop = span or (0, form.rows)
        rows = (stop - first) // math.prod(window)
        shape = (form.depth, rows) if is_turned else (rows, form.depth, *window)
        self = internals.wrapper(cls, shape, dense_strides(shape), dtype, packed.device)
        self.packed, self.form, self.is_turned = packed, form, is_turned
        self.first, self.stop, self.window = first, stop, window
        self.summary = repr((form, is_turned, first, stop, window))
        return self

    @staticmethod
    def of(values: Tensor, bits: int, is_turned: bool) -> "Quantised":
        """A `ValueError` says why the values cannot be quantised."""
        with torch.inference_mode(False), torch.no_grad(), routing.past_take_overs():
            rows, window = with_values(values.t() if is_turned else values), (*values.shape[2:],)
            rows = rows.flatten(2).permute(2, 0, 1).flatten(0, 1) if window else rows
            form = Format(len(rows), rows.shape[1], bits)
            return Quantised(quantise(rows, bits), form, rows.dtype, is_turned, None, window)

    def with_bytes(self, packed: Tensor, dtype: torch.dtype) -> "Quantised":
        span = self.first, self.stop
        return Quantised(packed, self.form, dtype, self.is_turned, span, self.window)

    def _view(self, is_turned: bool, *span: int) -> "Quantised":
        with torch.inference_mode(self.is_inference()):
            return Quantised(self.packed, self.form, self.dtype, is_turned, span, self.window)

    def is_whole(self) -> bool:
        return self.stop - self.first == self.form.rows

    def values_held(self) -> Tensor:
        """Contiguous, as the strides say."""
        rows = _quantised.values(self.packed, None, self.stop, *self.form[1:], self.dtype)
        if self.window:
            return rows.view(*self.window, *self.shape[:2]).movedim((-2, -1), (0, 1)).contiguous()
        return (rows[self.first :].t() if self.is_turned else rows[self.first :]).contiguous()

    def times(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """input @ rows.T + bias, whether or not it `is_turned`."""
        _, depth, bits = self.form
        if not (skipped := self.first % PANEL_ROWS):
            return _quantised.linear(input, self.packed, bias, self.stop, depth, bits, self.first)
        bias = None if bias is None else F.pad(bias, (skipped, 0))
        wider = _quantised.linear(
            input, self.packed, bias, self.stop, depth, bits, self.first - skipped
        )
        return wider[..., skipped:].contiguous()

    def __tensor_flatten__(self) -> Any:
        span = self.first, self.stop
        return ["packed"], (tuple(self.form), self.dtype, self.is_turned, span, self.window)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], facts: Any, *_: Any) -> "Quantised":
        return Quantised(inner["packed"], Format(*facts[0]), *facts[1:])

    def __reduce_ex__(self, protocol: Any) -> Any:
        facts = self.__tensor_flatten__()[1]
        return unpickled, (VERSION, self.packed, facts, isinstance(self, Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        version, packed, *others = self.__reduce_ex__(0)[1]
        return unpickled(version, packed.clone(), *others)

    def share_memory_(self) -> "Quantised":
        self.packed.share_memory_()
        return self

    def requires_grad_(self, mode: bool = True, *, requires_grad: bool = True) -> "Quantised":
        if mode and requires_grad:
            raise RuntimeError(_NO_GRADIENT)
        return self


def check_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(f"its format has version {version}, and this opforge reads {VERSION}")


def unpickled(version: int, packed: Tensor, facts: Any, is_parameter: bool) -> Tensor:
    """Pickles name this function."""
    check_version(version)
    weight = Quantised.__tensor_unflatten__({"packed": packed}, facts)
    return Parameter(weight, requires_grad=False) if is_parameter else weight


def become(weight: Tensor, quantised: Quantised) -> None:
    """Changes the very object, so that whoever holds it, such as an optimizer, sees the change."""
    with torch.inference_mode(False):
        twin = quantised.detach()
        twin = Parameter(twin, requires_grad=False) if isinstance(weight, Parameter) else twin
    internals.swap(weight, twin)
    if twin.requires_grad and not twin.is_inference():  # an earlier graph may still lead to it
        twin.register_hook(_refuse_gradient)


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError(_NO_GRADIENT)


def _requantised(weight: Quantised, values: Tensor) -> Quantised:
    is_alike = type(values) is Quantised and values.is_whole()
    if is_alike and (values.form.bits, values.is_turned) == (weight.form.bits, weight.is_turned):  # type: ignore[attr-defined]
        return values  # type: ignore[return-value]
    if internals.needs_grad(values):
        raise RuntimeError(_NO_GRADIENT)
    try:
        return Quantised.of(values, weight.form.bits, weight.is_turned)
    except ValueError as error:
        raise ValueError(f"the new weight cannot be quantised: {error}") from None


# Above autograd. Each returns `NotImplemented` for a call that is not its kind.


def _product(input: Tensor, weight: Any, bias: Tensor | None, is_turned: bool) -> Any:
    if type(weight) is not Quantised or weight.is_turned != is_turned or weight.window:
        return NotImplemented
    if isinstance(input, _ReadOnly) or input.is_nested or input.layout != torch.strided:
        return NotImplemented
    if bias is not None and bias.shape != (weight.stop - weight.first,):
        return NotImplemented
    if torch.is_autocast_enabled(device := input.device.type) and input.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        return weight.times(input.to(dtype), None if bias is None else bias.to(dtype))
    return weight.times(input, bias) if input.dtype == weight.dtype else NotImplemented


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(input, weight, bias, False)


def _addmm(input: Tensor | None, mat1: Tensor, mat2: Tensor, **others: Any) -> Any:
    return NotImplemented if others or mat1.dim() != 2 else _product(mat1, mat2, input, True)


def _recurrence(cell: Cell, stock: Any, x: Tensor, *others: Any, **named: Any) -> Any:
    """Takes the arguments of a layer, padded or packed, or those of a cell."""
    is_step = stock in (torch.gru_cell, torch.lstm_cell)
    if not (named or internals.is_more_than_arithmetic(x, *others)):
        is_ragged = not is_step and isinstance(others[2], list | tuple)
        given: tuple[Any, ...] = others if is_ragged else (None, *others)
        sizes, hx, *rest = given
        params = [each for each in rest if each is not None] if is_step else rest[0]
        if bits := _common_bits(params, x.dtype):
            stored = [getattr(each, "packed", each) for each in params]
            call = sizes_of(sizes), (x, *([hx] if cell is GRU else hx), *stored)
            flags, shapes = None if is_step else tuple(rest[1:]), [each.shape for each in params]
            if (
                result := _quantised.recurrence.attempt(cell, *call, flags, shapes, bits)
            ) is not None:
                return result
    return stock(x, *with_values(others), **with_values(named))


def _common_bits(params: Sequence[Any], dtype: torch.dtype) -> int | None:
    """Those of a layer's matrices, if all are quantised alike."""
    kinds = {
        type(each) is Quantised
        and each.is_whole()
        and not each.is_turned
        and each.dtype == dtype
        and each.form.bits
        for each in params
        if each.dim() == 2
    }
    return kinds.pop() if len(kinds) == 1 else None


def _attend(*args: Any, **kwargs: Any) -> Any:
    """With strided inputs, PyTorch would multiply by a batch of views of the weight."""
    dense = {id(each): each.contiguous() for each in args[:3]}
    with internals.without_subclass_functions():
        return F.multi_head_attention_forward(
            *[dense[id(each)] for each in args[:3]], *args[3:], **kwargs
        )


def _set_requires_grad(weight: Tensor, mode: bool) -> None:
    if mode:
        raise RuntimeError(_NO_GRADIENT)


def _set_data(weight: Tensor, values: Tensor) -> None:
    if type(weight) is not Quantised:
        if isinstance(weight, _ReadOnly):
            raise RuntimeError(_NO_WRITE.format("assigning to .data"))
        weight.data = with_values(values)
    elif values.dim() != weight.dim() or not values.numel() or not values.is_floating_point():
        raise RuntimeError(_NO_WRITE.format("data that is not floats with as many dimensions"))
    else:
        become(weight, _requantised(weight, values.detach()))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.multi_head_attention_forward: _attend,
    **{stock: partial(_recurrence, GRU, stock) for stock in (torch.gru, torch.gru_cell)},
    **{stock: partial(_recurrence, LSTM, stock) for stock in (torch.lstm, torch.lstm_cell)},
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
}


# Below autograd, where PyTorch's own functions end up.


def _of_weight(handler: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator whose first argument has to be quantised."""
    return lambda first, *args, **kwargs: (
        handler(first, *args, **kwargs) if type(first) is Quantised else NotImplemented
    )


@_of_weight
def _alias(weight: Quantised) -> Quantised:
    return weight._view(weight.is_turned, weight.first, weight.stop)


@_of_weight
def _permuted(weight: Quantised, order: Sequence[int] = (1, 0)) -> Any:
    if list(order) != [1, 0]:
        return NotImplemented
    return weight._view(not weight.is_turned, weight.first, weight.stop)


@_of_weight
def _sliced(
    weight: Quantised, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    rows = range(weight.first, weight.stop)[start:end]
    if dim != weight.is_turned or step != 1 or weight.window or not rows:
        return NotImplemented
    return weight._view(weight.is_turned, rows.start, rows.stop)


@_of_weight
def _split(weight: Quantised, sizes: Any, dim: int = 0) -> Any:
    parts = torch.empty(weight.shape[dim], device="meta").split(sizes)
    return [weight.narrow(dim, each.storage_offset(), len(each)) for each in parts]


@_of_weight
def _converted(weight: Quantised, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if not (dtype := dtype or weight.dtype).is_floating_point:
        return NotImplemented
    return weight.with_bytes(weight.packed.to(device, copy=True), dtype)


@_of_weight
def _copy(weight: Quantised, values: Tensor, non_blocking: bool = False) -> Any:
    if not weight.is_whole():
        return NotImplemented
    if values.shape != weight.shape or not values.is_floating_point():
        values = values.to(weight.dtype).expand(weight.shape)
    weight.packed.copy_(_requantised(weight, values).packed)
    return weight


@_of_weight
def _embedding(weight: Quantised, indices: Tensor, *_: Any) -> Any:
    if weight.is_turned or weight.first or weight.window:
        return NotImplemented
    return _quantised.values(weight.packed, indices, weight.stop, *weight.form[1:], weight.dtype)


def _convolution(input: Tensor, weight: Any, bias: Tensor | None, *options: Any) -> Any:
    *steps, is_transposed, _, groups = options
    is_own = type(weight) is Quantised and weight.window and not is_transposed and groups == 1
    if not is_own or isinstance(input, _ReadOnly) or input.dtype != weight.dtype:
        return NotImplemented
    call: Any = input, weight.packed, bias, weight.shape, *steps
    try:
        _quantised.checked_convolution(*call)
    except ArgumentError:  # PyTorch knows which, and says so
        return NotImplemented
    return _quantised.convolution(*call)


_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: _permuted,
    aten.permute.default: _permuted,
    aten.slice.Tensor: _sliced,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    internals.TO_COPY: _converted,
    aten.copy_.default: _copy,
    aten.embedding.default: _embedding,
    aten.convolution.default: _convolution,
    aten.mm.default: partial(_addmm, None),
    aten.addmm.default: _addmm,
}
