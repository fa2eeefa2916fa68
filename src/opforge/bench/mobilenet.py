"""MobileNetV3-Large with random weights, as Howard and others (2019) describe it."""

import torch
from torch import Tensor, nn

# Each is (window, hidden channels, output channels, has a gate, has a hard swish, stride).
_BLOCKS = (
    *((3, 16, 16, 0, 0, 1), (3, 64, 24, 0, 0, 2), (3, 72, 24, 0, 0, 1)),
    *((5, 72, 40, 1, 0, 2), (5, 120, 40, 1, 0, 1), (5, 120, 40, 1, 0, 1)),
    *((3, 240, 80, 0, 1, 2), (3, 200, 80, 0, 1, 1), (3, 184, 80, 0, 1, 1), (3, 184, 80, 0, 1, 1)),
    *((3, 480, 112, 1, 1, 1), (3, 672, 112, 1, 1, 1)),
    *((5, 672, 160, 1, 1, 2), (5, 960, 160, 1, 1, 1), (5, 960, 160, 1, 1, 1)),
)


def _normed(
    inputs: int, outputs: int, window: int = 1, stride: int = 1, groups: int = 1
) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs, momentum=None))


class _Gate(nn.Sequential):
    def __init__(self, channels: int) -> None:
        narrow = (channels + 31) // 32 * 8
        layers = nn.Conv2d(channels, narrow, 1), nn.ReLU(), nn.Conv2d(narrow, channels, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), *layers, nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


class _Block(nn.Sequential):
    def __init__(self, inputs: int, *settings: int) -> None:
        window, hidden, outputs, has_gate, is_hard, stride = settings
        activation = nn.Hardswish if is_hard else nn.ReLU
        layers = [] if hidden == inputs else [_normed(inputs, hidden), activation()]
        layers += _normed(hidden, hidden, window, stride, hidden), activation()
        super().__init__(*layers, *[_Gate(hidden)] * has_gate, _normed(hidden, outputs))
        self._has_residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) if self._has_residual else super().forward(x)


def large() -> nn.Module:
    widths = 16, *(block[2] for block in _BLOCKS)
    model = nn.Sequential(
        *(_normed(3, 16, 3, 2), nn.Hardswish()),
        *(_Block(inputs, *block) for inputs, block in zip(widths, _BLOCKS, strict=False)),
        *(_normed(160, 960), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)),
    )
    with torch.no_grad():  # which gives the norms their statistics, so that no activation fades
        model(torch.randn(4, 3, 224, 224))
    return model.eval()
