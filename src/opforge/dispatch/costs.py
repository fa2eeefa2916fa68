"""The cost model: which calls gain by running on our kernels, given this machine's description.

A verdict is the reason to leave a call to PyTorch, or None. It goes by the call's guard alone, so
the same call always runs on the same code. Times are in nanoseconds, and work in multiply-adds.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import native
from ..runtime import internals, machine, threads
from ..runtime.errors import KernelError
from ..runtime.plans import Layout
from ..spec.convolution import Convolution
from ..spec.recurrent import LSTM, Cell
from . import routing

TOO_SMALL = "too small to gain"
NATIVE = "PyTorch multiplies this dtype natively on this CPU"
LOWERED = "the precision setting lets PyTorch multiply in fewer bits"
ACCELERATE = "PyTorch multiplies on Apple's matrix unit"
FEWER_THREADS = "PyTorch has more threads than our kernels can use"
UNMEASURED = "our product is not known to match PyTorch's on this CPU"
AHEAD = "oneDNN convolves this shape as fast as we do, or faster"
EVEN = "PyTorch multiplies this shape as fast as we do"
LEVEL = "PyTorch is as fast on this shape"

# What it costs to reach a kernel. A native call starts sooner than PyTorch's own kernels do, but
# has to repay its planning, of about 200 us, within a few hundred repeats.
IN_PYTHON = 15_000
IN_COLD_PYTHON = 100_000  # between the layers of an image model, which empty the caches (Zen 1)
WITH_AUTOGRAD = 60_000  # for an `autograd.Function`, or for a draw that the journal notes
WHEN_REPEATED = 500 if native.IS_SUPPORTED else IN_PYTHON


class Gain(NamedTuple):
    """The time that a kernel saves over PyTorch's."""

    per_unit: float  # of an element, unless said
    fixed: float = 0.0  # where PyTorch takes far longer to start

    def least(self, cost: float = WHEN_REPEATED) -> float:
        return max((cost - self.fixed) / self.per_unit, 1)

    def by_size(self, cost: float = WHEN_REPEATED) -> Callable[..., bool]:
        """An `is_small` that goes by the first argument. A subclass's sizes may be symbolic."""
        least = self.least(cost)
        return lambda first, *_: type(first) in routing.PLAIN_TYPES and first.numel() < least


# Each is the less of what Zen 3 and Sapphire Rapids showed.
GELU, GELU_BACKWARD = Gain(0.23, 450), Gain(0.46, 450)  # PyTorch calls oneDNN
SILU, TANH = Gain(0.11), Gain(0.1)
SOFTMAX, SOFTMAX_BACKWARD = Gain(0.23), Gain(0.0036)
LAYER_NORM, RMS_NORM = Gain(0.057, 470), Gain(1.84, 450)
BATCH_NORM = Gain(0.03)
CROSS_ENTROPY = Gain(0.115)  # beside PyTorch's two operators, of which one is our log-softmax
DROPOUT, DROPOUT_BACKWARD = Gain(3.7), Gain(1.0)
PLAIN_ATTENTION = Gain(1.84)  # for a score
FUSED_ATTENTION = Gain(0.0018, 470)  # for its work
NARROW_PRODUCT, SKINNY_PRODUCT, PRODUCT = Gain(0.057), Gain(0.0072), Gain(0.00045)  # likewise
CONVOLUTION = Gain(0.005)  # likewise
FRESH_PAGES = Gain(0.0036)  # malloc maps them for each large tensor, or soon does

# Our products widen 16-bit values to float32. With these instructions, oneDNN's need not.
_NATIVE = {
    torch.bfloat16: frozenset(["avx512_bf16", "amx_bf16", "bf16"]),
    torch.float16: frozenset(["avx512_fp16", "amx_fp16", "fp16_arith"]),
}
# With these, oneDNN multiplies float32 operands in a format that the precision setting may allow.
_LOWERING = {"bf16": frozenset(["amx_bf16", "bf16"]), "tf32": frozenset(["amx_fp16"])}

_SKINNY_ROWS, _FEW_ROWS, _SOME_ROWS, _SHALLOW, _MANY = 8, 16, 32, 48, 48  # classes of shapes
# Within this work, `addmm` spends most of its time on its bias and on reaching the library.
_LEAST_BRIEF, _MOST_BRIEF = 1 << 11, 1 << 19
_MOST_BRIEF_IN_PAIRS = 1 << 22
_LEAST_IN_PYTHON = NARROW_PRODUCT.least(IN_PYTHON)
_FEWEST_HANDED_OVER = 1 << 14  # elements: we multiply fewer before a call could reach PyTorch
_SLOW_DECODING = 16  # stock's attention is that much slower for one query in 16 bits, unless native
# In decoding, each token has one more key than the last, so only the layers share a plan. From this
# many times the usual work, a dozen layers repay its making.
_SELDOM_REPEATED = 64 if native.IS_SUPPORTED else 1

_LINE = 16  # channels, below which our vectors are partly empty
_ALWAYS_MAPPED = 32 << 20  # bytes, from which malloc never reuses memory
_MOST_PHASES = 16  # of a transposed convolution, each of which is a launch
_FEW_PIXELS, _MANY_PIXELS = 128, 2048
_TINY_PLANE = 16  # pixels of an image, whose tiles are then mostly padding

# A recurrent layer gains by its fused steps, until their products outweigh that. A step of stock's
# costs 12 us and more beside them, which is our time for 2^19 multiply-adds, and up to 2^24 we are
# 1.25 times as fast or more when the two products are equally fast (Zen 3).
_LARGEST_STEP_BESIDE_FASTER, _LARGEST_STEP_BESIDE_UNMEASURED = 1 << 19, 1 << 24


def _onednn_has(features: frozenset[str]) -> bool:
    host = machine.current
    is_present = host.has_onednn and not features.isdisjoint(host.features)
    return is_present and internals.is_onednn_enabled()


def _is_native(dtype: torch.dtype) -> bool:
    return dtype in _NATIVE and _onednn_has(_NATIVE[dtype])


def _is_lowered(operation: str) -> bool:
    return _onednn_has(_LOWERING.get(internals.float32_precision("mkldnn", operation), frozenset()))


def _ask_kernels(question: str, *args: Any) -> bool:
    """If the kernels cannot even be loaded, PyTorch runs whatever this says."""
    try:
        return getattr(routing.cpu(), question)(*args)
    except KernelError as error:
        return not routing.give_up(error)


def loses_to_torch(dtype: torch.dtype, depth: int, is_steady: bool = False) -> str | None:
    """Why PyTorch's product is so far ahead that fusing other work with ours cannot make up for it.

    A steady verdict leaves out the threads and the precision, which may differ in a recomputation.
    """
    if dtype is torch.float32:
        if machine.current.blas == "accelerate":
            return ACCELERATE
        if not is_steady and _is_lowered("matmul"):
            return LOWERED
    elif _is_native(dtype) and not _ask_kernels("in_pairs", dtype, depth):
        return NATIVE
    has_fewer = machine.current.kernel_threads() < torch.get_num_threads()
    return FEWER_THREADS if has_fewer and not is_steady else None


def _is_unmeasured() -> bool:
    """Our float32 is tuned beside MKL: on AMD from AVX2 on, and on Intel with AVX-512."""
    host = machine.current
    needed = {"AMD": "avx2", "Intel": "avx512_f"}.get(host.vendor)
    return host.blas != "mkl" or needed not in host.features


def product_work(rows: int, right: Tensor) -> int:
    """Fetching the right operand takes as long as four rows' arithmetic on it."""
    return (rows + 4) * right.numel()


def _gains_on(rows: int, right: Tensor, cost: float) -> bool:
    """Whether our arithmetic alone repays the cost."""
    wide = SKINNY_PRODUCT if rows <= _SKINNY_ROWS else PRODUCT
    gain = wide if right.dtype is torch.float32 else NARROW_PRODUCT
    return product_work(rows, right) >= gain.least(cost)


def is_small_product(rows: int, right: Tensor, in_python: bool) -> bool:
    if in_python or not native.IS_SUPPORTED:
        return not _gains_on(rows, right, IN_PYTHON)
    return product_work(rows, right) < _LEAST_BRIEF


def is_small_linear(input: Tensor, weight: Tensor) -> bool:
    """For a call from Python. The first test is all that most calls pay for."""
    if input.numel() * weight.numel() < _LEAST_IN_PYTHON or weight.dim() != 2:
        return True
    return is_small_product(input.numel() // weight.shape[1], weight, in_python=True)


def product_loses_to_torch(dtype: torch.dtype, depth: int) -> str | None:
    """For a product with nothing fused to it."""
    is_unmeasured = dtype is torch.float32 and _is_unmeasured()
    return loses_to_torch(dtype, depth) or (UNMEASURED if is_unmeasured else None)


def own_product_loses(*tensors: Tensor) -> str | None:
    """For one of our operators, which reach PyTorch's product only through Python."""
    if sum(each.numel() for each in tensors) < _FEWEST_HANDED_OVER:
        return None
    # In a forked child, PyTorch's pool may wait for ever for the threads of its parent.
    reason = product_loses_to_torch(tensors[0].dtype, tensors[0].shape[-1])
    return None if reason is FEWER_THREADS and not threads.has_workers else reason


def stock_product_loses(left: Tensor, right: Tensor, has_addend: bool) -> str | None:
    """For a call that was made to PyTorch, where the shape counts too."""
    (batches, rows, depth), columns = (1, *left.shape)[-3:], right.shape[-1]
    reason, work = product_loses_to_torch(left.dtype, depth), product_work(rows, right)
    gains = _gains_on(rows, right, WHEN_REPEATED)
    if left.dtype is not torch.float32:
        if not reason and _is_native(left.dtype):
            # Both take terms in pairs, and run level. But oneDNN needs 15 us to start, and is slow
            # on a few rows (Zen 4).
            is_brief = batches * (work + 32 * rows * columns) < _MOST_BRIEF_IN_PAIRS
            return None if is_brief or (rows <= _SKINNY_ROWS and depth >= _SHALLOW) else EVEN
        return reason or (None if gains else TOO_SMALL)
    may_round = reason in (None, UNMEASURED) and internals.allows_rounding()
    if may_round and _ask_kernels("in_integers", left, right):
        return None
    is_linear = batches == 1 and left.stride(-1) == right.stride(-2) == 1  # as `nn.Linear` has it
    if is_linear and has_addend and work < _MOST_BRIEF and reason in (None, UNMEASURED):
        return None
    if reason:
        return reason
    if machine.current.vendor == "Intel":
        # MKL multiplies other layouts without packing, and we have 0.6 to 1.2 times its speed. For
        # this one it packs, and PyTorch copies the bias into the result first.
        gains = is_linear and depth >= _SHALLOW and (has_addend or 1 < rows <= _SOME_ROWS)
        return None if gains else EVEN
    if not gains:
        return TOO_SMALL
    return EVEN if _is_even_on_amd(batches, rows, columns, depth, left.stride(-1) != 1) else None


def _is_even_on_amd(batches: int, rows: int, columns: int, depth: int, is_turned: bool) -> bool:
    """The classes in which we have 0.7 to 1.1 times the speed of MKL, and cannot count on more.

    The left operand `is_turned` if its rows are the adjacent axis.
    """
    if rows <= _FEW_ROWS and depth < _SHALLOW and columns > rows:
        return True  # all stores, with too few terms to pay for setting up a tile
    if rows == 1 or (columns == 1 and not is_turned):
        # Bound by memory. We gain by using more threads on one matrix than MKL does.
        return batches > 1 or torch.get_num_threads() == 1
    # With AVX2, both are near the peak, and we transpose the left operand again for each block of
    # columns. With AVX-512 we stay 5 to 20% ahead.
    is_large = min(rows, columns) > _MANY and depth > 2 * _MANY
    return is_turned and is_large and "avx512_f" not in machine.current.features


def is_small_fused_attention(query: Tensor, keys: int) -> bool:
    *_, queries, width = shape = query.shape
    # Fetching a key counts as four queries, and a score's softmax as sixteen features. Past 64 of
    # those, stock's products near the peak, and ever less of the work is there to gain on.
    per_score = width + 16 if width <= 64 else 80 * (64 / width) ** 2
    work = shape[:-2].numel() * (queries + 4) * keys * per_score
    if queries == 1:
        work *= (1 if query.dtype is torch.float32 else _SLOW_DECODING) / _SELDOM_REPEATED
    # Stock gives a thread at least 32 queries of a head, so with few of those the others idle.
    busy = min(torch.get_num_threads(), shape[:-1].numel() // min(queries or 1, 32))
    return work < FUSED_ATTENTION.least() * max(busy, 2)


def _step_work(x: Tensor, w_ih: Tensor, w_hh: Tensor) -> int:
    """Stock takes as long to pass over the weights as to use them for 16 rows."""
    return (x.shape[:-1].numel() + 16) * (w_ih.numel() + w_hh.numel())


def is_small_training_step(x: Tensor, *matrices: Tensor) -> bool:
    """With its backward pass, a cell of ours takes 50 to 150 us longer to reach than PyTorch's."""
    return _step_work(x, *matrices) < 1 << 25


def is_small_packed_lstm(x: Tensor, batch_sizes: Tensor, *matrices: Tensor) -> bool:
    """In inference, our call takes about as long as ten of PyTorch's own steps."""
    return batch_sizes.numel() < 10 and _step_work(x, *matrices) < 1 << 23


def recurrence_loses_to_torch(
    cell: Cell, dtype: torch.dtype, rows: int, weights: int, is_fused: bool
) -> str | None:
    """For a layer with this many rows in a mean step, and elements in a direction's matrices.

    Stock `is_fused` if oneDNN runs the whole layer, as it does an LSTM whose rows have one length.
    """
    # oneDNN takes terms in pairs in both passes, and our backward pass never does.
    reason = loses_to_torch(dtype, 1 if is_fused else 0)
    if reason in (NATIVE, LOWERED):
        return reason
    if cell is LSTM and dtype is torch.float32 and _is_lowered("rnn"):
        return LOWERED
    work = (rows + 4) * weights
    if reason is ACCELERATE and work > _LARGEST_STEP_BESIDE_FASTER:
        return reason
    is_unmeasured = _is_unmeasured() if dtype is torch.float32 else _is_native(dtype)
    return UNMEASURED if is_unmeasured and work > _LARGEST_STEP_BESIDE_UNMEASURED else None


def batch_norm_loses(x: Tensor, trains: bool) -> str | None:
    """Our vectors run along the adjacent axis, whichever that is.

    With running statistics both sides only stream, and a pooled result costs us a trip to Python.
    """
    if not trains and native.POOLED_BYTES <= x.nbytes < _ALWAYS_MAPPED:
        return LEVEL
    inner = x.shape[2:].numel() if x.is_contiguous() else 1
    return TOO_SMALL if (x.shape[1] if inner == 1 else inner) < _LINE else None


def batch_norm_backward_loses(x: Tensor) -> str | None:
    """Both are bound by memory. Stock is slow on a few adjacent channels, and gets fresh pages."""
    is_narrow = x.stride(1) == 1 and x.shape[1] < 4 * _LINE
    return None if is_narrow or x.nbytes >= _ALWAYS_MAPPED else LEVEL


def is_small_convolution(x: Tensor, weight: Tensor, in_python: bool = False) -> bool:
    """By a bound on its work. oneDNN takes 20 us and more to start, so little is too small."""
    if type(x) not in routing.PLAIN_TYPES or x.dim() < 3:
        return False
    work = x.shape[0] * x.shape[2:].numel() * weight.numel()
    return work < CONVOLUTION.least(IN_COLD_PYTHON if in_python else WHEN_REPEATED)


def _channels(weight: Tensor, how: Convolution) -> tuple[int, int]:
    """The outputs and the inputs of a group."""
    outputs, inputs = weight.shape[0] // how.groups, weight.shape[1]
    return (inputs, outputs) if how.is_transposed else (outputs, inputs)


def convolution_loses(weight: Tensor, how: Convolution) -> str | None:
    """Why PyTorch's is so far ahead that no fusion and no choice of layout can make up for it."""
    if reason := loses_to_torch(weight.dtype, 1):
        return reason
    if weight.dtype is torch.float32 and _is_lowered("conv"):
        return LOWERED
    if "avx2" not in machine.current.features:
        return UNMEASURED
    is_depthwise = _channels(weight, how) == (1, 1) and how.groups >= _LINE // 2
    is_narrow = how.groups > 1 and min(_channels(weight, how)) < _LINE and not is_depthwise
    phases = how.windows[0].stride * how.windows[1].stride if how.is_transposed else 1
    return AHEAD if is_narrow or phases > _MOST_PHASES else None


def _gains_by_winograd(weight: Tensor, how: Convolution, out: Layout) -> bool:
    """Says whether the products that the method saves outweigh its transforms.

    F(2 x 2) is level with oneDNN at 16 channels and 1.2 to 1.4 times as fast at 24 (Zen 1). Vectors
    of twice the width are taken to need twice the channels.
    """
    outputs, inputs = _channels(weight, how)
    if not how.is_winograd(outputs, inputs) or out.shape[2] * out.shape[3] <= _TINY_PLANE:
        return False
    least = 48 if "avx512_f" in machine.current.features else 24
    harmonic_mean = 2 * outputs * inputs / (outputs + inputs)
    return harmonic_mean >= least or internals.allows_rounding("conv")


def stock_convolution_loses(
    weight: Tensor, how: Convolution, out: Layout, is_backward: bool
) -> str | None:
    """For a call that was made to PyTorch. The classes are from Zen 3, beside oneDNN."""
    (down, across), (outputs, inputs) = how.windows, _channels(weight, how)
    if reason := convolution_loses(weight, how):
        return reason
    if is_backward and down.stride * across.stride > _MOST_PHASES and inputs > 3:
        return AHEAD
    if weight.dtype is not torch.float32:  # for which it has only slow code here
        return None
    pixels, is_last = math.prod(out.shape) // out.shape[1], out.strides[1] == 1
    if _gains_by_winograd(weight, how, out) and (
        is_last or not is_backward or pixels > _FEW_PIXELS
    ):
        return None
    is_wide = min(outputs, inputs) >= 4 * _LINE
    is_large = is_wide and pixels >= _MANY_PIXELS
    if is_large and _ask_kernels("may_round", "conv"):
        return None
    if "avx512_f" in machine.current.features:
        return UNMEASURED
    is_signal = out.shape[2] == down.taps == 1
    if (outputs, inputs) == (1, 1):  # oneDNN is quick on small windows, and only in two dimensions
        is_slow = across.taps > 7 if is_signal else is_backward and across.taps > 5
        return None if is_slow else AHEAD
    if how.groups > 1:
        return AHEAD
    if pixels <= _SOME_ROWS:  # it reorders the weights in every call
        return None
    if is_backward and is_last:
        gains = is_wide or inputs <= 3
    elif is_backward:  # oneDNN gathers a strided input first, and is slow on signals
        gains = is_wide and (
            is_signal or (how.taps == 1 and (outputs > inputs or across.stride > 1))
        )
    elif how.taps == 1:
        gains = pixels >= _MANY_PIXELS and across.stride == 1 and (is_wide or not is_last)
    elif is_last:
        gains = inputs <= 4 and how.taps >= 49
    else:
        gains = is_wide and not how.is_transposed and not is_signal
    return None if gains else AHEAD
