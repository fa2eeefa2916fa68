"""The kernels' machine code, which needs no GPU to be made or read."""

import re
from itertools import product

import pytest
import torch
from compiling import CAPACITIES, compiled_for
from helpers import DTYPES, slow

from opforge.backends import gpu
from opforge.runtime.errors import KernelError
from opforge.spec import philox
from opforge.spec.recurrent import GRU, Layer

pytestmark = pytest.mark.skipif(gpu.IS_INTERPRETED, reason="the interpreter compiles nothing")
F32, BF16, F16 = DTYPES


def fused(dtype, *shape, packed=True):
    x, bias = torch.empty(shape, dtype=dtype), torch.empty(shape[1:], dtype=dtype)
    bits = gpu.draw_mask(philox.new_seed(x.device), x.numel(), 0.1)
    gpu.add_softmax_dropout_forward(x, bias, bits, 0.5, 1.1, 1, None if packed else x.numel())
    gpu.add_softmax_dropout_backward(x, x, bits, packed, 0.5, 1.1, 1, not packed)


def fused_with_bytes(dtype, *shape):
    fused(dtype, *shape, packed=False)


def softmax(dtype, *shape):
    x = torch.empty(shape, dtype=dtype)
    gpu.softmax_backward(x, gpu.softmax_forward(x, 1), 1, dtype)


def log_softmax(dtype, *shape):
    x = torch.empty(shape, dtype=dtype)
    gpu.log_softmax_backward(x, gpu.log_softmax_forward(x, 1), 1, dtype)


def masked_softmax(dtype, *shape):
    x, mask = torch.empty(shape, dtype=dtype), torch.empty(shape[1:], dtype=torch.bool)
    gpu.masked_softmax_backward(x, gpu.masked_softmax_forward(x, mask, 0.5, -1e4), mask, 0.5)


def cross_entropy(dtype, *shape, smoothing=0.0):
    x, target = torch.empty(shape, dtype=dtype), torch.empty(shape[0], dtype=torch.int64)
    others = target, x[0].clone() if smoothing else None, -100, smoothing
    losses, _, log_prob = gpu.cross_entropy_forward(x, *others, True)
    gpu.cross_entropy_backward(losses, losses[0], log_prob, *others)


def smoothed_cross_entropy(dtype, *shape):
    cross_entropy(dtype, *shape, smoothing=0.1)


def add_rms_norm(dtype, *shape):
    x = torch.empty(shape, dtype=dtype)
    _, rstd, _ = gpu.layer_norm_forward(x, 1, weight := x[0].clone(), None, 1e-5, x, False)
    gpu.layer_norm_backward(x, x, 1, None, rstd, weight, (dtype, dtype, None), x)


def add_layer_norm(dtype, *shape):
    x = torch.empty(shape, dtype=dtype)
    _, mean, rstd, _ = gpu.layer_norm_forward(x, 1, weight := x[0].clone(), weight, 1e-5, x)
    gpu.layer_norm_backward(x, x, 1, mean, rstd, weight, (dtype,) * 3, x)


def dropout(dtype, *shape):
    x = torch.empty(shape, dtype=dtype)
    gpu.dropout_backward(*gpu.dropout_forward(x, torch.empty(16, dtype=torch.uint8), 1.1), 1.1)


def layer_norm(dtype, *shape, affine=True):
    x = torch.empty(shape, dtype=dtype)
    weight = x[0].clone() if affine else None
    _, mean, rstd = gpu.layer_norm_forward(x, 1, weight, weight, 1e-5)
    gpu.layer_norm_backward(x, x, 1, mean, rstd, weight, (dtype, *[dtype if affine else None] * 2))


def bare_layer_norm(dtype, *shape):
    layer_norm(dtype, *shape, affine=False)


def gru(dtype, batch, hidden, directions=1, steps=2, packed=False, trains=True):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    x, hx = empty(steps, batch, 1), empty(directions, batch, hidden)
    x, sizes = (x.flatten(0, 1), torch.tensor([batch] * steps)) if packed else (x, None)
    biases = [empty(3 * hidden)] * 2 if trains else []
    params = [empty(3 * hidden, 1), empty(3 * hidden, hidden), *biases] * directions
    layer = Layer(GRU, trains, sizes, x, [hx], params)
    results, saved = gpu.rnn_forward(layer, dtype, trains)
    if trains:
        gpu.rnn_backward(layer, saved, results, [False, True, *[False] * len(params)])


def compile_all(capability, calls):
    with compiled_for(capability) as kernels:
        for function, *arguments in calls:
            function(*arguments)
    assert kernels
    return kernels


def assert_they_fit(kernels, capability):
    limit = CAPACITIES[capability].shared_bytes
    if found := [each for each in kernels if each.usage["STACK"] or each.shared > limit]:
        pytest.fail("\n".join(map(repr, found)))


# Each kernel at the edge of its registers or of shared memory, and on each of its paths.
TIGHTEST = (
    (fused, BF16, 2, 16384),
    (fused_with_bytes, F32, 2, 77),
    (softmax, F16, 2, 300, 40),
    (log_softmax, F32, 2, 32768),
    (log_softmax, F16, 2, 32768),
    (log_softmax, BF16, 2, 50257),
    (cross_entropy, BF16, 2, 32000),
    (dropout, F16, 4096),
    (layer_norm, F32, 2, 8192),
    (layer_norm, BF16, 2, 16392),
    (add_rms_norm, BF16, 2, 4096),
    (add_layer_norm, F32, 2, 4096),
    (gru, BF16, 8, 128),
    (gru, F16, 64, 1024),
    (gru, BF16, 16, 1024, 1, 2, True),
    (gru, F32, 16, 256, 2),
    (gru, F32, 600, 512),
)


@pytest.mark.parametrize("capability", [slow(80), 90])
def test_every_kernel_fits(capability):
    kernels = compile_all(capability, TIGHTEST)
    assert_they_fit(kernels, capability)
    modules = (each for each in vars(gpu).values() if isinstance(each, type(gpu)))
    defined = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {each.kernel.name for each in kernels} == defined


@pytest.mark.parametrize(
    ("call", "reads"),
    [(fused, [2, 2]), (softmax, [1, 2]), (log_softmax, [1, 2]), (bare_layer_norm, [1])],
)
def test_a_row_is_read_once_in_whole_vectors(call, reads):
    """`reads` has each kernel's number of inputs. A thread has two vectors of a row of 4,088."""
    kernels = [each for each in compile_all(90, [(call, BF16, 2, 4088)]) if each.plan]
    for kernel, inputs in zip(kernels, reads, strict=False):
        loads = kernel.count("LDG")
        assert loads.pop("LDG.E.128") == 2 * inputs
        assert loads == ({"LDG.E.U8": 2} if call is fused else {})
        assert not kernel.count("STG.E.U16")
        assert not kernel.count(("ATOM", "REDG"))


def test_the_barrier_orders_memory():
    """Acquire, drop L1, meet, read the board past L1; and write, meet, fence, release."""
    for kernel in compile_all(90, [(gru, F16, 64, 1024)]):
        assert kernel.plan.is_resident
        assert kernel.kernel.metadata.launch_cooperative_grid
        assert re.search(r"ld\.global\.gpu\.acquire", kernel.ptx)
        assert re.search(r"atom\.global\.gpu\.release\.add", kernel.ptx)
        order = (
            r"LDG\.E\.64\.STRONG\.GPU CCTL\.IVALL .*BAR\S* .*LDG\.E\.128\.STRONG\.GPU .*HMMA"
            r".*STG\S* BAR\S* MEMBAR\S*GPU REDG\S*STRONG\.GPU"
        )
        notable = ("LDG", "STG", "CCTL", "BAR", "HMMA", "MEMBAR", "REDG")
        code = " ".join(each for each in kernel.instructions if each.startswith(notable))
        assert re.search(order, code)
        # Nothing fetches the board early, and no weights are fetched once the loop has begun.
        before, after = code.split("CCTL.IVALL")
        assert "128.STRONG" not in before
        assert "LDG.E.128 " not in after


def test_a_kernel_that_cannot_be_built_is_our_failure(monkeypatch):
    monkeypatch.setattr(gpu.tuning, "DRAW_BYTES", 500)
    with pytest.raises(KernelError, match=r"(?s)could not build _draw_kernel: .*power of 2"):
        compile_all(90, [(fused, BF16, 2, 8)])


def test_batch_sizes_and_lengths_compile_nothing_new():
    def calls(batch, steps):
        rows = [
            (call, BF16, batch, 4088) for call in (fused, softmax, log_softmax, bare_layer_norm)
        ]
        return [*rows, (gru, BF16, batch, 128, 1, steps)]

    first = calls(2, 2)
    others = [call for sizes in [(1, 1), (16, 16), (33, 7)] for call in calls(*sizes)]
    assert len(compile_all(90, first + others)) == len(compile_all(90, first))


@pytest.mark.parametrize("capability", CAPACITIES)
def test_a_persistent_grid_never_outnumbers_the_processors(capability):
    capacity = CAPACITIES[capability]
    for hidden, batch, itemsize in product(range(1, 2200, 37), (1, 16, 17, 64, 1000), (2, 4)):
        layer = gpu.gru_plans.plan(False, (2, batch, hidden), itemsize, capacity)
        assert layer.members * layer.units >= hidden
        assert layer.members > 1 or layer.units == layer.depth
        if layer.members > 1 and layer.fits(batch, capacity):
            assert 2 * -(-batch // layer.rows) * layer.members <= capacity.processors


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("capability", [80, 90])
def test_rows_of_any_width_fit(capability, dtype):
    widths = 1, 33, 64, 1000, 1022, 4094, 4095, 8188, 8192, 16380, 16384, 32764, 32768, 50257, 65536
    lines = fused, fused_with_bytes, softmax, log_softmax
    rows = *lines, masked_softmax, cross_entropy, smoothed_cross_entropy
    rows += layer_norm, add_rms_norm, add_layer_norm
    strips = (21, 256), (128, 32), (128, 31), (2000, 2), (5000, 64), (5000, 33)
    calls = [(call, dtype, 2, width) for call in rows for width in widths]
    calls += [(call, dtype, 2, *shape) for call in lines for shape in strips]
    assert_they_fit(compile_all(capability, calls), capability)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("capability", CAPACITIES)
def test_grus_of_any_size_fit(capability, dtype):
    calls = [(gru, dtype, 8, hidden, 2, 2, True) for hidden in (1, 30, 64, 127, 128)]
    for hidden, batch in product((256, 301, 500, 1024, 2048), (1, 32, 64, 128, 256, 2000)):
        calls.append((gru, dtype, batch, hidden, 1 + hidden % 2, 2, hidden in (301, 500)))
    calls += [(gru, dtype, 16, hidden, 1, 2, False, False) for hidden in (128, 1024)]
    assert_they_fit(compile_all(capability, calls), capability)
