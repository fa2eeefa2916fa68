"""Storage formats: the bytes, the rules, and values that stay logically right."""

import copy
import io
import itertools
import pickle
from pathlib import Path

import pytest
import torch
import torch_npu
from torch import nn
from torch_npu import Format, get_npu_format, get_storage_size, npu_format_cast

FIXTURE = Path(__file__).parent.parent / "formats-v1.pt"


def counting(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 120 + 1).to(dtype).view(shape)


def stored(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().cpu())


def nz(c0):
    return lambda b, m, k: (b, k // c0, m // 16, m % 16, k % c0)


# A format, a shape, the storage's shape, and where an element goes.
PLACES = [
    (3, (2, 17, 3, 2), (2, 2, 3, 2, 16), lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
    (3, (17, 3), (1, 2, 3, 1, 16), lambda c, h: (0, c // 16, h, 0, c % 16)),
    (3, (5,), (1, 1, 1, 1, 16), lambda c: (0, 0, 0, 0, c)),
    (
        4,
        (18, 17, 3, 2),
        (12, 2, 16, 16),
        lambda n, c, h, w: ((c // 16 * 3 + h) * 2 + w, n // 16, n % 16, c % 16),
    ),
    (27, (2, 3, 4, 5, 6), (2, 4, 5, 6, 3), lambda n, c, d, h, w: (n, d, h, w, c)),
    (
        32,
        (2, 17, 2, 3, 2),
        (2, 2, 2, 3, 2, 16),
        lambda n, c, d, h, w: (n, d, c // 16, h, w, c % 16),
    ),
    (
        33,
        (17, 18, 2, 3, 2),
        (24, 2, 16, 16),
        lambda n, c, d, h, w: (((d * 2 + c // 16) * 3 + h) * 2 + w, n // 16, n % 16, c % 16),
    ),
    (29, (2, 17, 33), (2, 3, 2, 16, 16), nz(16)),
    *[
        (50 + place, (2, 17, 33), (2, -(-33 // c0), 2, 16, c0), nz(c0))
        for place, c0 in enumerate((16, 32, 2, 4, 8))
    ],
]


@pytest.mark.parametrize(("format", "shape", "storage_shape", "place"), PLACES)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_bytes_are_blocked_and_padded(format, shape, storage_shape, place, is_transposed):
    x = torch.rand(shape) + 1
    if is_transposed:
        x = x.transpose(0, -1).contiguous().transpose(0, -1)
    expected = torch.zeros(storage_shape)
    expected[place(*torch.meshgrid(*map(torch.arange, shape), indexing="ij"))] = x
    cast = npu_format_cast(x.npu(), format)
    assert get_npu_format(cast) is Format(format) and get_storage_size(cast) == expected.numel()
    assert torch.equal(stored(cast), expected.flatten())
    assert cast.stride() == x.stride() and torch.equal(cast.cpu(), x)


@pytest.mark.parametrize(
    ("dtype", "options", "size"),
    [
        (torch.int32, {}, 512),
        (torch.int32, {"customize_dtype": 3}, 384),
        (torch.int8, {}, 512),
        (torch.bool, {}, 512),
        (torch.bfloat16, {}, 512),
        (torch.complex128, {}, 512),
    ],
)
def test_the_dtype_and_the_block(dtype, options, size):
    x = counting(15, 17, dtype=dtype)
    cast = npu_format_cast(x.npu(), 29, **options)
    assert (get_npu_format(cast), get_storage_size(cast)) == (29, size)
    assert cast.untyped_storage().size() == size * dtype.itemsize and torch.equal(cast.cpu(), x)
    assert stored(cast)[16] == x[0, 16] if dtype.itemsize == 1 else stored(cast)[16] != x[0, 16]


@pytest.mark.parametrize(
    ("rank", "casts", "expected"),
    [
        *[(rank, [], format) for rank, format in enumerate([2, 2, 2, 2, 0, 30, 2])],
        (2, [1], 1),
        (2, [0], 0),
        (4, [2], 2),
        (4, [29, 2], 0),
        (3, [3, 0], 2),
        (4, [3, 30], 0),
        (5, [32, 30], 30),
        (4, [3, 29, 4], 4),
        (1, [29], 2),
    ],
)
def test_which_format_results(rank, casts, expected):
    source = x = counting(*[2] * rank).npu()
    before = get_npu_format(source)
    for format in casts:
        x = npu_format_cast(x, format)
    assert get_npu_format(x) == expected and str(get_npu_format(x)) == Format(expected).name
    assert torch.equal(x, source) and get_npu_format(source) is before


def test_the_other_ways_to_cast():
    x, blocked = counting(3, 5).npu(), torch_npu.empty_with_format([3, 5], acl_format=29)
    view = x[1]
    assert npu_format_cast(x, 2).data_ptr() == x.data_ptr()
    assert (
        get_npu_format(npu_format_cast(x, blocked)) == torch.ops.npu.get_npu_format(blocked) == 29
    )
    assert torch_npu.npu_format_cast_(x, blocked) is x and get_npu_format(view) == 29
    assert torch_npu.npu_format_cast_(x, 2) is x and get_storage_size(view) == 15
    assert view.tolist() == [6, 7, 8, 9, 10]
    assert get_npu_format(torch_npu.empty_with_format([1, 2, 3, 4], device="npu:1")) == 0
    assert npu_format_cast(torch.ones(0, 3).npu(), 29).cpu().shape == (0, 3)


def test_casting_a_view_lays_out_its_base():
    x = counting(4, 17, 2, 2).npu()
    cast = npu_format_cast(x[1:, 3], 3)
    assert get_npu_format(x[0, 0]) == 0 and get_storage_size(cast) == 4 * 32 * 2 * 2
    assert torch.equal(cast, x[1:, 3])


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        *[(format, {}, "unknown format type") for format in (-1, 12, 16, 35, 47, 99)],
        (32, {}, "cannot lay out the shape"),
        (29, {"customize_dtype": 1}, "customize_dtype"),
        (29, {"input_dtype": 1}, "input_dtype"),
    ],
)
def test_bad_requests_change_nothing(format, options, message):
    x = counting(2, 2).npu()
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_format_cast_(x, format, **options)
    assert get_npu_format(x) == 2 and x.tolist() == [[1, 2], [3, 4]]


def test_switches():
    assert torch.npu.config.allow_internal_format
    torch.npu.set_option({"MM_BMM_ND_ENABLE": "disable"})
    layer, x = nn.Linear(3, 5), torch.ones(3)
    expected = layer(x)
    assert torch.equal(layer.npu()(x.npu()).cpu(), expected)
    assert (get_npu_format(layer.weight), get_npu_format(layer.bias)) == (29, 2)
    torch.npu.config.allow_internal_format = False
    with pytest.warns(UserWarning, match="allow_internal_format") as warnings:
        formats = [get_npu_format(npu_format_cast(x.npu(), format)) for format in (3, 29)]
    assert formats == [0, 2] and len(warnings) == 1


WRITES = [
    lambda x: x[1, ::2].add_(1),
    lambda x: x.transpose(1, 3)[..., 3:].zero_(),
    lambda x: x.view(-1)[7:40].copy_(torch.arange(33)),
    lambda x: x[0].mul_(x[1]),
    lambda x: x.__setitem__(x > 50, -1),
    lambda x: torch.neg(x[0], out=x[1]),
    lambda x: torch._foreach_add_([x[0], x[1]], 2),
    lambda x: x.view(torch.int16).bitwise_and_(0x7F00),
]


@pytest.mark.parametrize(("format", "write"), list(itertools.product([3, 4, 29], WRITES)))
def test_writes_through_views(format, write):
    x = counting(2, 17, 3, 5)
    cast = npu_format_cast(x.npu(), format)
    address = cast.data_ptr()
    write(x), write(cast)
    assert (get_npu_format(cast), cast.data_ptr()) == (format, address)
    assert torch.equal(stored(cast), stored(npu_format_cast(x.npu(), format)))


def test_growth_gives_up_the_format_and_keeps_the_values():
    x = npu_format_cast(counting(3, 5).npu(), 29)
    x.resize_(4, 5)[3] = 0
    assert get_npu_format(x) == 2 and x.flatten().tolist() == [*range(1, 16), *[0] * 5]


def test_gradients_and_training():
    x = counting(3, 5).npu().requires_grad_()
    npu_format_cast(x, 29).t()[1].square().sum().backward()
    assert torch.equal(x.grad[:, 1], 2 * x[:, 1]) and x.grad.count_nonzero() == 3
    weight = nn.Parameter(npu_format_cast(x.detach(), 29))
    weight.sum().backward()
    torch.optim.SGD([weight], lr=1).step()
    assert get_npu_format(weight) == 29 and torch.equal(weight, x - 1)


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("format", [0, 1, 2, 3, 4, 29, 52])
@pytest.mark.parametrize(
    "twin_of",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda value: saved_and_loaded(value, map_location="npu:1"),
        lambda value: pickle.loads(pickle.dumps(value)),
    ],
)
def test_formats_survive(format, twin_of):
    x = npu_format_cast(counting(2, 17, 3, 5).npu(), format)
    x.note = "kept"
    for original in x, x[1, 2:], nn.Parameter(x):
        twin = twin_of(original)
        assert type(twin) is type(original) and vars(twin) == vars(original)
        assert get_npu_format(twin) == format and torch.equal(stored(twin), stored(x))
        assert torch.equal(twin.cpu(), original.cpu()) and twin.data_ptr() != original.data_ptr()


def test_saved_views_still_share_their_storage():
    x = npu_format_cast(counting(3, 5).npu(), 29)
    row, whole = saved_and_loaded([x[1], x])
    row.zero_()
    assert whole.sum(1).tolist() == [15, 0, 65]


def test_the_first_stored_format_still_opens():
    """Never write this file again: it stands for the checkpoints that users already have."""
    state = torch.load(FIXTURE, weights_only=True)
    formats = {name: (get_npu_format(x), get_storage_size(x)) for name, x in state.items()}
    assert formats == {
        "plain": (2, 6),
        "nhwc": (1, 6),
        "nc1hwc0": (3, 64),
        "nz": (29, 512),
        "nz_row": (29, 512),
        "nz_c0_8": (29, 384),
    }
    for name, x in state.items():
        assert torch.equal(
            x.cpu(), counting(15, 17)[1] if name == "nz_row" else counting(*x.shape, dtype=x.dtype)
        )


def test_a_later_stored_format_says_so():
    x = torch.ones(2)
    vars(x)["_opforge_npu_format"] = {"version": 2}
    assert saved_and_loaded(x).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="version 2"):
        saved_and_loaded(x, map_location="npu")
