"""The tensor subclasses of a quantised weight and of its views, and how they dispatch a call."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakTensorKeyDictionary

from ...dispatch import routing
from ...ops.quantised import _quantised
from ...ops.quantised._quantising import quantise
from ...runtime import internals
from ...runtime.memory import dense_strides
from ...spec.quantised import VERSION, QuantisedForm, WeightFormat
from ...spec.stacks import STACK_VERSION
from . import refusals

Handler = Callable[..., Any]  # returns `NotImplemented` for a call that is not its kind

FUNCTIONS: dict[Any, Handler] = {}  # above autograd
OPERATORS: dict[Any, Handler] = {}  # below it, where PyTorch's own functions end up

# The bytes whose values have been handed out as floats, from which new values may be computed.
read_as_floats = WeakTensorKeyDictionary()

_SHARDING = "torch.distributed.fsdp", "torch.distributed.tensor"
_COPIES_TO_TRAIN = "peft.utils.other"  # makes a trainable copy of each of the `modules_to_save`


class ReadOnly(Tensor):
    """Values that refuse a write, which would otherwise go to a temporary copy and be lost."""

    packed: Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(refusals.NO_REBUILDING)

    def whole(self) -> "Quantised":
        """Returns the contiguous weight to which this one's strides and storage offset refer."""
        raise NotImplementedError

    def values_held(self) -> Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return f"quantised {self.values_held()!r}"

    def __format__(self, spec: str) -> str:
        return format(self.values_held(), spec)

    def numpy(self, *, force: bool = False) -> Any:
        array = _read(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return _read(self).tolist()

    def data_ptr(self) -> int:
        """Returns the address of the bytes. Libraries compare addresses to find tied weights."""
        return self.packed.data_ptr()

    # PyTorch's own forms of these two would take `STRAY_KEY` for the device.

    def new(self, *args: Any, **kwargs: Any) -> Any:
        return self.packed.new_empty(0, dtype=self.dtype).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.new().new_tensor(*args, **kwargs)

    def share_memory_(self) -> Any:
        self.packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.packed.is_shared()

    def requires_grad_(self, mode: bool = True, *, requires_grad: bool = True) -> Any:
        if mode and requires_grad:
            raise RuntimeError(refusals.NO_GRADIENT)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FUNCTIONS and (result := FUNCTIONS[func](*args, **kwargs)) is not NotImplemented:
            return result
        with internals.without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    @internals.hidden_from_dynamo
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in OPERATORS and (result := OPERATORS[func](*args, **kwargs)) is not NotImplemented:
            return result
        if refusals.is_called_by(*_SHARDING):
            raise RuntimeError(refusals.NO_SHARDING)
        if any(isinstance(tensor, ReadOnly) for tensor in internals.written_by(func, args, kwargs)):
            raise RuntimeError(refusals.NO_WRITE.format(func))
        # In inference mode, a composite arrives whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return _on_values(func, args, kwargs)


def with_values(nested: Any) -> Any:
    return internals.map_only(ReadOnly, lambda tensor: tensor.values_held(), nested)


def _read(source: ReadOnly) -> Tensor:
    read_as_floats[source.packed] = True
    return source.values_held()


def _on_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator on floats. If it returns views of them, these become views of the bytes."""
    has_source = bool(args) and isinstance(args[0], ReadOnly)
    if has_source and func.is_view:
        return _views(func, args, kwargs)
    if has_source:
        check = partial(_quantised.check_not_meta, f"an argument of {func}", packed=args[0].packed)
        internals.map_only(Tensor, check, args[1:])
    given, named = internals.map_only(ReadOnly, _read, (args, kwargs))
    result = func(*given, **named)
    # Not every schema declares its aliases: `unsafe_split`'s does not.
    first = result[0] if isinstance(result, list | tuple) and result else result
    if has_source and isinstance(first, Tensor) and internals.shares_storage(first, given[0]):
        return _views(func, args, kwargs)
    return result


def _views(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Finds the views' shapes and strides on memory that is never touched."""
    source, *others = args
    whole = source.whole()
    memory = whole.packed.new_empty(whole.numel(), dtype=whole.dtype)
    found = func(_laid_out_like(source, memory), *with_values(others), **with_values(kwargs))

    def view(like: Tensor) -> View:
        if like.is_conj() or like.is_neg() or like.is_nested:
            raise RuntimeError(refusals.NO_MEMORY.format(func))
        return View.of(whole, like.shape, like.stride(), like.storage_offset(), like.dtype)

    with torch.inference_mode(source.is_inference()):
        return internals.map_only(Tensor, view, found)


def _laid_out_like(like: Tensor, memory: Tensor, skipped: int = 0) -> Tensor:
    """Takes the flat values of `like.whole()`, without the first `skipped`."""
    memory = memory if like.dtype == memory.dtype else memory.view(like.dtype)
    return memory.as_strided(like.shape, like.stride(), like.storage_offset() - skipped)


def extent(tensor: Tensor) -> int:
    """Returns the number of elements from a tensor's first in memory to its last."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in pairs)


class View(ReadOnly):
    """Any view of a quantised weight that no kernel can read.

    It decodes the bytes whenever it is read, and so follows a write to the weight.
    """

    base: "Quantised"

    @staticmethod
    def of(base: "Quantised", shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> "View":
        self = internals.wrapper(View, shape, strides, offset, dtype, base.device)
        self.base = base
        return self

    @property
    def packed(self) -> Tensor:  # type: ignore[override]
        return self.base.packed

    def whole(self) -> "Quantised":
        return self.base

    def values_held(self) -> Tensor:
        base = self.base
        start = self.storage_offset()
        end = start + extent(self)
        has_rows = not base.is_transposed and base.dim() == 2 and self.dtype == base.dtype
        if not (has_rows and type(start) is type(end) is int and self.numel()):
            return _laid_out_like(self, base.values_held().view(-1))
        depth = base.form.depth
        rows = base.rows(start // depth, math.ceil(end / depth))
        return _laid_out_like(self, rows.view(-1), start // depth * depth)

    def __tensor_flatten__(self) -> Any:
        return ["base"], (self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], facts: Any, shape: Any, strides: Any) -> "View":
        return View.of(inner["base"], shape, strides, *facts)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __setstate__(self, state: Any) -> None:
        """Opens an older pickle, which holds the view's values."""
        internals.swap(self, state["held"].detach())


def as_rows(values: Tensor, is_transposed: bool) -> Tensor:
    """Returns the matrix that is packed for a weight with these values."""
    rows = with_values(values.t() if is_transposed else values)
    return rows.flatten(2).permute(2, 0, 1).flatten(0, 1) if rows.dim() > 2 else rows


class Quantised(ReadOnly):
    """The rows from `first` to `stop` of a packed matrix, or if `is_transposed`, their transpose.

    A convolution's weight has a `window` of taps, and each tap has a matrix's worth of rows. A
    stack has `stack_size` whole matrices along its first axis, and its `form` is that of one.

    The strides are those that the same view of a float weight would have, so that `contiguous()`
    and `reshape()` copy when they would for that.
    """

    form: QuantisedForm
    first: int
    stop: int
    is_transposed: bool
    window: tuple[int, ...]
    is_transposed_view: bool  # of the weight, which may itself be the transpose of the matrix
    stack_size: int  # or 0
    summary: str  # of all those, which a compiled graph compares faster than it could them

    @staticmethod
    def around(
        packed: Tensor,
        form: QuantisedForm,
        dtype: torch.dtype,
        is_transposed: bool,
        span: Any = None,
        window: tuple[int, ...] = (),
        is_transposed_view: bool = False,
        stack_size: int = 0,
    ) -> "Quantised":
        """Wraps bytes without copying them. Pickles hold the other arguments, in this order."""
        first, stop = span or (0, form.rows)
        shape = (stop - first) // math.prod(window), form.depth, *window
        strides = dense_strides(shape) if is_transposed == is_transposed_view else (1, form.rows)
        order = -1 if is_transposed else 1
        offset = first * strides[0]
        shape, strides = shape[::order], strides[::order]
        if stack_size:
            shape, strides = (stack_size, *shape), (form.rows * form.depth, *strides)
        self = internals.wrapper(Quantised, shape, strides, offset, dtype, packed.device)
        self.packed = packed
        self.form = form
        self.first = first
        self.stop = stop
        self.is_transposed = is_transposed
        self.window = window
        self.is_transposed_view = is_transposed_view
        self.stack_size = stack_size
        self.summary = repr(
            (form, is_transposed, first, stop, window, is_transposed_view, stack_size)
        )
        return self

    @staticmethod
    def of(
        values: Tensor, format: WeightFormat, is_transposed: bool, **options: Any
    ) -> "Quantised":
        """Quantises values, with `quantise`'s options. A `ValueError` says why it cannot."""
        with torch.inference_mode(False), torch.no_grad(), routing.past_take_overs():
            rows = as_rows(values, is_transposed)
            form = QuantisedForm(len(rows), rows.shape[1], format)
            packed = quantise(rows, format, **options)
            return Quantised.around(
                packed, form, rows.dtype, is_transposed, None, (*values.shape[2:],)
            )

    @staticmethod
    def stack_of(values: Tensor, format: WeightFormat, is_transposed: bool) -> "Quantised":
        """Quantises each matrix along the first axis."""
        matrices = (Quantised.of(matrix, format, is_transposed) for matrix in values.detach())
        return Quantised.joined(matrices, len(values))

    @staticmethod
    def joined(matrices: Iterable["Quantised"], count: int) -> "Quantised":
        """Copies `count` matrices of one form into a stack, and needs only one at a time."""
        with torch.inference_mode(False):
            for index, matrix in enumerate(matrices):
                if not index:
                    packed = matrix.packed.new_empty(count * matrix.form.nbytes)
                packed.view(count, -1)[index] = matrix.packed
            return Quantised.around(
                packed, matrix.form, matrix.dtype, matrix.is_transposed, stack_size=count
            )

    def _alike(self, packed: Tensor, dtype: torch.dtype, stack_size: int) -> "Quantised":
        layout = self.is_transposed, (self.first, self.stop), self.window, self.is_transposed_view
        return Quantised.around(packed, self.form, dtype, *layout, stack_size)

    def with_bytes(self, packed: Tensor, dtype: torch.dtype) -> "Quantised":
        return self._alike(packed, dtype, self.stack_size)

    def matrix(self, index: int) -> "Quantised":
        """Returns a view of one matrix of a stack."""
        size = self.form.nbytes
        with torch.inference_mode(self.is_inference()):
            return self._alike(self.packed.narrow(0, index * size, size), self.dtype, 0)

    def part(self, first: int, stop: int, transposed: bool = False) -> "Quantised":
        """Returns a view of these rows, in this tensor's orientation unless `transposed`."""
        with torch.inference_mode(self.is_inference()):
            return Quantised.around(
                self.packed,
                self.form,
                self.dtype,
                self.is_transposed != transposed,
                (first, stop),
                self.window,
                self.is_transposed_view != transposed,
                self.stack_size,
            )

    def whole(self) -> "Quantised":
        return self.part(0, self.form.rows, self.is_transposed_view)

    @property
    def version(self) -> int:
        return STACK_VERSION if self.stack_size else VERSION

    def is_whole(self) -> bool:
        return self.stop - self.first == self.form.rows

    def rows(self, first: int, stop: int, dtype: torch.dtype | None = None) -> Tensor:
        """Decodes these rows of the packed matrix, or of each one of a stack."""
        if self.stack_size:
            matrices = map(self.matrix, range(self.stack_size))
            return torch.stack([matrix.rows(first, stop, dtype) for matrix in matrices])
        indices = torch.arange(first, stop, device=self.packed.device) if first else None
        return _quantised.values(
            self.packed, indices, stop, *self.form.numbers()[1:], dtype or self.dtype
        )

    def values_held(self) -> Tensor:
        rows = self.rows(self.first, self.stop)
        if self.window:
            return rows.view(*self.window, *self.shape[:2]).movedim((-2, -1), (0, 1)).contiguous()
        values = rows.mT if self.is_transposed else rows
        return values.mT.contiguous().mT if self.is_transposed_view else values.contiguous()

    def __tensor_flatten__(self) -> Any:
        span = self.first, self.stop
        facts = self.form.numbers(), self.dtype, self.is_transposed, span, self.window
        if self.stack_size:
            return ["packed"], (*facts, self.is_transposed_view, self.stack_size)
        return ["packed"], (*facts, True) if self.is_transposed_view else facts

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], facts: Any, *_: Any) -> "Quantised":
        return Quantised.around(inner["packed"], QuantisedForm.from_numbers(*facts[0]), *facts[1:])

    def __reduce_ex__(self, protocol: Any) -> Any:
        facts = self.__tensor_flatten__()[1]
        return unpickled, (self.version, self.packed, facts, isinstance(self, Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if refusals.is_called_by(_COPIES_TO_TRAIN):
            return Parameter(self.values_held(), requires_grad=False)
        version, packed, *others = self.__reduce_ex__(0)[1]
        return unpickled(version, packed.clone(), *others)


def check_version(version: int) -> None:
    if version not in (VERSION, STACK_VERSION):
        known = f"{VERSION} and {STACK_VERSION}"
        raise ValueError(f"its format has version {version}, and this opforge reads {known}")


def unpickled(version: int, packed: Tensor, facts: Any, is_parameter: bool) -> Tensor:
    """Rebuilds a weight. Pickles name this function."""
    check_version(version)
    weight = Quantised.__tensor_unflatten__({"packed": packed}, facts)
    return Parameter(weight, requires_grad=False) if is_parameter else weight


unpickled.__module__ = __package__  # so that pickles do not depend on which file has it


def of_weight(handler: Handler) -> Handler:
    """Restricts a handler to calls whose first argument is `Quantised`."""
    return lambda first, *args, **kwargs: (
        handler(first, *args, **kwargs) if type(first) is Quantised else NotImplemented
    )
