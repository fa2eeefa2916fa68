"""What the cost model and the tuning decide on each described machine, beside `routing.txt`.

The cases lie on both sides of each boundary between classes of shapes. After a change that is meant
to alter a decision, run `PYTHONPATH=tests python tests/dispatch/test_machine_routing.py` to write
the file again, and read its diff.
"""

import importlib.util
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from string import ascii_uppercase
from unittest import mock

import machines
import pytest
import torch

from opforge import jit, native
from opforge.backends.cpu import tuning
from opforge.backends.cpu.gemm.microkernels.table import select
from opforge.dispatch import costs
from opforge.runtime import machine, threads
from opforge.runtime.plans import Layout
from opforge.spec.convolution import Convolution, Window
from opforge.spec.recurrent import GRU, LSTM

RECORD = Path(__file__).with_name("routing.txt")

# A name after the slash is the value of OPFORGE_ISA.
MACHINES = """
    ZEN_1 ZEN_2 ZEN_3 ZEN_4 ZEN_5 SANDY_BRIDGE HASWELL SKYLAKE ALDER_LAKE SKYLAKE_SERVER ICE_LAKE
    SAPPHIRE_RAPIDS GRANITE_RAPIDS APPLE_M2 CORTEX_A72 GRAVITON_2 GRAVITON_3 ZEN_3_ON_WINDOWS
    ZEN_3_WITH_OPENBLAS SERIAL_ZEN_3 MASKED_ZEN_4 ZEN_3/generic ZEN_4/avx2 ZEN_5/avx2 ICE_LAKE/avx2
    SAPPHIRE_RAPIDS/avx2
""".split()  # noqa: SIM905
LETTERS = dict(zip(MACHINES, ascii_uppercase, strict=True))
SIGNS = {
    None: ".",
    costs.TOO_SMALL: "s",
    costs.NATIVE: "n",
    costs.LOWERED: "l",
    costs.ACCELERATE: "a",
    costs.FEWER_THREADS: "t",
    costs.UNMEASURED: "u",
    costs.AHEAD: "o",
    costs.EVEN: "e",
    costs.LEVEL: "v",
    costs.BEHIND: "b",
}

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
SETTINGS = {
    "1 thread": (torch, "get_num_threads", lambda: 1),
    "64 threads": (torch, "get_num_threads", lambda: 64),
    "high": (torch.backends.mkldnn.matmul, "fp32_precision", "tf32"),
    "medium": (torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "medium conv": (torch.backends.mkldnn.conv, "fp32_precision", "bf16"),
    "medium rnn": (torch.backends.mkldnn.rnn, "fp32_precision", "bf16"),
    "no oneDNN": (torch.backends.mkldnn, "enabled", False),
    "forked": (threads, "has_workers", False),
}


@contextmanager
def setting(text):
    """Applies a setting such as "float32, high", and yields its dtype."""
    dtype, *names = text.split(", ")
    with ExitStack() as undo:
        for owner, attribute, value in map(SETTINGS.get, names):
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)
        yield DTYPES[dtype]


@cache
def tensor(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


@cache
def parsed(case):
    """Splits a case such as "4x8x16 linear bias" into its sizes and its words."""
    sizes, *words = case.split()
    return [int(size) for size in sizes.split("x")], words


@cache
def product_arguments(case, dtype):
    (*batch, rows, columns, depth), words = parsed(case)
    left = tensor(dtype, *batch, rows, depth)
    right = tensor(dtype, *batch, depth, columns)
    if "transposed" in words:
        left = tensor(dtype, *batch, depth, rows).mT
    if "linear" in words:
        right = tensor(dtype, *batch, columns, depth).mT
    return left, right, "bias" in words


@cache
def convolution_arguments(case, dtype):
    (outputs, inputs, taps, batch, height, width), words = parsed(case)
    options = {key: int(value or 1) for key, _, value in (word.partition("=") for word in words)}
    groups = options.get("groups", 1)
    across = Window(taps, options.get("stride", 1), 0, 1)
    down = Window(1, 1, 0, 1) if "signal" in words else across
    how = Convolution((down, across), groups, "transposed" in words)
    first, second = (inputs, outputs) if how.is_transposed else (outputs, inputs)
    weight = tensor(dtype, first, second // groups, down.taps, taps)
    out = tensor(dtype, batch, outputs, height, width)
    if "last" in words:
        out = tensor(dtype, batch, height, width, outputs).permute(0, 3, 1, 2)
    return weight, how, Layout.of(out), "backward" in words


def stock_product(model, case, dtype):
    return model.stock_product_loses(*product_arguments(case, dtype))


def stock_convolution(model, case, dtype):
    return model.stock_convolution_loses(*convolution_arguments(case, dtype))


def fused_convolution(model, case, dtype):
    return model.convolution_loses(*convolution_arguments(case, dtype)[:2])


def any_product(model, case, dtype):
    (depth,), (question,) = parsed(case)
    if question == "own":
        return model.own_product_loses(tensor(dtype, 1, depth))
    if question == "alone":
        return model.product_loses_to_torch(dtype, depth)
    return model.loses_to_torch(dtype, depth, is_steady=question == "steady")


def recurrence(model, case, dtype):
    (rows, weights), words = parsed(case)
    cell = LSTM if "lstm" in words else GRU
    return model.recurrence_loses_to_torch(cell, dtype, rows, weights, "fused" in words)


def batch_norm(model, case, dtype):
    shape, words = parsed(case)
    x = tensor(dtype, *shape)
    if "last" in words:
        x = tensor(dtype, shape[0], shape[2], shape[1]).mT
    if "backward" in words:
        return model.batch_norm_backward_loses(x)
    return model.batch_norm_loses(x, "trains" in words)


def cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


# Each table has a title, a question, its settings, which go across, and its cases, which go down.
PRODUCTS = "Stock products of [batch x] rows x columns x depth"
CONVOLUTIONS = "convolutions of outputs x inputs x taps x batch x height x width of the result"
ANY_PRODUCT = "Products by their depth, whatever their shape"
ANY_CASES = cases("64 fused; 63 fused; 64 steady; 64 alone; 16383 own; 16384 own")
TABLES = [
    (ANY_PRODUCT, any_product, ["float32", "bfloat16", "float16"], ANY_CASES),
    (ANY_PRODUCT, any_product, ["float32, high", "float32, medium", "float32, forked"], ANY_CASES),
    (
        ANY_PRODUCT,
        any_product,
        ["float32, 1 thread", "float32, medium, no oneDNN", "bfloat16, no oneDNN"],
        ANY_CASES,
    ),
    (
        PRODUCTS,
        stock_product,
        ["float32", "float32, 1 thread"],
        cases("""
        4x255x256 linear bias; 4x256x256 linear bias; 4x255x256 linear; 4x255x256 bias
        2x4x64x64 linear bias; 4x255x256 transposed linear bias; 28x128x128 linear bias
        1x1024x1024 linear bias; 1x1024x1024 linear; 1x1024x1024; 2x1x1024x1024
        2x1024x1024 linear; 32x1024x1024 linear; 33x1024x1024 linear; 33x1024x1024 linear bias
        64x1024x47 linear bias; 64x1024x48 linear bias; 2x64x1024x48 linear bias
        4096x1x1024 linear bias; 4096x1x1024; 4096x1x1024 transposed; 4096x2x1024
        8x64x90; 8x64x91; 9x64x91; 96x100x111; 96x100x112; 8x4096x47; 16x4096x47; 17x4096x47
        16x4096x48; 4096x16x16x40; 4096x16x17x40; 49x49x1024 transposed; 48x49x1024 transposed
        49x48x1024 transposed; 512x512x96 transposed; 512x512x97 transposed; 512x512x512
        """),
    ),
    (
        PRODUCTS,
        stock_product,
        ["float32, high", "float32, high, 1 thread", "float32, medium, 64 threads"],
        cases("""
        63x1024x1024; 64x1024x1024; 255x1024x1024; 256x1024x1024; 4096x31x1024; 4096x32x1024
        4096x1024x127; 4096x1024x128; 2048x2048x2048 transposed; 4x255x256 linear bias; 8x8x8
        """),
    ),
    (
        PRODUCTS,
        stock_product,
        ["bfloat16", "float16", "bfloat16, high"],
        cases("""
        4x32x34; 4x32x36; 124x128x224; 124x128x226; 2x124x128x224; 8x16384x48; 9x16384x48
        8x16384x46; 1x768x767; 1024x1024x1024; 1024x1024x1023
        """),
    ),
    (
        f"Stock {CONVOLUTIONS}",
        stock_convolution,
        ["float32", "float32, high"],
        cases("""
        16x16x3x1x28x28; 15x64x3x1x28x28; 23x24x3x1x28x28; 24x24x3x1x28x28; 16x48x3x1x28x28
        47x48x3x1x28x28; 48x48x3x1x28x28; 48x48x3x8x4x4; 48x48x3x8x1x17
        48x48x3x2x8x8 backward; 48x48x3x1x3x43 backward; 48x48x3x2x8x8 backward last
        64x64x5x1x32x64; 64x64x5x1x23x89; 63x64x5x1x32x64; 64x64x5x1x32x64 last
        64x64x5x1x16x16 transposed; 64x64x5x1x1x256 signal; 8x8x5x1x4x8; 8x8x5x1x3x11
        8x8x7x1x1x256 signal groups=8; 8x8x8x1x1x256 signal groups=8; 7x7x8x1x1x256 signal groups=7
        8x8x9x1x16x16 groups=8; 8x8x5x1x16x16 groups=8 backward; 8x8x6x1x16x16 groups=8 backward
        32x32x5x1x4x4 groups=2; 30x32x5x1x4x4 groups=2; 128x128x5x1x32x64 groups=2
        64x64x4x1x4x4 stride=4 transposed; 64x64x5x1x4x4 stride=5 transposed
        64x4x4x1x4x4 stride=4 backward; 64x4x5x1x4x4 stride=5 backward
        64x3x5x1x4x4 stride=5 backward; 64x64x5x1x16x16 backward last
        64x3x7x1x16x16 backward last; 64x4x7x1x16x16 backward last
        3x64x7x1x16x16 backward last transposed; 64x64x5x1x16x16 backward
        64x64x5x1x1x256 signal backward; 63x64x5x1x1x256 signal backward
        65x64x1x1x16x16 backward; 64x64x1x1x16x16 backward; 64x64x1x1x16x16 stride=2 backward
        65x63x1x1x16x16 backward; 32x32x1x1x32x64; 32x32x1x1x23x89; 32x32x1x1x32x64 stride=2
        32x32x1x1x32x64 last; 64x64x1x1x32x64 last; 64x4x7x1x16x16 last; 64x5x7x1x16x16 last
        64x4x48x1x1x256 signal last
        """),
    ),
    (
        f"Stock {CONVOLUTIONS}",
        stock_convolution,
        ["bfloat16", "float16", "float32, medium conv"],
        cases("16x16x3x1x28x28; 64x64x5x1x32x64 last; 64x4x5x1x4x4 stride=5 backward"),
    ),
    (
        f"Compiled {CONVOLUTIONS}",
        fused_convolution,
        ["float32", "bfloat16", "float32, medium conv"],
        cases("""
        8x8x5x1x4x4; 8x8x5x1x4x4 groups=8; 7x7x5x1x4x4 groups=7; 32x32x5x1x4x4 groups=2
        32x30x5x1x4x4 groups=2; 8x8x5x1x4x4 stride=5; 8x8x5x1x4x4 stride=5 transposed
        """),
    ),
    (
        "Recurrent layers of rows x weights",
        recurrence,
        ["float32", "bfloat16", "float16"],
        cases("12x32768; 12x32769; 12x1048576; 12x1048577; 12x32768 lstm fused"),
    ),
    (
        "Recurrent layers of rows x weights",
        recurrence,
        ["float32, medium", "float32, medium rnn"],
        cases("12x32768; 12x32768 lstm"),
    ),
    (
        "Batch norm of batch x channels x pixels",
        batch_norm,
        ["float32", "bfloat16"],
        cases("""
        8x16x1; 8x15x1; 8x8x16; 8x64x15; 8x15x64 last; 8x16x8 last; 1x64x8191; 1x64x8192
        1x64x8192 trains; 1x64x131071; 1x64x131072; 8x63x8 last backward; 8x64x8 last backward
        8x8x8 backward; 1x64x131071 backward; 1x64x131072 backward
        """),
    ),
]


def least(is_true):
    """Returns the least size from which a condition holds."""
    low, high = 0, 1 << 32
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_true(middle) else (middle + 1, high)
    return low


GAINS = """
    gelu gelu_backward silu tanh softmax softmax_backward layer_norm rms_norm batch_norm
    cross_entropy dropout dropout_backward plain_attention fresh_pages
""".split()  # noqa: SIM905


def least_taken(is_small, *arguments):
    """Returns the least n at which a call is not small. An argument may be a function of n."""

    def is_taken(n):
        return not is_small(*(given(n) if callable(given) else given for given in arguments))

    return least(lambda n: n > 0 and is_taken(n))


def smallest_calls(model):
    """Yields the size, called n, from which each kind of call is no longer too small."""
    single, half = torch.float32, torch.bfloat16
    vector = partial(tensor, single)
    for gain in GAINS:
        sizes = [least_taken(model.by_size(gain), vector)]
        sizes += [round(model.least_size(gain, model.IN_PYTHON))]
        sizes += [round(model.least_size(gain, model.WITH_AUTOGRAD))]
        yield f"{gain} of n elements: repeated, in Python, with autograd", sizes

    for dtype, rows in (single, 8), (single, 9), (half, 8):

        def weight(n, dtype=dtype):
            return tensor(dtype, n, 16)

        sizes = [
            least_taken(model.is_small_product, rows, weight, False),
            least_taken(model.is_small_product, rows, weight, True),
            least_taken(model.is_small_linear, tensor(dtype, rows, 16), weight),
        ]
        yield f"product of {rows} x n x 16 in {dtype}: repeated, in Python, frozen", sizes

    for dtype, heads, queries, width in [
        (single, 8, 1, 64),
        (half, 8, 1, 64),
        (single, 1, 16, 16),
        (single, 1, 128, 64),
        (single, 1, 128, 128),
    ]:
        query = tensor(dtype, 1, heads, queries, width)
        sizes = [least_taken(model.is_small_fused_attention, query, int)]
        with setting("float32, 64 threads"):
            sizes += [least_taken(model.is_small_fused_attention, query, int)]
        title = f"attention of {heads} x {queries} x {width} on n keys in {dtype}: 2, 64 threads"
        yield title, sizes

    image = tensor(single, 2, 1, 3, 3)
    sizes = [least_taken(model.is_small_convolution, image, vector, way) for way in (False, True)]
    yield "convolution of 18 pixels by n weights: repeated, in Python", sizes

    x, one = tensor(single, 4, 8), vector(1)
    malformed = model.is_small_linear(x, vector(1 << 30)), model.is_small_convolution(x, x)
    yield "too few dimensions count as small: linear, convolution", malformed
    sizes = [
        least_taken(model.is_small_training_step, x, vector, one),
        least_taken(model.is_small_packed_lstm, x, one, vector, one),
    ]
    yield "recurrent step of 4 rows by n weights: training, packed LSTM", sizes
    yield "packed LSTM of n steps", [least_taken(model.is_small_packed_lstm, x, vector, one, one)]


def kernel_choices():
    """Yields the micro-kernels and the block sizes, and the least size n for each choice."""
    yield "bf16 and int16 pay", [tuning.is_fast("bf16"), tuning.is_fast("int16")]
    floats, int16, int8 = map(select, (torch.float32, torch.int16, torch.int8))
    yield "MR in float32 and int16, NR", (floats.mr, int16.mr, floats.nr)
    int8_tile = int8.mr, int8.nr // 16, int8.streaming_mr
    yield "int8 tile's rows, panels and streamed rows", int8_tile
    yield "KC in float32 and int16", [tuning.max_kc(), tuning.max_int16_kc()]
    yield "L2 bytes, floats in KC x NC", [jit.target().l2_bytes, tuning.block_floats()]
    with setting("float32, 64 threads"):
        sizes = [least(lambda n: tuning.threads_for(n) > 1)]
        sizes += [least(lambda n: tuning.threads_for(n) == 64)]
    yield "2 and 64 threads from n multiply-adds", sizes
    if not tuning.is_fast("int16"):
        return
    large = 1 << 20
    sizes = [
        least(lambda n: tuning.int16_pays(n, large, large)),
        least(lambda n: tuning.int16_pays(large, n, large)),
        least(lambda n: tuning.int16_pays(large, large, n)),
        least(lambda n: tuning.int16_pays(n, 128, 128)),
    ]
    yield "int16 from n rows, columns, depth, and rows of 128 x 128", sizes
    if tuning.int16_pays_in_attention():
        sizes = [
            least(lambda n: tuning.int16_pays_for_scores(n, large, 64)),
            least(lambda n: tuning.int16_pays_for_scores(large, n, 64)),
            least(lambda n: n > 128 or tuning.int16_pays_for_scores(large, large, n)),
            least(lambda n: n > 128 and not tuning.int16_pays_for_scores(large, large, n)),
        ]
        yield "int16 attention from n queries, keys and width, and below width n", sizes


@cache
def cost_model(has_native_calls):
    """Returns a copy of `costs`, as it is imported on a system with or without native calls."""
    copy = importlib.util.module_from_spec(costs.__spec__)
    with mock.patch.object(native, "IS_SUPPORTED", has_native_calls):
        costs.__spec__.loader.exec_module(copy)
    return copy


@contextmanager
def running_on(name, **changes):
    """Yields the cost model, with routing and tuning as they are on the machine of this name."""
    name, _, instruction_set = name.partition("/")
    described = replace(getattr(machines, name), **changes)
    targets = jit.targets_of(described)
    has_native_calls = described.triple == machines.LINUX
    with (
        machine.use(described),
        jit.use_target(targets[instruction_set or next(iter(targets))]),
        mock.patch.object(native, "IS_SUPPORTED", has_native_calls),
        mock.patch.object(torch, "get_num_threads", lambda: 2),
    ):
        yield cost_model(has_native_calls)


def verdicts(model):
    """Returns the sign of each case, by its table's index and its setting."""
    signs = {}
    for index, (_, question, settings, rows) in enumerate(TABLES):
        for text in settings:
            with setting(text) as dtype:
                signs |= {(index, text, case): SIGNS[question(model, case, dtype)] for case in rows}
    return signs


def report():
    """Returns the lines of the record."""
    signs, numbers = [], {}
    for name, letter in LETTERS.items():
        with running_on(name) as model:
            signs.append(verdicts(model))
            for title, values in *kernel_choices(), *smallest_calls(model):
                groups = numbers.setdefault(title, {})
                groups.setdefault(", ".join(map(str, values)), []).append(letter)

    lines = ["Machines", *(f"  {letter}  {name}" for name, letter in LETTERS.items())]
    lines += ["", "Verdicts", *(f"  {sign}  {reason or 'ours'}" for reason, sign in SIGNS.items())]
    for index, (title, _, settings, rows) in enumerate(TABLES):
        table = {"": settings, " ": [ascii_uppercase] * len(settings)}
        for case in rows:
            table[case] = [
                "".join(found[index, text, case] for found in signs) for text in settings
            ]
        lines += ["", title]
        for label, cells in table.items():
            lines.append(f"  {label:42}{''.join(f'{cell:29}' for cell in cells)}".rstrip())
    lines += ["", "Numbers"]
    for title, groups in numbers.items():
        lines.append(f"  {title}")
        lines += [f"    {values:40}{''.join(letters)}" for values, letters in groups.items()]
    return lines


def test_every_machine_decides_as_recorded():
    assert report() == RECORD.read_text().splitlines()


@pytest.mark.parametrize("part", ["products", "convolutions"])
def test_the_record_would_show_a_change_in_any_class(part):
    """It also shows that each class is reached, and that routing follows the machine's profile."""
    for shape_class in getattr(machines.ZEN_3.profile, part):
        name = "ZEN_4" if "bf16" in shape_class else "ZEN_3"
        profile = getattr(machines, name).profile
        standings = getattr(profile, part)
        opposite = "no faster" if standings[shape_class] == "faster" else "faster"
        changed = profile._replace(**{part: {**standings, shape_class: opposite}})
        with running_on(name, profile=changed) as model:
            assert verdicts(model) != recorded_verdicts(name), shape_class


@cache
def recorded_verdicts(name):
    with running_on(name) as model:
        return verdicts(model)


if __name__ == "__main__":
    RECORD.write_text("\n".join(report()) + "\n")
