"""The cost model: which calls gain by running on our kernels, according to the machine's profile.

A verdict is the reason to leave a call to PyTorch, or None. It goes by the call's guard alone, so
the same call always runs on the same code. Times are in nanoseconds, and work in multiply-adds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import native
from ..runtime import internals, machine, threads
from ..runtime.cpu_families import CONVOLUTIONS_WITHOUT_ONEDNN
from ..runtime.cpu_profile import Standing, standing_of
from ..runtime.errors import KernelError
from ..runtime.plans import Layout
from ..spec.convolution import Convolution
from ..spec.recurrent import LSTM, Cell
from . import routing, shape_classes
from .shape_classes import LINE_CHANNELS, SKINNY_ROWS, WIDE_CHANNELS, product_work

TOO_SMALL = "too small to gain"
NATIVE = "PyTorch multiplies this dtype natively on this CPU"
LOWERED = "the precision setting lets PyTorch multiply in fewer bits"
ACCELERATE = "PyTorch multiplies on Apple's matrix unit"
FEWER_THREADS = "PyTorch has more threads than our kernels can use"
UNMEASURED = "our product is not known to match PyTorch's on this CPU"
AHEAD = "PyTorch convolves this shape as fast as we do, or faster"
EVEN = "PyTorch multiplies this shape as fast as we do"
BEHIND = "PyTorch was measured to be faster on such shapes"
LEVEL = "PyTorch is as fast on this shape"

# The verdict that follows from each standing in a profile.
_ON_PRODUCT = {
    "faster": None,
    "no faster": EVEN,
    "slower": BEHIND,
    "too small": TOO_SMALL,
    "unmeasured": UNMEASURED,
}
_ON_CONVOLUTION = _ON_PRODUCT | {"no faster": AHEAD}
_ON_RECURRENCE = _ON_PRODUCT | {"no faster": LEVEL}

# The overheads of reaching a kernel. A native call starts sooner than PyTorch's own kernels do, but
# has to repay its planning, of about 200 us, within a few hundred repeats.
IN_PYTHON = 15_000
IN_COLD_PYTHON = 100_000  # between the layers of an image model, which empty the caches (Zen 1)
WITH_AUTOGRAD = 60_000  # for an `autograd.Function`, or for a draw that the journal notes
WHEN_REPEATED = 500 if native.IS_SUPPORTED else IN_PYTHON

# Our products widen 16-bit values to float32. With these features, oneDNN's need not.
_NATIVE_FEATURES = {
    torch.bfloat16: frozenset(["avx512bf16", "amx-bf16", "bf16"]),
    torch.float16: frozenset(["avx512fp16", "amx-fp16", "fullfp16"]),
}
# With these, oneDNN multiplies float32 operands in a format that the precision setting may allow.
_LOWERING_FEATURES = {"bf16": frozenset(["amx-bf16", "bf16"]), "tf32": frozenset(["amx-fp16"])}

_LEAST_REPEATED_PRODUCT_WORK = 1 << 11
_FEWEST_HANDED_OVER = 1 << 14  # elements: we multiply fewer before a call could reach PyTorch
_SLOW_DECODING = 16  # stock's attention is that much slower for one query in 16 bits, unless native
# In decoding, each token has one more key than the last, so only the layers share a plan. From this
# many times the usual work, a dozen layers repay its making.
_SELDOM_REPEATED = 64 if native.IS_SUPPORTED else 1
_ALWAYS_MAPPED_BYTES = 32 << 20  # from this size on, malloc never reuses memory


def least_size(gain: str, overhead: float = WHEN_REPEATED) -> float:
    """Returns the elements, or the work, from which this gain of the profile repays an overhead."""
    per_unit, fixed = machine.current.profile.gains[gain]
    size = (overhead - fixed) / per_unit
    return size if size > 1 else 1  # `max` would double the time of this function


def by_size(gain: str, overhead: float = WHEN_REPEATED) -> Callable[..., bool]:
    """Returns an `is_small` that counts the elements of the first argument.

    A tensor subclass is never small, since its sizes may be symbolic.
    """
    least = least_size(gain, overhead)
    return lambda first, *_: type(first) in routing.PLAIN_TYPES and first.numel() < least


_LEAST_PRODUCT_WORK_IN_PYTHON = least_size("16_bit_product", IN_PYTHON)  # which gains the most


def _onednn_has(features: frozenset[str]) -> bool:
    described = machine.current
    is_present = described.has_onednn and not features.isdisjoint(described.features)
    return is_present and internals.is_onednn_enabled()


def _is_native(dtype: torch.dtype) -> bool:
    return dtype in _NATIVE_FEATURES and _onednn_has(_NATIVE_FEATURES[dtype])


def _is_lowered(operation: str) -> bool:
    precision = internals.float32_precision("mkldnn", operation)
    return precision in _LOWERING_FEATURES and _onednn_has(_LOWERING_FEATURES[precision])


def _standing(table: str, shape_class: str) -> Standing:
    return standing_of(getattr(machine.current.profile_in_use(), table), shape_class)


def _doubt_on_float32() -> str | None:
    """Returns why our float32 product cannot be relied on to keep near PyTorch's, if it cannot."""
    return {"unmeasured": UNMEASURED, "slower": BEHIND}.get(_standing("products", "general"))


def _ask_kernels(question: str, *args: Any) -> bool:
    """Calls a function of the CPU back end, which loads LLVM.

    If the kernels cannot even be loaded, PyTorch runs whatever this returns.
    """
    try:
        return getattr(routing.cpu(), question)(*args)
    except KernelError as error:
        return not routing.give_up(error)


def loses_to_torch(
    dtype: torch.dtype, depth: int, is_steady: bool = False, past_accelerate: bool = False
) -> str | None:
    """Returns why PyTorch's product is so far ahead that fusing work with ours cannot catch up.

    A steady verdict leaves out the threads and the precision, which may differ in a recomputation.
    A caller that goes `past_accelerate` has the profile's word on its shape.
    """
    if dtype is torch.float32:
        if machine.current.blas == "accelerate" and not past_accelerate:
            return ACCELERATE
        if not is_steady and _is_lowered("matmul"):
            return LOWERED
    elif _is_native(dtype) and not _ask_kernels("multiplies_natively", dtype, depth):
        return NATIVE
    has_fewer = machine.current.kernel_threads() < torch.get_num_threads()
    return FEWER_THREADS if has_fewer and not is_steady else None


def _repays(rows: int, right: Tensor, overhead: float) -> bool:
    """Returns whether the gain on a product's arithmetic alone repays an overhead."""
    if right.dtype is torch.float32:
        gain = "skinny_product" if rows <= SKINNY_ROWS else "product"
    else:
        gain = "16_bit_product"
    return product_work(rows, right) >= least_size(gain, overhead)


def is_small_product(rows: int, right: Tensor, in_python: bool) -> bool:
    """Returns whether a product is too small to be worth a closer look."""
    if in_python or not native.IS_SUPPORTED:
        return not _repays(rows, right, IN_PYTHON)
    return product_work(rows, right) < _LEAST_REPEATED_PRODUCT_WORK


def is_small_linear(input: Tensor, weight: Tensor) -> bool:
    """Returns whether a linear layer is too small to gain when it is called from Python."""
    # This first test is all that most small calls pay for.
    if input.numel() * weight.numel() < _LEAST_PRODUCT_WORK_IN_PYTHON or weight.dim() != 2:
        return True
    return is_small_product(input.numel() // weight.shape[1], weight, in_python=True)


def product_loses_to_torch(dtype: torch.dtype, depth: int) -> str | None:
    """Returns the verdict on a product of any shape that has nothing fused to it."""
    return loses_to_torch(dtype, depth) or (_doubt_on_float32() if dtype is torch.float32 else None)


def own_product_loses(*tensors: Tensor) -> str | None:
    """Returns the verdict for an operator of ours, which reaches PyTorch only through Python."""
    if sum(tensor.numel() for tensor in tensors) < _FEWEST_HANDED_OVER:
        return None
    reason = product_loses_to_torch(tensors[0].dtype, tensors[0].shape[-1])
    # In a forked child, PyTorch's pool may wait for ever for the threads of its parent.
    return None if reason is FEWER_THREADS and not threads.has_workers else reason


def _class_of_product(left: Tensor, right: Tensor, has_addend: bool) -> str:
    is_small = not _repays(left.shape[-2], right, WHEN_REPEATED)
    if left.dtype is torch.float32:
        if internals.allows_rounding() and _ask_kernels("multiplies_in_int16", left, right):
            return "int16"
        return shape_classes.of_float32_product(left, right, has_addend, is_small)
    if _is_native(left.dtype):  # `loses_to_torch` has found that it is native to us too
        return shape_classes.of_bf16_product(left, right)
    return "small widened" if is_small else "widened"


def stock_product_loses(left: Tensor, right: Tensor, has_addend: bool) -> str | None:
    """Returns the verdict on a product that was asked of PyTorch, where the shape counts too."""
    depth = left.shape[-1]
    if reason := loses_to_torch(left.dtype, depth, past_accelerate=True):
        return reason
    verdict = _ON_PRODUCT[_standing("products", _class_of_product(left, right, has_addend))]
    return verdict and (loses_to_torch(left.dtype, depth) or verdict)


def is_small_fused_attention(query: Tensor, keys: int) -> bool:
    """Returns whether attention is too small to gain on PyTorch's fused kernel."""
    *_, queries, width = shape = query.shape
    # Fetching a key counts as four queries, and a score's softmax as sixteen features. Past 64 of
    # those, stock's products near the peak, and ever less of the work is there to gain on.
    per_score = width + 16 if width <= 64 else 80 * (64 / width) ** 2
    work = shape[:-2].numel() * (queries + 4) * keys * per_score
    if queries == 1:
        work *= (1 if query.dtype is torch.float32 else _SLOW_DECODING) / _SELDOM_REPEATED
    # Stock gives a thread at least 32 queries of a head, so with few of those the others idle.
    busy_threads = min(torch.get_num_threads(), shape[:-1].numel() // min(queries or 1, 32))
    return work < least_size("fused_attention") * max(busy_threads, 2)


def _step_work(x: Tensor, w_ih: Tensor, w_hh: Tensor) -> int:
    """Returns a recurrent step's work. Stock's pass over the weights costs as much as 16 rows."""
    return (x.shape[:-1].numel() + 16) * (w_ih.numel() + w_hh.numel())


def is_small_training_step(x: Tensor, w_ih: Tensor, w_hh: Tensor) -> bool:
    """Returns whether a recurrent cell is too small to gain when autograd records it."""
    return _step_work(x, w_ih, w_hh) < machine.current.profile.thresholds.training_step_work


def is_small_packed_lstm(x: Tensor, batch_sizes: Tensor, w_ih: Tensor, w_hh: Tensor) -> bool:
    """Returns whether an LSTM on a packed sequence is too small to gain in inference."""
    thresholds = machine.current.profile.thresholds
    is_short = batch_sizes.numel() < thresholds.packed_lstm_steps
    return is_short and _step_work(x, w_ih, w_hh) < thresholds.packed_lstm_work


def recurrence_loses_to_torch(
    cell: Cell,
    dtype: torch.dtype,
    rows: int,
    weights: int,
    is_fused: bool,
    steps: int = 1,
    trains: bool = False,
) -> str | None:
    """Returns the verdict on a recurrent layer.

    It has this many rows in a mean step, and this many elements in the matrices of a direction.
    Stock `is_fused` if oneDNN runs the whole layer, as it does an LSTM whose rows have one length.
    """
    # oneDNN uses the bfloat16 dot product in both passes, and our backward pass never does. An odd
    # depth asks for the verdict without that instruction.
    reason = loses_to_torch(dtype, 1 if is_fused else 0)
    if reason in (NATIVE, LOWERED):
        return reason
    if cell is LSTM and dtype is torch.float32 and _is_lowered("rnn"):
        return LOWERED
    if dtype is torch.float32 and reason is not FEWER_THREADS:
        shape_class = shape_classes.of_recurrence(steps, rows, weights, is_fused, trains)
        if (standing := _standing("recurrences", shape_class)) != "unmeasured":
            return _ON_RECURRENCE[standing]
    work = shape_classes.step_work(rows, weights)
    thresholds = machine.current.profile.thresholds
    if reason is ACCELERATE and work > thresholds.step_work_beside_faster:
        return reason
    if work <= thresholds.step_work_beside_unmeasured:
        return None
    if dtype is torch.float32:
        return _doubt_on_float32()
    return UNMEASURED if _is_native(dtype) else None


def batch_norm_loses(x: Tensor, trains: bool) -> str | None:
    """Returns the verdict on batch norm, whose vectors run along whichever axis is adjacent.

    With running statistics both sides only stream, and a pooled result costs us a trip to Python.
    """
    if not trains and native.POOLED_BYTES <= x.nbytes < _ALWAYS_MAPPED_BYTES:
        return LEVEL
    pixels = x.shape[2:].numel() if x.is_contiguous() else 1
    adjacent = x.shape[1] if pixels == 1 else pixels
    return TOO_SMALL if adjacent < LINE_CHANNELS else None


def batch_norm_backward_loses(x: Tensor) -> str | None:
    """Returns the verdict on batch norm's backward pass, in which both sides are bound by memory.

    Stock is slow on a few adjacent channels, and gets fresh pages for a large result.
    """
    is_narrow = x.stride(1) == 1 and x.shape[1] < WIDE_CHANNELS
    return None if is_narrow or x.nbytes >= _ALWAYS_MAPPED_BYTES else LEVEL


def is_small_convolution(x: Tensor, weight: Tensor, in_python: bool = False) -> bool:
    """Returns whether a convolution is too small to gain. Few are: oneDNN takes 20 us to start."""
    if type(x) not in routing.PLAIN_TYPES or x.dim() < 3:
        return False
    most_work = x.shape[0] * x.shape[2:].numel() * weight.numel()
    return most_work < least_size("convolution", IN_COLD_PYTHON if in_python else WHEN_REPEATED)


def _verdict_on_convolution(dtype: torch.dtype, shape_class: Callable[[], str]) -> str | None:
    if reason := loses_to_torch(dtype, 1, past_accelerate=True):
        return reason
    if dtype is torch.float32 and _is_lowered("conv"):
        return LOWERED
    if machine.current.has_onednn and not internals.is_onednn_enabled():
        return _ON_CONVOLUTION[standing_of(CONVOLUTIONS_WITHOUT_ONEDNN, shape_class())]
    verdict = _ON_CONVOLUTION[_standing("convolutions", shape_class())]
    return verdict and (loses_to_torch(dtype, 1) or verdict)


def convolution_loses(weight: Tensor, how: Convolution) -> str | None:
    """Returns why PyTorch's convolution is so far ahead that no fusion or layout can catch up."""
    shape_class = partial(shape_classes.of_fused_convolution, weight, how)
    return _verdict_on_convolution(weight.dtype, shape_class)


def _convolves_in_int16() -> bool:
    return _ask_kernels("may_use_int16", "conv")


def stock_convolution_loses(
    weight: Tensor, how: Convolution, out: Layout, is_backward: bool
) -> str | None:
    """Returns the verdict on a convolution that was asked of PyTorch, with nothing fused to it."""
    channels = machine.current.profile.thresholds.winograd_channels
    shape_class = partial(
        shape_classes.of_convolution, weight, how, out, is_backward, channels, _convolves_in_int16
    )
    return _verdict_on_convolution(weight.dtype, shape_class)
