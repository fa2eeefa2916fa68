"""Compiled convolutional networks: what is fused, and that no layout shows in a result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiled import assert_same, compiled, explained
from torch import nn

import opforge
from opforge.testing.tolerance import INT8_INPUT_ERROR, relative_error

R = torch.randn


def norm(channels):
    layer = nn.BatchNorm2d(channels).eval()
    for each in layer.weight, layer.bias, layer.running_mean, layer.running_var:
        each.data.uniform_(0.5, 1.5)
    return layer


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 64, 5, 2, 2), norm(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1, bias=False), norm(64))
        depthwise = (
            nn.ZeroPad2d((0, 1, 2, 1)),
            nn.Conv2d(64, 64, 3, 2, groups=64),
            norm(64),
            nn.ReLU6(),
        )
        self.tail = nn.Sequential(*depthwise, norm(64), nn.SiLU(), nn.Conv2d(64, 20, 1))

    def forward(self, x):
        x = self.stem(x)
        return self.tail((self.block(x) + x).relu()).mean((2, 3))


@torch.no_grad()
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_network_is_one_plan_for_any_size_and_follows_its_weights(weights):
    model = opforge.freeze(copy.deepcopy(stock := Network()), weights)
    run, wide = compiled(model, dynamic=True), "convolution" + "_int8" * bool(weights)
    for shape in (2, 3, 40, 33), (3, 3, 71, 90):
        found, steps, others = explained(run, x := R(shape))
        assert not others and steps == [
            *("convolution+batch_norm+relu", "max_pool", f"{wide}+batch_norm+residual+relu"),
            *("convolution+batch_norm+relu6", "batch_norm+silu", wide, "mean"),
        ]
        assert relative_error(found, stock(x)) < (INT8_INPUT_ERROR if weights else 1e-5)
        for each in model, stock:
            each.block[1].running_var.data *= 3
            each.stem[0].weight.data.neg_()


USES = {
    "returned": lambda y: y,
    "viewed": lambda y: y.flatten(2).mT * 2,
    "sliced": lambda y: y[:, 1::2, 1:] + y[:, ::2, :-1],
    "permuted": lambda y: F.layer_norm(y.permute(0, 2, 3, 1), [16]).permute(0, 3, 1, 2) + y,
    "strided": lambda y: (y * 2).as_strided((5, 7), (9, 2)) + 1,
    "resized": lambda y: F.interpolate(F.group_norm(y, 4), scale_factor=2).cumsum(1),
    "joined": lambda y: torch.cat((y, y.sigmoid()), 1).softmax(1).sum(3),
    "broadcast": lambda y: y * y.mean((2, 3), keepdim=True).tanh() + y[:, :1],
    "pooled": lambda y: (
        F.max_pool2d(y, 2, ceil_mode=True),
        F.max_pool2d(y, 3, return_indices=True),
    ),
    "transposed": lambda y: F.conv_transpose2d(y, y.new_ones(16, 16, 2, 3), None, 2).relu() + 1,
    "a signal": lambda y: F.gelu(F.conv1d(y.flatten(2), y.new_ones(24, 16, 3), stride=2)).mT.cumsum(
        1
    ),
}


@torch.no_grad()
@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_what_follows_a_convolution_sees_stocks_values_and_strides(format):
    def f(x, weights):
        return [
            use(F.conv2d(x, weight, padding=1))
            for use, weight in zip(USES.values(), weights, strict=True)
        ]

    inputs = R(2, 16, 9, 7).contiguous(memory_format=format), [R(16, 16, 3, 3) / 12 for _ in USES]
    found, steps, others = explained(compiled(f), *inputs)
    assert steps.count("convolution") > len(USES) and "a whole graph" not in others
    for name, own, stock in zip(USES, found, f(*inputs), strict=True):
        assert_same(own, stock)
        assert name == "pooled" or own.stride() == stock.stride(), name


@torch.no_grad()
@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_group_norm_resizing_padding_and_rolls_need_no_pytorch(format):
    def f(x, gain, shift):
        return (
            F.silu(F.group_norm(x, 2, gain, shift)),
            F.group_norm(x + 1000, 38),
            F.group_norm(x[:, :, 0].bfloat16(), 1),
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (7, 11), mode="bilinear"),
            F.pad(x, (2, 0, 1, x.shape[3] % 4), value=-1.5),
            x.roll((-3, 40), (2, 3)),
            F.hardswish(x).floor(),
        )

    run = compiled(f, dynamic=True)
    for shape in (3, 38, 5, 9), (2, 38, 40, 61):
        x, gain, shift = R(shape).contiguous(memory_format=format), R(38), R(38)
        x[1, 20, 0, 0] = torch.nan
        found, steps, others = explained(run, x, gain, shift)
        assert {"group_norm+silu", "constant_pad_nd", "roll"} <= {*steps}
        assert not [name for name in others if "index" in name or "norm" in name]  # but for scales
        exact = f(x.double(), gain.double(), shift.double())
        for own, wanted, limit in zip(
            found, exact, [1e-5, 2e-4, 2e-2, 0, 1e-4, 0, 0, 0], strict=True
        ):
            torch.testing.assert_close(
                own.double(), wanted.double(), rtol=limit, atol=limit, equal_nan=True
            )
