"""The pool never reuses memory that anything can still reach, and stays bounded."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_close

import opforge
from opforge.runtime import memory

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


def test_statistics_and_emptying_are_public(pool):
    x = torch.randn(512, 1024)
    kept = opforge.functional.softmax(x, 1)
    for _ in range(3):
        opforge.functional.softmax(x, 1)
    assert opforge.memory_stats() == (x.nbytes, x.nbytes, pool.limit, 2, 2)
    opforge.empty_cache()
    assert opforge.memory_stats()[:2] == (x.nbytes, 0)
    assert_close(kept, x.softmax(1))


def test_results_are_ordinary_tensors(pool):
    y = take().fill_(1)
    assert y.resize_(MEGABYTE)[: MEGABYTE // 4].eq(1).all()
    assert pickle.loads(pickle.dumps(take().fill_(2))).eq(2).all()


def test_threads_never_get_the_same_memory(pool):
    def work(value):
        return all(take().fill_(value).eq(value).all() for _ in range(200))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))
    assert pool.statistics().hits > 1000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_and_its_parent_do_not_write_each_others_memory(pool):
    shared, private = take().fill_(1).share_memory_(), take().fill_(1)
    ready, done = os.pipe()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)
        os.read(ready, 1)
        is_whole = shared.eq(1).all() and private.eq(1).all()
        del private
        os._exit(0 if take().fill_(3).any() and is_whole else 1)
    del shared, private
    reused = [take().fill_(2) for _ in range(2)]
    os.write(done, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert all(each.eq(2).all() for each in reused)


def test_an_allocation_that_fails_is_an_error_and_does_no_harm(pool):
    x = torch.randn(512, 1024)
    opforge.functional.softmax(x, 1)
    with pytest.raises(RuntimeError, match="allocate memory"):
        opforge.functional.softmax(x[:1].expand(1 << 38, -1), 1)
    assert opforge.memory_stats().idle_bytes == 0  # given back, in case that would have helped
    assert_close(opforge.functional.softmax(x, 1), x.softmax(1))
    for megabytes in range(1, 20):
        take(megabytes)
    assert pool.statistics().idle_bytes <= (19 + 32) * MEGABYTE


def test_large_sparse_gradients_come_from_the_pool(pool):
    table, tokens = torch.nn.Embedding(5000, 1000, padding_idx=3), torch.randint(9, (7, 600))

    def grad():
        loss = torch.nn.functional.nll_loss(table(tokens).flatten(0, 1), tokens.flatten())
        return torch.autograd.grad(loss, table.weight)

    expected = grad()
    with opforge.accelerate():
        assert_close(grad(), expected)
    assert pool.statistics().misses == 2


@pytest.mark.parametrize(("width", "indices"), [(3, [1, -1, 2]), (0, [1, 1, 2])])
def test_odd_embedding_gradients_are_stocks(width, indices):
    arguments = torch.randn(3, width), torch.tensor(indices), 9, -1, False
    expected = torch.ops.aten.embedding_dense_backward(*arguments)
    with opforge.accelerate(), opforge.backend("cpu"):
        assert torch.equal(torch.ops.aten.embedding_dense_backward(*arguments), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings")
def test_a_file_that_is_mapped_twice_is_evicted_but_for_what_was_written(tmp_path):
    size = 32 * MEGABYTE
    (path := tmp_path / "weights").write_bytes(b"\x01" * size)
    ours, other = (torch.from_file(str(path), size=size, dtype=torch.uint8) for _ in range(2))
    ours[5::MEGABYTE] = 2
    assert (ours.max(), other.max()) == (2, 1)
    before = memory.system.resident_bytes()
    memory.evict_files(lambda mapping: ours.data_ptr() in mapping.addresses)
    assert before - memory.system.resident_bytes() > 0.8 * size
    assert (ours[5::MEGABYTE] == 2).all() and (ours == 1).count_nonzero() == size - 32
