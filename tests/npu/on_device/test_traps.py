"""Ways in which a device written in Python goes wrong, most of them silently or fatally."""

import contextlib
import copy
import gc
import multiprocessing
import signal
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    weight = model[1].weight = model[0].weight
    for device in "npu", "npu:1", "cpu":
        assert model.to(device)[0].weight is model[1].weight is weight
        assert weight.device.type == torch.device(device).type


@pytest.mark.parametrize("device", ["npu:0", "npu:1", "cpu"])
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_draws_the_same_mask_again(device, use_reentrant):
    x = torch.ones(99, device=device, requires_grad=True)
    y = checkpoint(lambda x: torch.dropout(x, 0.5, True) * 3, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_storages_need_no_allocator():
    storage = torch.UntypedStorage(4, device="npu:1").fill_(7)
    assert storage.device == storage.new().device == torch.device("npu:1")
    assert copy.deepcopy(storage).resize_(2).tolist() == storage[1:3].tolist() == [7, 7]
    assert torch.UntypedStorage([1, 2]).npu().cpu().tolist() == [1, 2]
    assert copy.deepcopy(torch.ones(2).npu().storage()).tolist() == [1, 1]
    assert torch.ones(2).npu().set_().shape == (0,)


class _Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, fail: setattr(ctx, "fail", fail) or x.clone())
    backward = staticmethod(lambda ctx, grad: ctx.fail())


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemError])
@pytest.mark.parametrize(
    "attach",
    [
        lambda x, y, fail: y.register_hook(fail),
        lambda x, y, fail: y.grad_fn.register_hook(fail),
        lambda x, y, fail: y.grad_fn.register_prehook(fail),
        lambda x, y, fail: x.register_post_accumulate_grad_hook(fail),
        lambda x, y, fail: _Failing.apply(y, fail),
        lambda x, y, fail: checkpoint(_hooked, y, fail, use_reentrant=True),
    ],
)
def test_an_exception_in_backward_reaches_the_caller(attach, kind):
    def fail(*_):
        raise kind("from the hook")

    x = torch.ones(2, device="npu", requires_grad=True)
    y = x * 2
    made = attach(x, y, fail)
    with pytest.raises(kind, match="from the hook") as caught:
        (made if isinstance(made, torch.Tensor) else y).sum().backward()
    assert caught.traceback[-1].name == "fail"


def _hooked(x, hook):
    y = x * 2
    if y.requires_grad:
        y.register_hook(hook)
    return y


def test_ctrl_c_neither_aborts_nor_gets_lost():
    x = torch.ones(2, device="npu", requires_grad=True)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.collect()
    gc.disable()  # other tests' garbage has finalizers, which would swallow it
    try:
        for attempt in range(500):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + 3e-6 * attempt)
                for _ in range(10_000):
                    (x * torch.ones(2).to("npu"))[0].backward()
                pytest.fail("the interrupt was lost")
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, before)
        torch.autograd.set_multithreading_enabled(True)
    assert torch.autograd.grad((x * x).sum(), x)[0].tolist() == [2, 2]


def test_a_bare_npu_is_the_current_device():
    torch.npu.set_device(1)
    x = torch.ones(1)
    with torch.device("npu"):
        by_default = torch.tensor([1]), torch.ones(1)
    for tensor in (
        *by_default,
        x.to("npu"),
        x.to(device=torch.device("npu"), dtype=torch.half),
        x.npu(),
        x.new_tensor([1], device="npu"),
        torch.tensor([1], device="npu"),
        torch.as_tensor([1], device="npu"),
        torch.asarray([1], device="npu"),
        torch.zeros_like(x, device="npu"),
        torch.arange(2, device="npu"),
        nn.Linear(1, 1).to("npu").weight,
    ):
        assert tensor.device == torch.device("npu:1")


def test_numbers_that_cpp_wrapped_in_tensors():
    x = torch.arange(4)
    for function in (
        lambda x: x.index_put((x > 1,), torch.tensor(5)) % 3,
        lambda x: torch.where(x > 1, x, 0.1),
        lambda x: (x & 1) | (2 << x),
        lambda x: torch.xlogy(2, x) + torch.copysign(x, -1) + 2.5**x,
        lambda x: x.half() * 1e5 * 1e-5,
        lambda x: torch.cat([1 / (x.float() * 0.0), 1 / (x.float() * -0.0), x.float() * 1e40]),
        lambda x: (x.float() + 0.1) // 0.3 + x.float().sum() * 7,
    ):
        torch.testing.assert_close(
            function(x.npu()).cpu(), function(x), rtol=0, atol=0, equal_nan=True
        )


def test_memory_is_freed_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        before, x = torch.npu.memory_allocated(), torch.ones(9, device="npu", requires_grad=True)
        (torch.cat([x, x])[torch.tensor([1])] * torch.tensor(2)).sum().backward()
        del x
        assert torch.npu.memory_allocated() == before
    finally:
        gc.enable()


def _differentiate():
    for device in "cpu", "npu:0", "npu:1":
        x = torch.ones(2, device=device, requires_grad=True)
        assert torch.autograd.grad((3 * x).sum(), x)[0].tolist() == [3, 3]


def test_backward_works_whichever_device_is_current():
    with torch.npu.device(1):
        _differentiate()
        x = torch.ones(2, device="npu", requires_grad=True)
        (x * x + x.npu(0).npu()).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_backward_works_in_a_forked_child():
    _differentiate()
    child = multiprocessing.get_context("fork").Process(target=_differentiate)
    child.start()
    child.join(300)
    assert child.exitcode == 0


def test_threads_keep_the_count_of_memory():
    gc.collect()
    before = torch.npu.memory_allocated()
    threads = [
        threading.Thread(target=lambda: [_differentiate() for _ in range(100)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.npu.memory_allocated() == before
