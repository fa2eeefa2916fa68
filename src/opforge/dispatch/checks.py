"""Argument checks. Kernels trust their pointers, so these run before every launch.

Callers import this module as `check`. A check raises `ArgumentError`, and most take their tensors
by keyword, so that the message can name the one that is wrong.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime import internals
from . import routing

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int32, torch.int64)
HALVES = (torch.bfloat16, torch.float16)


class ArgumentError(RuntimeError):
    """A mistake in a call, which is found before anything is launched or changed."""


class AxisError(ArgumentError, IndexError):
    """A bad axis. It is an `IndexError` too, since that is what torch raises."""


def dense(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a tensor, but got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentError(f"{name} must be a dense tensor")


def same_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    dense(name, tensor)
    if not (tensor.is_cpu and first.is_cpu) and tensor.device != first.device:
        raise ArgumentError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first.device} ({first_name}) and {tensor.device} ({name})!"
        )


def floats(**tensors: Tensor) -> None:
    """Checks that each is a dense floating-point tensor, and that all are on one device."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        same_device(name, tensor, first_name, first)
        if tensor.dtype not in FLOATS:
            raise ArgumentError(
                f"{name} must be float32, bfloat16, float16 or float64, but got {tensor.dtype}"
            )


def present(**tensors: Tensor | None) -> dict[str, Tensor]:
    """Leaves out the optional arguments that were not given."""
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def dtype_of(first_name: str, first: Tensor, *, or_float32: bool = False, **others: Tensor) -> None:
    """Checks that the others have the first's dtype, or with `or_float32` are wider than it.

    That option allows only float32, and only beside a 16-bit tensor.
    """
    widen = or_float32 and first.dtype in HALVES
    for name, tensor in others.items():
        if tensor.dtype != first.dtype and not (widen and tensor.dtype is torch.float32):
            raise ArgumentError(
                f"{name} must have the dtype of {first_name}, {first.dtype}"
                f"{' (or torch.float32)' if widen else ''}, but got {tensor.dtype}"
            )


def alike(**tensors: Tensor) -> None:
    """Checks that they are `floats`, all of one dtype."""
    floats(**tensors)
    first_name, first = next(iter(tensors.items()))
    dtype_of(first_name, first, or_float32=False, **tensors)


def shape(expected: Sequence[int], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != tuple(expected):
            raise ArgumentError(
                f"{name} must have shape {tuple(expected)}, but got {tuple(tensor.shape)}"
            )


def covers(shape: Sequence[int], tensor: Tensor) -> bool:
    """Returns whether the tensor broadcasts to this shape."""
    pairs = zip(reversed(shape), reversed(tensor.shape), strict=False)
    return tensor.dim() <= len(shape) and all(own == size or own == 1 for size, own in pairs)


def broadcast(names: tuple[str, str], first: Tensor, second: Tensor) -> Tensor:
    """Returns `first`, expanded to the shape of its sum with `second`."""
    if covers(first.shape, second):
        return first
    try:
        return torch.broadcast_tensors(first, second)[0]
    except RuntimeError:
        raise ArgumentError(
            f"{names[1]} of shape {tuple(second.shape)} does not broadcast with "
            f"{names[0]} of shape {tuple(first.shape)}"
        ) from None


def view(name: str, shape: Sequence[int], numel: int) -> None:
    """Checks that `Tensor.view` would take this shape for `numel` elements. One size may be -1."""
    known = [size for size in shape if size != -1]
    count = math.prod(known)
    inferred = len(shape) - len(known)
    fits = count > 0 and numel % count == 0 if inferred else count == numel
    if not fits or inferred > 1 or min(known, default=0) < 0:
        raise ArgumentError(f"{name} must hold {numel} elements, but got {list(shape)}")


def rank(expected: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != expected:
            raise ArgumentError(
                f"{name} must have {expected} dimensions, but got shape {tuple(tensor.shape)}"
            )


def axis(dim: int, tensor: Tensor) -> int:
    """Returns `dim` counted from the front. A scalar has one axis, as in torch."""
    count = max(tensor.dim(), 1)
    if not -count <= dim < count:
        raise AxisError(f"dim must be in [{-count}, {count - 1}], but got {dim}")
    return dim % count


def real(name: str, scalar: float) -> float:
    if isinstance(scalar, complex):
        raise ArgumentError(f"{name} must be real, but got {scalar}")
    return float(scalar)


def probability(name: str, value: float, *, may_be_one: bool = True) -> None:
    if not (0 <= value < 1 or (may_be_one and value == 1)):
        raise ArgumentError(f"{name} must be in [0, 1{']' if may_be_one else ')'}, but got {value}")


def takes_raw_writes(out: Tensor, *inputs: Tensor | None) -> bool:
    """Returns whether a kernel may write straight into `out` while it reads the inputs.

    It compares addresses, since two storages may wrap the same memory.
    """
    start = out.data_ptr()
    storages = [tensor.untyped_storage() for tensor in inputs if tensor is not None]
    return out.is_contiguous() and all(
        start + out.nbytes <= storage.data_ptr() or storage.data_ptr() + storage.nbytes() <= start
        for storage in storages
    )


def has_memory(name: str, tensor: Tensor) -> None:
    """Checks that the storage was not freed. Routing does that for the tensors that it sees."""
    is_plain = type(tensor) in routing.PLAIN_TYPES and internals.has_storage(tensor)
    if (
        is_plain
        and not (tensor.is_meta or internals.is_placeholder(tensor))
        and internals.storage_was_freed(tensor)
    ):
        raise ArgumentError(f"the storage of {name} was freed")


def floats_in_memory(**tensors: Tensor) -> None:
    """Checks `floats` and `has_memory`, for tensors that are read before routing sees them."""
    floats(**tensors)
    for name, tensor in tensors.items():
        has_memory(name, tensor)


def seed(tensor: Tensor, beside: Tensor) -> None:
    buffer("seed", tensor, torch.int64, 2, beside)
    shape((2,), seed=tensor)


def buffer(name: str, tensor: Tensor, dtype: torch.dtype, size: int, beside: Tensor) -> None:
    """Checks a mask or a seed, which needs at least `size` elements, in any shape."""
    same_device(name, tensor, "the input", beside)
    has_memory(name, tensor)
    if tensor.dtype != dtype or tensor.numel() < size:
        raise ArgumentError(
            f"{name} must have at least {size} elements of {dtype}, "
            f"but got {tensor.numel()} of {tensor.dtype}"
        )


def integers(name: str, tensor: Tensor, beside: Tensor) -> None:
    same_device(name, tensor, "the input", beside)
    has_memory(name, tensor)
    if tensor.dtype not in INDICES:
        raise ArgumentError(f"{name} must be int32 or int64, but got {tensor.dtype}")


def has_values(tensor: Tensor) -> bool:
    """Returns whether its values can be read. A tracer's cannot, so their checks wait."""
    return type(tensor) in routing.PLAIN_TYPES and not tensor.is_meta


def within(name: str, indices: Tensor, low: float, stop: float) -> None:
    """Checks that every index is in [low, stop), if the values can be read."""
    if has_values(indices) and indices.numel():
        for found in map(Tensor.item, indices.aminmax()):
            if not low <= found < stop:
                raise ArgumentError(f"{name} must be in [{low}, {stop}), but holds {found}")


def are_running_totals(ends: Sequence[int], most: int) -> bool:
    """Returns whether `ends` never fall, and lie between 0 and `most`."""
    bounds = [0, *ends, most]
    return bounds == sorted(bounds)


def running_totals(name: str, ends: Tensor, most: int) -> None:
    if has_values(ends) and not are_running_totals(found := ends.tolist(), most):
        raise ArgumentError(
            f"{name} must give groups of 0 or more that add up to at most {most}, "
            f"but its running totals are {found}"
        )


def writable(name: str, tensor: Tensor) -> None:
    """Checks now what would make PyTorch refuse a write after other tensors have changed."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ArgumentError(f"{name} was made in inference mode, and cannot be changed")
    if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ArgumentError(f"{name} must not be expanded")
