"""The pool never reuses memory that anything can still reach, and stays bounded."""

import pytest
import torch

from opforge import memory

MEGABYTE = 1 << 20


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(memory, "pool", memory.Pool(limit=64 * MEGABYTE))
    return memory.pool


def take(megabytes=1):
    return memory.empty((megabytes * MEGABYTE // 4,), torch.float32)


def test_freed_memory_is_reused(pool):
    address = take().data_ptr()
    assert take().data_ptr() == address
    assert pool.statistics()[:2] == (0, MEGABYTE)
    pool.clear()
    assert pool.statistics()[:2] == (0, 0)


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda x: x[5:], lambda view: view),
        (lambda x: x.detach(), lambda alias: alias),
        (lambda x: x.numpy(), torch.from_numpy),
        (lambda x: x.untyped_storage(), lambda storage: torch.empty(0).set_(storage)),
        (lambda x: x.__dlpack__(), torch.from_dlpack),
        (lambda x: x * torch.ones(1, requires_grad=True), lambda y: y.grad_fn._saved_self),
    ],
)
def test_memory_that_is_held_is_not_reused(pool, hold, read):
    holder = hold(take().fill_(1))
    take().fill_(2)
    assert (read(holder) == 1).all()


@pytest.mark.parametrize(
    "alter",
    [
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
        lambda x: x.resize_(MEGABYTE),
        lambda x: x.untyped_storage().resize_(0),
    ],
)
def test_altered_storage_leaves_the_pool(pool, alter):
    alter(take())
    storage = take().untyped_storage()
    assert storage.nbytes() == MEGABYTE and storage.resizable() and not storage.is_shared()
    assert pool.statistics().hits == 0


def test_changing_sizes_do_not_pile_up(pool):
    for megabytes in range(1, 20):
        take(megabytes)
    assert pool.statistics().idle_bytes <= (19 + 32) * MEGABYTE
    held = [take(20) for _ in range(5)]
    assert len({each.data_ptr() for each in held}) == 5
    assert sum(pool.statistics()[:2]) <= pool.limit
