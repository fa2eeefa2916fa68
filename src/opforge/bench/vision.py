"""Convolutional networks and their layers, beside oneDNN, ONNX Runtime and OpenVINO."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import freeze
from ..aten import accelerate
from ..testing.rounding import precision
from ..testing.tolerance import relative_error
from . import exporting, pretrained
from .benchmarks import Benchmark, Case, Contender, Loss
from .building import inferring, through_backend
from .models import DEEP_ERROR, at_high_precision, training_steps

FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
# Those that scikit-image ships, and so needs no download for.
_PHOTOGRAPHS = (
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "stereo_motorcycle",
    "camera",
    "coins",
    "clock",
)


def photographs(count: int) -> Tensor:
    """Returns random crops of the photographs, normalised as ImageNet's models expect."""
    from skimage import data

    crops = []
    for name in itertools.islice(itertools.cycle(_PHOTOGRAPHS), count):
        pixels = getattr(data, name)()
        image = torch.atleast_3d(torch.as_tensor(pixels[0] if type(pixels) is tuple else pixels))
        side = int(min(image.shape[:2]) * (0.6 + 0.4 * torch.rand(())))
        top, left = (int(torch.randint(size - side + 1, ())) for size in image.shape[:2])
        crop = image[top : top + side, left : left + side].expand(-1, -1, 3).permute(2, 0, 1) / 255
        crops.append(F.interpolate(crop[None], 224, mode="bilinear", antialias=True))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((torch.cat(crops) - mean) / deviation).contiguous()


def _disagreement(found: Tensor, expected: Tensor) -> float:
    return float((found.argmax(1) != expected.argmax(1)).float().mean())


LOSSES = (
    Loss("error of the logits", relative_error, 0.2),
    Loss("1 - top-1 agreement", _disagreement, 1),
)


def logits(model: Any, images: Tensor) -> Tensor:
    return model(images).logits


def _resnet(depth: int) -> Any:
    return pretrained.load(f"microsoft/resnet-{depth}", "ImageClassification")


def _inference(depth: int, setting: str, batch: int, has_runtimes: bool = True) -> Benchmark:
    """Builds a compiled ResNet. The peers stay in float32, whatever our setting is."""
    part = exporting.Part(_resnet(depth), logits).eval()
    images = photographs(batch)
    frozen = freeze(copy.deepcopy(part), "int8" if setting == "int8" else None)
    context = partial(precision, "high" if setting == "high" else "highest")
    ours = Contender("opforge", inferring(through_backend(frozen), images), context)
    channels_last = copy.deepcopy(part).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    peers = [Contender("stock", inferring(model, images)) for model in (part, channels_last)]
    peers += exporting.on_runtimes(part, [images]) if has_runtimes else []
    return Benchmark(
        ours,
        peers,
        inferring(part, images),
        tolerance=DEEP_ERROR,
        losses=LOSSES if setting else (),
    )


def _training(
    model: nn.Module, loss: Callable[[Any, Tensor], Tensor], images: Tensor, is_high: bool = False
) -> Benchmark:
    """Builds a step in which stock takes its faster memory format, and we take channels-last.

    Rounding moves some values across a ReLU's kink, which changes a gradient by far more than the
    rounding itself. So each gradient's distance from float64's is shown, and no tolerance applies.
    """

    def gradient(twin: nn.Module, x: Tensor) -> Tensor:
        grads = torch.autograd.grad(loss(twin, x), list(twin.parameters()))
        return torch.cat([grad.flatten() for grad in grads])

    steps: list[Any] = []
    for memory_format in list(FORMATS.values())[: 1 + (images.dim() == 4)]:
        twin = copy.deepcopy(model).to(memory_format=memory_format)  # type: ignore[call-overload]
        x = images.contiguous(memory_format=memory_format)
        steps.append(
            training_steps(twin, partial(loss, twin, x)) | {"answer": partial(gradient, twin, x)}
        )
    return Benchmark(
        Contender("opforge", context=at_high_precision if is_high else accelerate, **steps[-1]),
        [Contender("stock", **step) for step in reversed(steps)],
        lambda: gradient(copy.deepcopy(model).train().double(), images.double()),
        weighs_memory=not is_high,
        losses=[Loss("error of the gradient", relative_error, 0.3)],
    )


def _resnet_training(depth: int, batch: int, is_high: bool) -> Benchmark:
    labels = torch.randint(1000, (batch,))
    return _training(
        _resnet(depth), lambda model, x: model(x, labels=labels).loss, photographs(batch), is_high
    )


class _UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            layers = [
                (nn.Conv2d(channels, outputs, 3, 1, 1), nn.GroupNorm(8, outputs), nn.SiLU())
                for channels in (inputs, outputs)
            ]
            return nn.Sequential(*layers[0], *layers[1])

        self.down = nn.ModuleList(itertools.starmap(block, itertools.pairwise((3, *widths))))
        pairs = list(itertools.pairwise(reversed(widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairs)
        self.merge = nn.ModuleList(block(2 * width, width) for _, width in pairs)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, reversed(skips[:-1]), strict=True):
            x = merge(torch.cat((up(x), skip), 1))
        return self.head(x)


def _mobilenet() -> nn.Module:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    model = MobileNetV2ForImageClassification(MobileNetV2Config(classifier_dropout_prob=0.0))
    for layer in model.modules():  # or its activations would fade to nothing
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return exporting.Part(model, logits)


def _feature_extractor() -> nn.Module:
    return pretrained.load("facebook/wav2vec2-base-960h", "").feature_extractor


_NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "MobileNetV2": (_mobilenet, (4, 3, 224, 224)),
    "wav2vec2's features": (_feature_extractor, (1, 80_000)),
    "U-Net": (_UNet, (2, 3, 128, 128)),
}


def _network(name: str, way: str) -> Benchmark:
    make, shape = _NETWORKS[name]
    model = make().eval()
    x = torch.randn(shape)
    if way == "training":
        return _training(model, lambda model, x: model(x).square().mean(), x)
    twins = [model, copy.deepcopy(model).to(memory_format=torch.channels_last)]  # type: ignore[call-overload]
    peers = [Contender("stock", inferring(twin, x)) for twin in twins]
    if way == "eager":
        ours = replace(peers[1], name="opforge", context=accelerate)
    else:
        ours = Contender("opforge", inferring(through_backend(freeze(copy.deepcopy(model))), x))
    return Benchmark(ours, peers, peers[0].run, tolerance=DEEP_ERROR)


# Each has the input's shape, and makes the layer from the input's channels.
_LAYERS: dict[str, tuple[tuple[int, ...], Callable[[int], nn.Module]]] = {
    "7x7 stem": ((8, 3, 224, 224), lambda c: nn.Conv2d(c, 64, 7, 2, 3, bias=False)),
    "3x3 stem": ((8, 3, 224, 224), lambda c: nn.Conv2d(c, 32, 3, 2, 1)),
    "16x16 patches": ((4, 3, 224, 224), lambda c: nn.Conv2d(c, 384, 16, 16)),
    "3x3 of 16": ((64, 16, 32, 32), lambda c: nn.Conv2d(c, c, 3, 1, 1)),
    "3x3 of 64": ((8, 64, 56, 56), lambda c: nn.Conv2d(c, c, 3, 1, 1, bias=False)),
    "3x3 of 256": ((8, 256, 14, 14), lambda c: nn.Conv2d(c, c, 3, 1, 1, bias=False)),
    "3x3 of 512": ((1, 512, 7, 7), lambda c: nn.Conv2d(c, c, 3, 1, 1, bias=False)),
    "3x3 to 3": ((2, 64, 128, 128), lambda c: nn.Conv2d(c, 3, 3, 1, 1)),
    "3x3 stride 2": ((8, 128, 28, 28), lambda c: nn.Conv2d(c, 256, 3, 2, 1, bias=False)),
    "3x3 dilated": ((2, 128, 33, 33), lambda c: nn.Conv2d(c, c, 3, 1, 4, 4)),
    "3x3 in 32 groups": ((4, 256, 28, 28), lambda c: nn.Conv2d(c, c, 3, 1, 1, groups=32)),
    "3x3 in 4 groups": ((4, 256, 28, 28), lambda c: nn.Conv2d(c, c, 3, 1, 1, groups=4)),
    "5x5": ((32, 32, 14, 14), lambda c: nn.Conv2d(c, 64, 5)),
    "1x1 wider": ((8, 64, 56, 56), lambda c: nn.Conv2d(c, 256, 1, bias=False)),
    "1x1 narrower": ((8, 1024, 14, 14), lambda c: nn.Conv2d(c, 256, 1)),
    "1x1 of 24": ((4, 144, 56, 56), lambda c: nn.Conv2d(c, 24, 1, bias=False)),
    "1x1 stride 2": ((8, 256, 28, 28), lambda c: nn.Conv2d(c, 512, 1, 2, bias=False)),
    "1x1 of one pixel": ((4, 480, 1, 1), lambda c: nn.Conv2d(c, 120, 1)),
    "depthwise 3x3": ((4, 144, 56, 56), lambda c: nn.Conv2d(c, c, 3, 1, 1, groups=c)),
    "depthwise 3x3 stride 2": ((4, 96, 112, 112), lambda c: nn.Conv2d(c, c, 3, 2, 1, groups=c)),
    "depthwise 7x7": ((4, 384, 14, 14), lambda c: nn.Conv2d(c, c, 7, 1, 3, groups=c)),
    "transposed 2x2": ((2, 128, 32, 32), lambda c: nn.ConvTranspose2d(c, 64, 2, 2)),
    "transposed 4x4": ((16, 256, 8, 8), lambda c: nn.ConvTranspose2d(c, 128, 4, 2, 1)),
    "1-D of 10": ((1, 1, 80_000), lambda c: nn.Conv1d(c, 512, 10, 5)),
    "1-D stride 2": ((1, 512, 4000), lambda c: nn.Conv1d(c, c, 3, 2)),
    "1-D dilated": ((4, 128, 2000), lambda c: nn.Conv1d(c, c, 7, 1, 9, 3)),
    "1-D depthwise": ((4, 256, 500), lambda c: nn.Conv1d(c, c, 31, 1, 15, groups=c)),
    "1-D transposed": ((1, 256, 400), lambda c: nn.ConvTranspose1d(c, 128, 16, 8, 4)),
}


def layer_call(
    shape: tuple[int, ...], build: Callable[[int], nn.Module], format: str, trains: bool
) -> Callable[[], Any]:
    """Returns a layer's forward pass on an input of this shape, or else its backward pass."""
    layer = build(shape[1]).to(memory_format=FORMATS[format])  # type: ignore[call-overload]
    x = torch.randn(shape).contiguous(memory_format=FORMATS[format]).requires_grad_(shape[1] > 3)
    y = layer(x)
    leaves = [leaf for leaf in (x, *layer.parameters()) if leaf.requires_grad]
    grad = torch.randn_like(y)
    return partial(torch.autograd.grad, y, leaves, grad, True) if trains else inferring(layer, x)


def _layer(name: str, format: str, trains: bool) -> Benchmark:
    run = layer_call(*_LAYERS[name], format, trains)
    return Benchmark(
        Contender("opforge", run, accelerate), [Contender("stock", run)], run, may_decline=True
    )


def cases() -> Iterator[Case]:
    for trains, name, format in itertools.product((False, True), _LAYERS, FORMATS):
        if format == "NCHW" or len(_LAYERS[name][0]) == 4:
            group = "convolution" + "-backward" * trains
            yield Case(group, f"{name}, {format}", partial(_layer, name, format, trains))
    if pretrained.missing() or not find_spec("skimage"):
        return
    for setting in "", "high", "int8":
        group = "compiled-ResNet" + f"-{setting}" * bool(setting)
        for depth, batch in itertools.product((18, 50), (1, 16)):
            yield Case(group, f"{depth} B{batch}", partial(_inference, depth, setting, batch))
    for depth in 18, 50:
        yield Case(
            "accuracy-ResNet-int8", f"{depth} B128", partial(_inference, depth, "int8", 128, False)
        )
    for is_high, depth in itertools.product((False, True), (18, 50)):
        group = "training-ResNet" + "-high" * is_high
        yield Case(group, f"{depth} B8", partial(_resnet_training, depth, 8, is_high))
    for way, name in itertools.product(("eager", "compiled", "training"), _NETWORKS):
        yield Case(f"{way}-network", name, partial(_network, name, way))
