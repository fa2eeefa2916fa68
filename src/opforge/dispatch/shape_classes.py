"""Sorts calls into the classes of shapes that a machine's profile has a standing for.

What follows a colon in a name divides a class further, for profiles that measured its parts apart.
The boundaries between classes are the same on every machine. Work is counted in multiply-adds.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime import internals
from ..runtime.plans import Layout
from ..spec.convolution import Convolution

SKINNY_ROWS = 8
_FEW_ROWS = 16
_SOME_ROWS = 32
_SHALLOW = 48  # terms in each sum
_LARGE_SIDE = 48
_MOST_BRIEF_WORK = 1 << 19
_MOST_BRIEF_BF16_WORK = 1 << 22

LINE_CHANNELS = 16  # with fewer than a cache line's floats, our vectors are partly empty
WIDE_CHANNELS = 64
_MOST_PHASES = 16  # of a transposed convolution, which has one for each remainder by its stride
_TINY_PLANE = 16  # pixels of an image, whose Winograd tiles are then mostly padding
_FEW_PIXELS = 32
_SOME_PIXELS = 128
_MANY_PIXELS = 2048
_STEM_CHANNELS = 4
_NARROW_CHANNELS = 24

_LEAST_LARGE_WORK = 1 << 26
_FEW_STEPS = 4
_MOST_SMALL_STEP_WORK = 1 << 19
_MOST_MEDIUM_STEP_WORK = 1 << 24


def product_work(rows: int, right: Tensor) -> int:
    """Returns a product's work. Fetching the right operand costs as much as four rows."""
    return (rows + 4) * right.numel()


def of_bf16_product(left: Tensor, right: Tensor) -> str:
    """Returns the class of a product for which both we and PyTorch use the bfloat16 dot product."""
    batches, rows, depth = (1, *left.shape)[-3:]
    work = product_work(rows, right) + 32 * rows * right.shape[-1]
    if batches * work < _MOST_BRIEF_BF16_WORK:
        return "brief bf16"
    return "skinny bf16" if rows <= SKINNY_ROWS and depth >= _SHALLOW else "bf16"


def _form_of_product(left: Tensor, right: Tensor) -> str:
    batches, rows, depth = (1, *left.shape)[-3:]
    columns = right.shape[-1]
    if batches > 1:
        return "a batch"
    if rows == 1:
        return "one row" if product_work(rows, right) >= _MOST_BRIEF_WORK else "one brief row"
    if rows <= _SOME_ROWS:
        return "a few rows"
    if columns <= _SOME_ROWS:
        return "a few columns"
    if depth < _SHALLOW:
        return "a few terms"
    return "large" if product_work(rows, right) >= _LEAST_LARGE_WORK else "medium"


def of_float32_product(left: Tensor, right: Tensor, has_addend: bool, is_small: bool) -> str:
    """Returns the class of a float32 product, which `is_small` if its gain cannot repay a call."""
    batches, rows, depth = (1, *left.shape)[-3:]
    columns = right.shape[-1]
    is_transposed = left.stride(-1) != 1
    # This is the layout of `nn.Linear`.
    is_linear = batches == 1 and not is_transposed and right.stride(-2) == 1
    if is_linear and has_addend and product_work(rows, right) < _MOST_BRIEF_WORK:
        return "brief linear"
    form = _form_of_product(left, right)
    is_vector = rows == 1 or (columns == 1 and not is_transposed)
    # In a batch, or with one thread, each matrix gets only one thread.
    is_serial_vector = is_vector and (batches > 1 or torch.get_num_threads() == 1)
    if is_linear and depth >= _SHALLOW and (has_addend or 1 < rows <= _SOME_ROWS):
        if is_small:
            return "small linear"
        return "serial linear vector" if is_serial_vector else f"linear: {form}"
    if is_small:
        return "small"
    if rows <= _FEW_ROWS and depth < _SHALLOW and columns > rows:
        return "shallow"
    if is_serial_vector:
        return "serial vector"
    is_large = min(rows, columns) > _LARGE_SIDE and depth > 2 * _LARGE_SIDE
    return f"large transposed: {form}" if is_transposed and is_large else f"general: {form}"


def _channels(weight: Tensor, how: Convolution) -> tuple[int, int]:
    """Returns the output and the input channels of one group."""
    outputs, inputs = weight.shape[0] // how.groups, weight.shape[1]
    return (inputs, outputs) if how.is_transposed else (outputs, inputs)


def _has_many_phases(how: Convolution) -> bool:
    return how.windows[0].stride * how.windows[1].stride > _MOST_PHASES


def of_fused_convolution(weight: Tensor, how: Convolution) -> str:
    """Returns the class of a convolution whose layout and epilogue we may choose, as in a graph."""
    channels = _channels(weight, how)
    is_depthwise = channels == (1, 1) and how.groups >= LINE_CHANNELS // 2
    if how.groups > 1 and min(channels) < LINE_CHANNELS and not is_depthwise:
        return "narrow groups"
    return "many phases" if how.is_transposed and _has_many_phases(how) else "fused"


def _suits_winograd(weight: Tensor, how: Convolution, out: Layout, least_channels: int) -> bool:
    """Returns whether the products that Winograd's method saves outweigh its transforms."""
    outputs, inputs = _channels(weight, how)
    if not how.is_winograd(outputs, inputs) or out.shape[2] * out.shape[3] <= _TINY_PLANE:
        return False
    harmonic_mean = 2 * outputs * inputs / (outputs + inputs)
    return harmonic_mean >= least_channels or internals.allows_rounding("conv")


def _layout_of(images: Layout) -> str:
    return "channels-last" if images.strides[1] == 1 else "channels-first"


def _form_of_convolution(weight: Tensor, how: Convolution, out: Layout) -> str:
    outputs, inputs = _channels(weight, how)
    down, across = how.windows
    layout = _layout_of(out)
    if out.shape[2] == down.taps == 1 < across.taps:
        return "transposed signal" if how.is_transposed else "signal"
    if how.is_transposed:
        return f"{layout} transposed"
    if how.groups == 1 and inputs <= _STEM_CHANNELS:
        return f"{layout} {'patches' if across.stride >= across.taps else 'stem'}"
    fewest = min(outputs, inputs)
    width = "wide " if fewest >= WIDE_CHANNELS else "narrow " if fewest >= _NARROW_CHANNELS else ""
    gaps = "strided " if across.stride > 1 else "dilated " if across.dilation > 1 else ""
    window = {1: "1 x 1", 9: "3 x 3"}.get(how.taps, "window")
    return f"{layout} {width}{gaps}{window}"


def of_convolution(
    weight: Tensor,
    how: Convolution,
    out: Layout,
    is_backward: bool,
    winograd_channels: int,
    may_use_int16: Callable[[], bool],
) -> str:
    """Returns the class of a convolution on its own, with the layout that its caller chose."""
    kind = of_fused_convolution(weight, how)
    if kind == "fused":
        kind = _kind_of_convolution(weight, how, out, is_backward, winograd_channels, may_use_int16)
    if weight.dtype is not torch.float32:
        return kind
    backward = ", backward" if is_backward and not kind.endswith("backward") else ""
    form = _layout_of(out) if kind == "int16" else _form_of_convolution(weight, how, out)
    return f"{kind}: {form}{backward}"


def _kind_of_convolution(
    weight: Tensor,
    how: Convolution,
    out: Layout,
    is_backward: bool,
    winograd_channels: int,
    may_use_int16: Callable[[], bool],
) -> str:
    outputs, inputs = _channels(weight, how)
    if is_backward and _has_many_phases(how) and inputs > 3:
        return "many phases"
    if weight.dtype is not torch.float32:
        return "widened"
    pixels = math.prod(out.shape) // out.shape[1]
    is_channels_last = out.strides[1] == 1
    is_wide = min(outputs, inputs) >= WIDE_CHANNELS
    is_brief_backward = is_backward and not is_channels_last and pixels <= _SOME_PIXELS
    if not is_brief_backward and _suits_winograd(weight, how, out, winograd_channels):
        return "winograd"
    if is_wide and pixels >= _MANY_PIXELS and may_use_int16():
        return "int16"

    down, across = how.windows
    is_signal = out.shape[2] == down.taps == 1
    if (outputs, inputs) == (1, 1):
        is_long = across.taps > 7 if is_signal else is_backward and across.taps > 5
        return "long depthwise" if is_long else "depthwise"
    if how.groups > 1:
        return "grouped"
    if pixels <= _FEW_PIXELS:
        return "few pixels"
    if is_backward and is_channels_last:
        if is_wide:
            return "wide channels-last backward"
        return "channels-last stem backward" if inputs <= 3 else "backward"
    if is_backward:
        if is_wide and is_signal:
            return "wide signal backward"
        is_projection = how.taps == 1 and (outputs > inputs or across.stride > 1)
        return "wide projection backward" if is_wide and is_projection else "backward"
    if how.taps == 1:
        is_large = pixels >= _MANY_PIXELS and across.stride == 1
        return "large 1 x 1" if is_large and (is_wide or not is_channels_last) else "forward"
    if is_channels_last:
        return (
            "large channels-last stem" if inputs <= _STEM_CHANNELS and how.taps >= 49 else "forward"
        )
    is_plain_image = not how.is_transposed and not is_signal
    return "wide channels-first" if is_wide and is_plain_image else "forward"


def step_work(rows: int, weights: int) -> int:
    """Returns the work of a recurrent step. Fetching its weights costs as much as four rows."""
    return (rows + 4) * weights


def of_recurrence(steps: int, rows: int, weights: int, is_fused: bool, trains: bool) -> str:
    """Returns the class of a float32 recurrent layer, which `is_fused` if oneDNN would run it."""
    kind = f"{'fused' if is_fused else 'unfused'} {'training' if trains else 'inference'}"
    work = step_work(rows, weights)
    if work <= _MOST_MEDIUM_STEP_WORK:
        return f"{kind}: {'small' if work <= _MOST_SMALL_STEP_WORK else 'medium'} steps"
    length = "a few" if steps <= _FEW_STEPS else "many"
    return f"{kind}: {length} large steps of {'a few' if rows <= SKINNY_ROWS else 'many'} rows"
