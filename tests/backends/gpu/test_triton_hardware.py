"""What only a GPU can show."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran

import opforge
from opforge import functional
from opforge.backends import gpu

pytestmark = pytest.mark.skipif(
    gpu.IS_INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU"
)


def captured(run):
    """A graph of `run` and its result. Kernels are compiled before the capture."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    return graph, result


def test_our_functions_choose_triton_and_stock_calls_stay():
    x = torch.randn(512, 512, device="cuda")
    with opforge.accelerate(), opforge.explain() as calls:
        assert_close(functional.log_softmax(x, 1), x.log_softmax(1))
    assert [call.backend for call in calls] == ["triton", "torch"]


def test_each_replay_of_a_graph_draws_a_new_mask(on_triton):
    x = torch.zeros(64, 256, device="cuda")
    graph, y = captured(lambda: functional.add_softmax_dropout(x, p=0.5))
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(y != 0)
    assert 0.45 < (masks[0] == masks[1]).float().mean() < 0.55


@pytest.mark.parametrize("hidden", [64, 512])
@torch.no_grad()
def test_a_gru_replays_in_a_graph(on_triton, hidden):
    model, x = opforge.nn.GRU(8, hidden).cuda().half(), torch.randn(20, 4, 8).cuda().half()
    graph, y = captured(lambda: model(x)[0])
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x)[0])


@pytest.mark.parametrize(("batch", "hidden"), [(64, 256), (16, 1024), (64, 1024), (8, 1500)])
def test_teams_give_the_same_bits_beside_other_work(on_triton, batch, hidden):
    """A race or a stale line would show as a difference between runs."""
    model = opforge.nn.GRU(8, hidden).cuda().half()
    x = torch.randn(500, batch, 8).cuda().half().requires_grad_()
    noise, side, runs = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream(), []
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(20):
        with torch.cuda.stream(side):
            noise.softmax(0)
        y = model(x)[0]
        runs.append((y.detach(), *torch.autograd.grad(y, x, y.detach())))
    assert all(torch.equal(*pair) for run in runs for pair in zip(run, runs[0], strict=True))


def test_training_never_waits_for_the_gpu():
    model, x = opforge.nn.GRU(8, 256).cuda(), torch.randn(5, 4, 8, device="cuda")

    def step():
        y = functional.layer_norm(model(x)[0], [256])
        functional.log_softmax(functional.add_softmax_dropout(y, p=0.1), 1).sum().backward()

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with opforge.explain() as calls:
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {"gru", "gru_backward", "add_softmax_dropout"} <= ran(calls, "triton")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_than_the_current_one(on_triton):
    x = torch.randn(64, 100, device="cuda:1")
    assert_close(functional.layer_norm(x, [100]), F.layer_norm(x.double(), [100]))
    assert torch.cuda.current_device() == 0


def test_a_target_out_of_range_stops_the_device():
    """In a process of its own, since CUDA is of no use afterwards."""
    program = """
import torch, opforge
x, target = torch.randn(2, 5, device="cuda"), torch.tensor([1, 5], device="cuda")
print(opforge.ops.npu_cross_entropy_loss(x, target)[0].item())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert "target must be a class" in done.stdout + done.stderr
