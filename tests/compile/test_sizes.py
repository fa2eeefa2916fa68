"""Sizes that are derived from dynamic ones, and layouts that Dynamo does not guard."""

import pytest
import torch
import torch.nn.functional as F
from compiled import assert_same, compiled, guard_pages, watched

R = torch.randn


def assert_ours_for_each(function, inputs, **options):
    run = compiled(function, **options)
    for x in inputs:
        with guard_pages(), watched() as ran:
            assert_same(run(x), function(x))
        assert ran.steps and not ran.refusals


@pytest.mark.parametrize(("dynamic", "widths"), [(True, (7, 8, 13)), (None, (7, 8))])
def test_a_derived_size_of_one_is_broadcast(dynamic, widths):
    def f(x):
        return x * F.avg_pool2d(x, 7).sigmoid()

    assert_ours_for_each(f, [R(2, 8, each, each) for each in widths], dynamic=dynamic)


def test_a_derived_size_of_one_is_broadcast_in_indices_and_gradients():
    def f(x):
        rows = torch.arange(x.size(0) // 4)
        return x[rows, torch.arange(x.size(1))] + (x * x[:, ::9]).sum(0)

    run = compiled(f, dynamic=True)
    for shape in (5, 7), (6, 9):
        x = R(shape, requires_grad=True)
        with guard_pages(), watched() as ran:
            found, expected = [(y := g(x), torch.autograd.grad(y.sum(), x)) for g in (run, f)]
        assert_same(found, expected)
        assert ran.steps and not ran.refusals


@pytest.mark.parametrize("count", [lambda n: max(1, n // 4), lambda n: max(1, n - 10**9)])
def test_the_models_own_floor_stays_in_a_stride(count):
    def f(x):
        best = x.topk(count(x.shape[1])).values
        return best.sum(-1), best[:, 0] * 2

    assert_ours_for_each(f, [R(5, width) for width in (16, 9, 3)], dynamic=True)


def test_a_derived_size_may_become_zero():
    def f(x):
        part = x[:, : x.size(1) // 8]
        return (part @ part.T).relu(), part.sum(0)

    run = compiled(f, dynamic=True)
    for width in 24, 5:
        assert_same(run(x := R(3, width)), f(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone()[1:].as_strided((2,), (1,), 0) + 1,
        lambda x: (x * 1).view(-1).as_strided_scatter(x[0, :2], (2,), (3,), 1) + 1,
        lambda x: x.clone().fill_diagonal_(7) + 1,
        lambda x: x.clone().view(torch.int64) + 1,
    ],
)
def test_a_later_input_may_have_another_offset(function):
    run = compiled(function)
    for offset in 0, 3:
        own, stock = (torch.arange(20.0) for _ in range(2))
        with watched() as ran:
            found = run(own[offset : offset + 16].view(4, 4))
        assert_same([found, own], [function(stock[offset : offset + 16].view(4, 4)), stock])
        assert ran.steps


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_returned_view_of_a_written_input_keeps_its_place(dynamic):
    def f(x):
        return x.chunk(2, -1)[0].neg_()

    run = compiled(f, dynamic=dynamic)
    for offset in 0, 3:
        own, stock = (torch.arange(20.0)[offset : offset + 16].view(4, 4) for _ in range(2))
        with watched() as ran:
            assert_same([run(own), own], [f(stock), stock])
        assert bool(ran.refusals) == bool(offset)


def test_a_result_with_overlapping_windows_has_eagers_gradient():
    def f(x):
        return (x * 2).unfold(-1, 2, 1)

    x = R(2, 5, requires_grad=True)
    grad = R(2, 4, 2)
    assert_same(*(torch.autograd.grad(each(x), x, grad) for each in (compiled(f), f)))


def test_an_offset_that_tracing_bakes_in_is_guarded():
    run = compiled(lambda x: x.fill_diagonal_(7) + 1)
    assert run(torch.zeros(2, 2)).tolist() == [[8, 1], [1, 8]]
    storage = torch.zeros(5)
    with pytest.warns(RuntimeWarning, match="PyTorch will run a graph"):  # which it cannot trace
        assert run(storage[1:].view(2, 2)).tolist() == [[8, 1], [1, 8]]
    assert storage.tolist() == [0, 7, 0, 0, 7]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_dynamic_number_may_leave_the_range_of_its_dtype(dtype):
    def f(x, n):
        return x * 2**n, x.clamp(max=2**n // 4)

    run = compiled(f, dynamic=True)
    x = torch.arange(5).to(dtype)
    for n in 3, 30, 40, 63:
        try:
            expected = f(x, n)
        except RuntimeError:
            with pytest.raises(RuntimeError, match="without overflow"):
                run(x, n)
        else:
            assert_same(run(x, n), expected)
