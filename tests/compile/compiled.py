"""What the tests of the compile back end share."""

import torch
from torch.utils._pytree import tree_leaves

import opforge
from opforge.testing.tolerance import LIMITS, relative_error


def compiled(function, **options):
    return torch.compile(function, backend="opforge", **options)


def explained(function, *args, **kwargs):
    """The result, the names of our steps, and the names of what ran on PyTorch."""
    with opforge.explain() as calls:
        result = function(*args, **kwargs)
    steps = [call.op for call in calls if call.reason == "compiled"]
    return result, steps, [call.op for call in calls if call.backend == "torch"]


def assert_same(found, expected, times=1):
    """As stock's results: in kind and in layout exactly, and in value by the usual policy."""
    for own, stock in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not isinstance(stock, torch.Tensor):
            assert own == stock
            continue
        assert (own.dtype, own.shape) == (stock.dtype, stock.shape)
        if stock.is_floating_point():
            assert relative_error(own, stock) <= times * LIMITS[stock.dtype]
        else:
            assert torch.equal(own, stock)
