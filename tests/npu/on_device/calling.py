"""Calls an operator of the catalog with CPU tensors, and holds it to what all of them promise."""

import pytest
import torch
import torch_npu
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

R = torch.randn


def on_npu(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.npu, tree)


def on_cpu(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


def _layouts(tree):
    return [(each.shape, each.dtype, each.device) for each in tree_leaves(tree) if each is not None]


def call(name, *args, is_traced=True, **kwargs):
    """Checks that the arguments stay as they were, and that the fake kernel agrees."""
    given = on_npu((args, kwargs))
    results = getattr(torch_npu, name)(*given[0], **given[1])
    torch.testing.assert_close(
        tensors(on_cpu(given)), tensors((args, kwargs)), rtol=0, atol=0, equal_nan=True
    )
    if is_traced:
        with FakeTensorMode() as mode:
            fakes = tree_map_only(torch.Tensor, mode.from_tensor, given)
            assert _layouts(getattr(torch_npu, name)(*fakes[0], **fakes[1])) == _layouts(results)
    return on_cpu(results)


def tensors(tree):
    return list(filter(torch.is_tensor, tree_leaves(tree)))


def refuses(name, argument, *args, **kwargs):
    """It raises an error that names the argument, and writes nothing."""
    given = on_npu((args, kwargs))
    with pytest.raises(RuntimeError, match=rf"\b{argument}\b"):
        getattr(torch_npu, name)(*given[0], **given[1])
    assert all(map(torch.equal, tensors(on_cpu(given)), tensors((args, kwargs))))


def integers(*shape, bits=8):
    return torch.randint(-(1 << bits - 1), 1 << bits - 1, shape, dtype=torch.int8)


def int4(codes):
    words = sum((codes[..., at::8].long() & 15) << 4 * at for at in range(8))
    return (words - (words >> 31 << 32)).int().contiguous()


def assert_rounded(found, exact, low=-128, high=127):
    """Only a value next to a tie may round the other way."""
    assert not found.is_floating_point() and found.shape == exact.shape
    assert (
        (found - exact.clamp(low, high)).abs() <= 0.5 + 1e-6 * exact.abs().clamp(max=high) + 1e-5
    ).all()
