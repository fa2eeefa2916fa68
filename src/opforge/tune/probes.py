"""The calls that are timed beside PyTorch. Each counts for the class in which routing puts it.

They have the sizes of real layers, are brief, and differ from the benchmarks' shapes, so that those
can tell whether a verdict holds for the rest of its class.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..bench import vision
from ..bench.building import inferring, label
from ..bench.linear import has_onednn
from ..bench.recurrent import RecurrentShape, training_step

Run = Callable[[], Any]


class Probe(NamedTuple):
    name: str
    table: str  # of the profile
    build: Callable[[], Run]
    dtype: torch.dtype = torch.float32
    precision: str = "highest"
    is_like_fused: bool = False  # whether a compiled graph would run this convolution as it is


# (rows, inputs, outputs) of linear layers. The backward pass adds two products of other layouts.
_LINEAR_LAYERS = (
    *((1, 256, 256), (8, 96, 96), (1, 1024, 4096), (1, 384, 16384), (1, 100_000, 24)),
    *((4, 640, 2560), (10, 2048, 2048), (28, 512, 512), (20, 40_000, 24), (3, 896, 12_000)),
    *((12_000, 1024, 1), (30_000, 256, 1), (16_000, 512, 6), (6000, 200, 30), (1500, 12, 1500)),
    *((8000, 4, 256), (160, 40, 6000), (72, 128, 128), (120, 320, 320), (48, 1024, 512)),
    *((10_000, 80, 80), (80, 16_000, 80), (256, 1024, 1024), (1536, 512, 768), (400, 3000, 250)),
)
# (batch, rows, terms, columns), as attention has them when it is spelled out.
_BATCHES = (24, 96, 64, 96), (8, 320, 320, 48), (32, 1, 128, 1024), (4, 200, 256, 256)
_HALF_LAYERS = (2, 512, 2048), (48, 128, 128), (160, 256, 256)
_LARGE_LAYERS = (512, 1024, 1536), (1024, 256, 512)

_C = nn.Conv2d
_T = nn.ConvTranspose2d
# Each has the input's shape, and makes the layer from the input's channels.
_CONVOLUTIONS: dict[str, tuple[tuple[int, ...], Callable[[int], nn.Module]]] = {
    "7x7 stem": ((3, 3, 192, 192), lambda c: _C(c, 64, 7, 2, 3, bias=False)),
    "3x3 stem": ((6, 3, 192, 192), lambda c: _C(c, 24, 3, 2, 1)),
    "3x3 of grey": ((32, 1, 28, 28), lambda c: _C(c, 32, 3)),
    "4x4 patches": ((4, 3, 160, 160), lambda c: _C(c, 96, 4, 4)),
    "14x14 patches": ((2, 3, 224, 224), lambda c: _C(c, 512, 14, 14)),
    "3x3 of 16": ((12, 16, 56, 56), lambda c: _C(c, c, 3, 1, 1)),
    "3x3 of 24": ((16, 24, 28, 28), lambda c: _C(c, c, 3, 1, 1)),
    "3x3 of 32": ((4, 32, 64, 64), lambda c: _C(c, c, 3, 1, 1)),
    "3x3 of 48": ((4, 48, 48, 48), lambda c: _C(c, c, 3, 1, 1)),
    "3x3 of 64": ((4, 64, 48, 48), lambda c: _C(c, c, 3, 1, 1, bias=False)),
    "3x3 of 192": ((6, 192, 16, 16), lambda c: _C(c, c, 3, 1, 1)),
    "3x3 of 448": ((1, 448, 8, 8), lambda c: _C(c, c, 3, 1, 1, bias=False)),
    "3x3 on 4x4": ((12, 256, 4, 4), lambda c: _C(c, c, 3, 1, 1)),
    "3x3 to 4": ((1, 96, 96, 96), lambda c: _C(c, 4, 3, 1, 1)),
    "3x3 stride 2 of 32": ((4, 32, 80, 80), lambda c: _C(c, 64, 3, 2, 1)),
    "3x3 stride 2 of 64": ((4, 64, 56, 56), lambda c: _C(c, 128, 3, 2, 1, bias=False)),
    "3x3 stride 2 of 256": ((4, 256, 14, 14), lambda c: _C(c, 384, 3, 2, 1)),
    "3x3 dilated": ((1, 160, 40, 40), lambda c: _C(c, c, 3, 1, 2, 2)),
    "5x5 of 16": ((24, 16, 16, 16), lambda c: _C(c, 32, 5)),
    "5x5 of 64": ((4, 64, 20, 20), lambda c: _C(c, 128, 5, 1, 2)),
    "3x3 in 2 groups": ((4, 192, 20, 20), lambda c: _C(c, c, 3, 1, 1, groups=2)),
    "3x3 in 8 groups": ((4, 256, 20, 20), lambda c: _C(c, c, 3, 1, 1, groups=8)),
    "3x3 in 32 groups": ((2, 128, 40, 40), lambda c: _C(c, c, 3, 1, 1, groups=32)),
    "1x1 of 16": ((4, 16, 80, 80), lambda c: _C(c, 96, 1, bias=False)),
    "1x1 to 12": ((4, 64, 64, 64), lambda c: _C(c, 12, 1)),
    "1x1 to 32": ((4, 192, 28, 28), lambda c: _C(c, 32, 1, bias=False)),
    "1x1 to 40": ((2, 240, 20, 20), lambda c: _C(c, 40, 1)),
    "1x1 of 64": ((4, 64, 64, 64), lambda c: _C(c, 192, 1)),
    "1x1 of 128": ((8, 128, 28, 28), lambda c: _C(c, 512, 1, bias=False)),
    "1x1 of 512": ((8, 512, 24, 24), lambda c: _C(c, 128, 1, bias=False)),
    "1x1 of 768": ((10, 768, 14, 14), lambda c: _C(c, 192, 1)),
    "1x1 of 1536": ((6, 1536, 12, 12), lambda c: _C(c, 256, 1)),
    "1x1 of 512 on 7x7": ((8, 512, 7, 7), lambda c: _C(c, 2048, 1, bias=False)),
    "1x1 of 256 on 14x14": ((2, 256, 14, 14), lambda c: _C(c, 1024, 1, bias=False)),
    "1x1 stride 2": ((4, 256, 40, 40), lambda c: _C(c, 384, 1, 2, bias=False)),
    "1x1 stride 2 of 64": ((8, 64, 48, 48), lambda c: _C(c, 128, 1, 2)),
    "1x1 of a pixel": ((2, 672, 1, 1), lambda c: _C(c, 168, 1)),
    "1x1 of 16 pixels": ((16, 96, 1, 1), lambda c: _C(c, 384, 1)),
    "depthwise 3x3": ((6, 128, 56, 56), lambda c: _C(c, c, 3, 1, 1, groups=c)),
    "depthwise 3x3 of 96": ((4, 96, 48, 48), lambda c: _C(c, c, 3, 1, 1, groups=c)),
    "depthwise 5x5": ((4, 480, 14, 14), lambda c: _C(c, c, 5, 1, 2, groups=c)),
    "depthwise 3x3 on 14x14": ((4, 576, 14, 14), lambda c: _C(c, c, 3, 1, 1, groups=c)),
    "depthwise stride 2": ((6, 64, 112, 112), lambda c: _C(c, c, 3, 2, 1, groups=c)),
    "depthwise stride 2 of 240": ((4, 240, 28, 28), lambda c: _C(c, c, 3, 2, 1, groups=c)),
    "depthwise 7x7": ((2, 192, 28, 28), lambda c: _C(c, c, 7, 1, 3, groups=c)),
    "depthwise 7x7 of 512": ((4, 512, 12, 12), lambda c: _C(c, c, 7, 1, 3, groups=c)),
    "transposed 2x2": ((2, 192, 24, 24), lambda c: _T(c, 96, 2, 2)),
    "transposed 4x4": ((8, 128, 12, 12), lambda c: _T(c, 64, 4, 2, 1)),
    "transposed 3x3": ((2, 48, 48, 48), lambda c: _T(c, 24, 3, 2, 1, 1)),
    "1-D of samples": ((2, 1, 24_000), lambda c: nn.Conv1d(c, 256, 16, 8)),
    "1-D of 80": ((1, 80, 2000), lambda c: nn.Conv1d(c, 384, 3, 1, 1)),
    "1-D stride 2": ((1, 384, 1500), lambda c: nn.Conv1d(c, c, 3, 2, 1)),
    "1-D dilated": ((2, 96, 2400), lambda c: nn.Conv1d(c, c, 5, 1, 8, 4)),
    "1-D of 32": ((2, 32, 8000), lambda c: nn.Conv1d(c, c, 7, 1, 3)),
    "1-D depthwise of 4": ((2, 768, 256), lambda c: nn.Conv1d(c, c, 4, 1, 3, groups=c)),
    "1-D depthwise of 15": ((4, 192, 400), lambda c: nn.Conv1d(c, c, 15, 1, 7, groups=c)),
    "1-D transposed": ((1, 128, 800), lambda c: nn.ConvTranspose1d(c, 64, 8, 4, 2)),
}
_OTHER_PRECISIONS = "3x3 stride 2 of 64", "1x1 of 64"

_RECURRENT_LAYERS = (
    RecurrentShape(24, 8, 192, 192),
    RecurrentShape(2, 32, 256, 256),
    RecurrentShape(1, 2, 1280, 1024),
    RecurrentShape(10, 2, 768, 1024),
    RecurrentShape(1, 24, 1024, 1024),
    RecurrentShape(3, 96, 1536, 128),
    RecurrentShape(8, 40, 512, 512),
)


def _linear(form: str, sizes: tuple[int, ...], dtype: torch.dtype) -> Run:
    rows, inputs, outputs = sizes
    x, weight, grad, bias = (
        torch.empty(shape, dtype=dtype).uniform_(-1, 1)
        for shape in ((rows, inputs), (outputs, inputs), (rows, outputs), (outputs,))
    )
    return {
        "linear": partial(F.linear, x, weight, bias),
        "linear without a bias": partial(F.linear, x, weight),
        "input's gradient": partial(torch.mm, grad, weight),
        "weight's gradient": partial(torch.mm, grad.T, x),
    }[form]


def _batch(batch: int, rows: int, terms: int, columns: int) -> Run:
    left = torch.randn(batch, rows, terms)
    if terms < columns:  # as for the scores
        return partial(torch.bmm, left, torch.randn(batch, columns, terms).mT)
    return partial(torch.bmm, left, torch.randn(batch, terms, columns))


def _products() -> Iterator[Probe]:
    def linear(form: str, shape: tuple[int, ...], dtype: Any, precision: str = "highest") -> Probe:
        build = partial(_linear, form, shape, dtype)
        return Probe(f"{form} {label(shape)}", "products", build, dtype, precision)

    passes = "linear", "input's gradient", "weight's gradient"
    for index, shape in enumerate(_LINEAR_LAYERS):
        forms = *passes, "linear without a bias"
        yield from (linear(form, shape, torch.float32) for form in forms[: 3 + index % 2])
    for sizes in _BATCHES:
        yield Probe(f"bmm {label(sizes)}", "products", partial(_batch, *sizes))
    for dtype, shape in itertools.product((torch.bfloat16, torch.float16), _HALF_LAYERS):
        yield linear("linear", shape, dtype)
    for shape, form in itertools.product(_LARGE_LAYERS, passes):
        yield linear(form, shape, torch.float32, "high")
        if has_onednn(torch.bfloat16):  # or PyTorch would take seconds
            yield linear(form, shape, torch.bfloat16)


def _convolutions() -> Iterator[Probe]:
    for name, (shape, make) in _CONVOLUTIONS.items():
        formats = list(vision.FORMATS)[: len(shape) - 2]
        for format, trains in itertools.product(formats, (False, True)):
            build = partial(vision.layer_call, shape, make, format, trains)
            probe = Probe(f"{name}, {format}{', backward' * trains}", "convolutions", build)
            yield probe._replace(is_like_fused=format == "NHWC" and not trains)
            if name in _OTHER_PRECISIONS:
                yield probe._replace(precision="high")


def _recurrent(kind: type[nn.Module], layer: RecurrentShape, trains: bool) -> Run:
    model, x, grad = layer.for_training(kind)
    return training_step(model, x, grad) if trains else inferring(lambda: model(x)[0])


def _recurrences() -> Iterator[Probe]:
    for kind, layer, trains in itertools.product(
        (nn.GRU, nn.LSTM), _RECURRENT_LAYERS, (False, True)
    ):
        name = f"{kind.__name__} {layer}{', training' * trains}"
        yield Probe(name, "recurrences", partial(_recurrent, kind, layer, trains))


def all_probes() -> list[Probe]:
    return [*_products(), *_convolutions(), *_recurrences()]
