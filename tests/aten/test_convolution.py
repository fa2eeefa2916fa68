"""Stock's convolutions and batch norm under `accelerate()`, against float64."""

import copy
import itertools
import math
import random
from functools import partial

import machines
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, guarded, ran
from torch import nn
from torch._subclasses import FakeTensorMode

import opforge
from opforge.backends import cpu
from opforge.backends.cpu.conv import direct, layouts, shifted_gradient
from opforge.dispatch import takeovers
from opforge.ops.conv._convolution import checked, images_layout
from opforge.runtime import machine, memory, recording
from opforge.testing.rounding import precision
from opforge.testing.tolerance import LIMITS, ROUNDED_ROW_LIMIT, relative_error

R, LAST = torch.randn, torch.channels_last


def with_grads(function, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    output = function(*leaves)
    grad = (torch.arange(output.numel()) % 7 - 2).view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, grad)


def on_our_kernels(function, tensors):
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        found = with_grads(function, tensors)
    assert ran(calls) and not ran(calls, "torch")
    return found


def exactly(function, tensors):
    return with_grads(function, [each.double() for each in tensors])


def odd_convolution(draw):
    axes, kind = draw([1, 2, 2]), draw(["dense", "3x3", "depthwise", "grouped", "pointwise"])
    groups, channels, outputs = 1, draw([1, 3, 7, 16, 33, 130]), draw([1, 5, 16, 24, 50, 100])
    taps, stride, padding, dilation = (
        [draw(each) for _ in range(axes)]
        for each in ([1, 2, 3, 4, 7], [1, 1, 2, 3], [0, 0, 1, 2, 4], [1, 1, 1, 2, 3])
    )
    if kind == "3x3":
        taps, stride, padding, dilation = [3, 3], [1, 1], [draw([0, 1, 3]), 1], [1, 1]
        channels, outputs = draw([16, 17, 70, 130, 263]), draw([16, 19, 50, 150])
    elif kind == "depthwise":
        groups, channels, outputs = channels, 1, 1
    elif kind == "grouped":
        groups, channels = draw([2, 3]), min(channels, 33)
    elif kind == "pointwise":
        taps, padding = [1] * axes, [0] * axes
    is_transposed = draw([False, False, True])
    extra = [draw(range(each)) * is_transposed for each in stride]
    size = [draw([4, 7, 13, 22] if len(taps) == 2 else [9, 100, 300]) for _ in taps]
    matrix = (channels * groups, outputs) if is_transposed else (outputs * groups, channels)
    tensors = []
    for shape in (draw([1, 2, 5]), channels * groups, *size), (*matrix, *taps), (outputs * groups,):
        like = R(shape)
        if len(shape) > 1 and draw([False, True]):
            like = like.movedim(1, -1).contiguous().movedim(-1, 1)
        tensors.append(guarded(shape, like.dtype, like.stride(), draw([False, True])).copy_(like))
    options = stride, padding, dilation, is_transposed, extra, groups
    return lambda x, w, b=None: torch.convolution(x, w, b, *options), tensors[: draw([2, 3])]


@pytest.fixture(params=["F(2 x 2)", "F(4 x 4)"])
def _each_method(request):
    """The second needs "high" precision, which is kept from also rounding to int16."""
    setting = "highest" if request.param == "F(2 x 2)" else "high"
    with machines.forcing(int16=False), precision(setting):
        yield


each_method = pytest.mark.usefixtures("_each_method")


@each_method
@pytest.mark.parametrize("seed", [*range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)])
def test_odd_shapes_between_guard_pages(seed, monkeypatch):
    monkeypatch.setattr(memory, "empty", guarded)
    monkeypatch.setattr(memory, "workspace", lambda size: guarded([size], torch.float32))
    monkeypatch.setattr(layouts, "_CHUNK_BYTES", 4096)
    draw, tried = random.Random(repr(seed)).choice, 0
    for _ in range(40 if type(seed) is int else 40 * len(seed)):
        function, tensors = odd_convolution(draw)
        torch.set_num_threads(draw([1, 2, 5]))
        try:
            exact = exactly(function, tensors)
        except RuntimeError:  # the window does not fit
            continue
        assert_close(found := on_our_kernels(function, tensors), exact)
        # oneDNN corrupts the heap on some of these shapes, so PyTorch only predicts its strides.
        with FakeTensorMode() as mode:
            stock = with_grads(function, [mode.from_tensor(each) for each in tensors])
        for own, other in zip(found, stock, strict=True):
            assert own.squeeze().stride() == other.squeeze().stride()
        tried += 1
    assert tried > 25


@each_method
@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("groups", [1, 32])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(value, groups):
    """The largest finite value overflows in Winograd's transforms alone."""
    tensors = R(2, 32, 17, 18), R(32, 32 // groups, 3, 3).abs().clamp(0.1, 0.9)
    tensors[0][1, 5, 7, 6] = value

    def function(x, weight):
        return F.conv2d(x, weight, None, 1, 1, 1, groups) / 8

    found = on_our_kernels(function, tensors)
    assert (~found[0].isfinite()).sum() == (0 if value == 3e38 else 9 * 32 // groups)
    assert_close(found, exactly(function, tensors))


@each_method
@pytest.mark.parametrize(
    ("shape", "outputs"), [((2, 17, 30, 131), 33), ((1, 145, 9, 9), 150), ((9, 129, 6, 7), 49)]
)
def test_ordinary_data_does_not_fall_back_on_the_direct_product(shape, outputs, monkeypatch):
    monkeypatch.setattr(direct, "correlate", lambda *_: None)
    monkeypatch.setattr(direct, "filters_gradient", lambda *_: None)
    monkeypatch.setattr(shifted_gradient, "_GATHERING_WORK", math.inf)
    tensors = R(shape).relu(), R(outputs, shape[1], 3, 3)
    function = partial(F.conv2d, padding=1)
    assert_close(on_our_kernels(function, tensors), exactly(function, tensors))


@pytest.mark.parametrize("padding", [0, 1, 2])
@pytest.mark.parametrize("threads", [1, 5])
def test_an_impulse_anywhere_gives_the_filters_exactly(padding, threads):
    torch.set_num_threads(threads)
    weight = R(40, 35, 3, 3)
    for image, y, x in itertools.product((0, 7), (0, 1, 8, 15, 16), (0, 7, 8, 17, 18)):
        impulse = torch.zeros(8, 35, 17, 19)
        impulse[image, 34, y, x] = 1
        with opforge.accelerate(), opforge.backend("cpu"):
            found = F.conv2d(impulse, weight, padding=padding)
        assert torch.equal(found, F.conv2d(impulse, weight, padding=padding))


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.conv2d(R(2, 32, 20, 20), R(32, 31, 3, 3)),
        lambda: F.conv2d(R(2, 32, 20, 20), R(32, 32, 3, 3), R(31)),
        lambda: F.conv2d(R(2, 32, 2, 200), R(32, 32, 3, 3)),
        lambda: F.conv2d(R(2, 32, 20, 20), R(33, 16, 3, 3), groups=2),
        lambda: F.conv2d(R(2, 32, 20, 20), R(32, 32, 3, 3), stride=0),
        lambda: F.conv2d(R(2, 32, 20, 20), R(32, 32, 3, 3), padding=-1),
        lambda: F.conv2d(R(2, 32, 20, 20), R(32, 32, 3, 3).bfloat16()),
        lambda: F.conv_transpose1d(R(2, 32, 200), R(32, 32, 3), output_padding=2, stride=2),
        lambda: F.batch_norm(R(8, 32, 20, 20), R(31), R(32)),
        lambda: F.batch_norm(R(8, 32, 20, 20), None, None),
    ],
)
def test_mistakes_get_stocks_errors(call):
    with pytest.raises(RuntimeError) as stock:
        call()
    with opforge.accelerate(), opforge.backend("cpu"), pytest.raises(RuntimeError) as ours:
        call()
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize(
    ("host", "layer", "is_taken"),
    [
        (machines.ZEN_3, partial(nn.Conv2d, 64, 64, 3), True),
        (machines.ZEN_3, partial(nn.Conv2d, 64, 64, 3, groups=16), False),
        (machines.ICE_LAKE, partial(nn.Conv2d, 64, 64, 3), True),
        (machines.ICE_LAKE, partial(nn.Conv2d, 64, 16, 3), False),
        (machines.ICE_LAKE, partial(nn.Conv2d, 64, 64, 5, 2), False),
        (machines.GRAVITON_3, partial(nn.Conv2d, 64, 64, 3), False),
        (machines.APPLE_M2, partial(nn.Conv2d, 64, 64, 5, 2), True),
        (machines.APPLE_M2, partial(nn.Conv2d, 64, 64, 1), False),
    ],
)
@pytest.mark.parametrize("way", ["accelerate", "freeze"])
def test_default_routing(host, layer, is_taken, way, monkeypatch):
    monkeypatch.setattr(machine, "current", host)
    stock, x = layer(), R(2, 64, 30, 30)
    expected = copy.deepcopy(stock).double()(x.double())
    opforge.accelerate() if way == "accelerate" else opforge.freeze(stock)
    with torch.no_grad():
        with opforge.explain() as calls:
            stock(x)
        assert ran(calls) == ({"convolution"} if is_taken else set())
        for _ in range(40):  # by then, native code serves the call
            assert_close(stock(x), expected)
        stock.weight.data.zero_()
        assert torch.equal(stock(x)[0, :, 0, 0], stock.bias)


@torch.no_grad()
def test_a_frozen_layer_asks_again_only_when_something_has_changed(monkeypatch):
    layer, x = (
        opforge.freeze(nn.Conv2d(16, 16, 3)),
        R(16, 16, 30, 30).contiguous(memory_format=LAST),
    )
    asked, attempt = [], takeovers.attempt
    monkeypatch.setattr(takeovers, "attempt", lambda *args: asked.append(1) or attempt(*args))
    for _ in range(3):
        layer.weight.neg_()
        stock = F.conv2d(x, layer.weight, layer.bias)
        assert torch.equal(layer(x), stock)
    assert len(asked) == 1
    with precision("high"):  # at which so few channels gain
        assert_close(found := layer(x), stock)
    assert not torch.equal(found, stock)
    with opforge.explain() as calls:
        layer(x)
    assert "A frozen convolution ran on PyTorch: PyTorch convolves" in str(calls)


@pytest.fixture
def fast_int16():
    with machines.forcing(int16=True):
        yield


@pytest.mark.parametrize("taps", [1, 5])
def test_either_precision_setting_allows_int16(taps, fast_int16):
    torch.set_num_threads(1)
    tensors = [
        each.contiguous(memory_format=LAST) for each in (R(3, 128, 20, 20), R(256, 128, taps, taps))
    ]
    exact = exactly(F.conv2d, tensors)

    def errors():
        return [
            relative_error(*pair)
            for pair in zip(on_our_kernels(F.conv2d, tensors), exact, strict=True)
        ]

    assert max(errors()) < LIMITS[torch.float32]
    with precision("high"):
        rounded = errors()
    assert LIMITS[torch.float32] < min(rounded) and max(rounded) < ROUNDED_ROW_LIMIT
    torch.backends.mkldnn.conv.fp32_precision = "tf32"
    try:
        assert errors() == rounded
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"


@each_method
@pytest.mark.parametrize("threads", [4, 16, 128])
@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "stride"),
    [
        ((32, 64, 56, 56), 64, 3, 1),
        ((32, 512, 7, 7), 512, 3, 1),
        ((32, 128, 56, 56), 128, 3, 2),
        ((32, 3, 224, 224), 64, 7, 2),
    ],
)
def test_a_server_uses_its_threads_and_unfolds_nothing(threads, shape, outputs, taps, stride):
    torch.set_num_threads(threads)
    x, weight = (
        torch.empty(it, device="meta", memory_format=LAST)
        for it in (shape, (outputs, shape[1], taps, taps))
    )
    how, result = checked(x, weight.shape, [stride], [taps // 2], [1], False, [0], 1)
    out, *grads = (images_layout(each, x.dtype, True) for each in (result, shape, weight.shape))
    grad = torch.empty(result, device="meta", memory_format=LAST)
    for plan in (
        recording.record(cpu.convolution_forward, x, weight, None, how, out),
        recording.record(cpu.convolution_backward, grad, x, weight, how, [*grads, None]),
    ):
        assert max(launch.threads for launch in plan.launches) == threads
        assert plan.scratch_bytes < 2 * weight.nbytes + threads * (
            (5 if threads <= 16 else 1.5) * 2**20
        )


@pytest.mark.parametrize("format", [torch.contiguous_format, LAST], ids=str)
@pytest.mark.parametrize("hazard", ["far from zero", "an outlier first", "constant"])
def test_batch_statistics(hazard, format):
    x = R(4, 20, 30, 31).contiguous(memory_format=format)
    x += 1000 * (hazard == "far from zero")
    x[0, :, 0, 0] *= 1e6 if hazard == "an outlier first" else 1
    x[:, 3] = 0.1 if hazard == "constant" else x[:, 3]
    running = torch.zeros(20), torch.zeros(20)
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        F.batch_norm(x, *running, training=True, momentum=1.0)
    assert ran(calls) == {"native_batch_norm"}
    assert_close(running[::-1], torch.var_mean(x.double(), (0, 2, 3)))
    assert hazard != "constant" or running[1][3] == 0


def test_a_small_network_learns_as_stock_does():
    """It has to tell upright stripes from level ones, in heavy noise."""

    def batch():
        labels, stripes = torch.randint(2, (32,)), (torch.arange(16) * 1.5).sin().expand(16, 16)
        return 0.4 * torch.stack((stripes, stripes.T))[labels, None] + R(32, 1, 16, 16), labels

    def trained():
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3), nn.Conv2d(32, 32, 3, 2, groups=32)
        blocks = [nn.Sequential(it, nn.BatchNorm2d(it.out_channels), nn.ReLU()) for it in layers]
        model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for x, labels in [batch() for _ in range(40)]:
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
        x, labels = map(torch.cat, zip(*[batch() for _ in range(10)], strict=True))
        return float((model.eval()(x).argmax(1) == labels).float().mean())

    stock = trained()
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        ours = trained()
    assert {"convolution_backward", "native_batch_norm_backward"} <= ran(calls)
    assert stock > 0.9 and ours == pytest.approx(stock, abs=0.02)
