"""Inputs chosen to expose the usual faults, where the Triton kernels could have them."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from helpers import DTYPES, assert_close, launch, ran, sampled
from torch.nn.utils.rnn import pack_padded_sequence

import opforge
from opforge import functional, ops
from opforge.backends import cpu, gpu
from opforge.backends.reference.dropout import unpack_mask
from opforge.spec import philox
from opforge.testing.tolerance import relative_error

forced = pytest.mark.usefixtures("on_triton")


@pytest.mark.parametrize("p", [1e-4, 0.1, 0.5, 0.9, 1.0])
def test_masks_are_the_bits_of_the_cpu_kernel(device, p):
    for seed in philox.new_seed(torch.device("cpu")), torch.tensor([-1, -1]):
        found = gpu.draw_mask(seed.to(device), 40_001, p)
        assert torch.equal(found.cpu(), launch(cpu.draw_mask, seed, 40_001, p))


@forced
@pytest.mark.parametrize("dim", [1, 2])
# These sizes make vectors of 1, 2, 4 and 8.
@pytest.mark.parametrize(("last", "dtype"), sampled([13, 14, 12, 40], DTYPES[:2]), ids=str)
def test_a_mask_depends_on_the_logical_index_alone(device, last, dim, dtype):
    x = torch.zeros(last, 3, 5, dtype=dtype, device=device).permute(2, 1, 0)
    seed = philox.new_seed(x.device).cpu()
    expected = unpack_mask(launch(cpu.draw_mask, seed, x.numel(), 0.3), x.shape)
    torch.manual_seed(0)
    assert torch.equal(functional.add_softmax_dropout(x, p=0.3, dim=dim).cpu() != 0, expected)


@forced
def test_dropping_everything_or_nothing(device):
    x = torch.randn(4, 9, device=device)
    assert not functional.add_softmax_dropout(x, p=1.0).any()
    mask, _, output = ops.npu_dropout_with_add_softmax(x, x, 1, 0, -1)
    assert mask.tolist() == [1] * 36 + [0] * 92
    assert_close(output, (2 * x.double()).softmax(-1))


@forced
@pytest.mark.parametrize("axes", range(16))
def test_a_bias_broadcasts_along_any_axes(device, axes):
    shape = 2, 3, 4, 5, 8
    sizes = [size if axes >> axis & 1 else 1 for axis, size in enumerate(shape[:-1])]
    scores, bias = torch.randn(shape, device=device), torch.randn(*sizes, 8, device=device)
    assert_close(functional.add_softmax_dropout(scores, bias), (scores.double() + bias).softmax(-1))


@forced
@pytest.mark.parametrize(("width", "dim"), [(19, 1), (19, 0), (4099, 1)])
@pytest.mark.parametrize(("name", "dtype"), sampled(["softmax", "log_softmax"], DTYPES), ids=str)
def test_special_rows_stay_in_their_row(device, name, width, dim, dtype):
    x = torch.randn(8, width, device=device)
    x[0], x[1], x[3, -1], x[4, 0] = -math.inf, torch.finfo(dtype).min, math.nan, math.inf
    x[2, :-2] = -math.inf  # in a long row, a whole block before the first finite value
    x[5] -= 18000
    x[6] += 95
    x = x.to(dtype) if dim else x.to(dtype).T
    assert_close(getattr(functional, name)(x, dim), getattr(F, name)(x.double(), dim))


@forced
@pytest.mark.parametrize("width", [7, 129, 4099, 16392])
def test_layer_norm_far_from_zero(device, width):
    x = (torch.arange(3 * width, device=device) % 7).float().view(3, width)
    assert_close(functional.layer_norm(x + 30000, [width]), F.layer_norm(x.double(), [width]))


@forced
def test_16_bit_results_are_summed_in_float32_and_rounded_once(device):
    zeros = torch.zeros(3000, dtype=torch.bfloat16, device=device)
    assert torch.equal(functional.softmax(zeros, 0), torch.full_like(zeros, 1 / 3000))
    x, bias = torch.randn(1500, 8, device=device).bfloat16(), zeros[:8].clone().requires_grad_()
    y = functional.layer_norm(x, [8], None, bias)
    assert torch.equal(y, functional.layer_norm(x.float(), [8]).bfloat16())
    y.sum().backward()
    assert bias.grad.tolist() == [1504] * 8


@forced
@pytest.mark.parametrize(
    "wanted", [[True, False, False], [False, True, False], [False, False, True]]
)
@pytest.mark.parametrize("width", [24, 4099])
def test_layer_norm_gives_only_the_gradients_asked_for(device, width, wanted):
    grad, x, weight = (torch.randn(3, width, device=device) for _ in range(3))
    _, mean, rstd = torch.native_layer_norm(x, [width], None, None, 1e-5)
    arguments = grad, x, [width], mean, rstd, weight[0], weight[1], wanted
    found = ops.native_layer_norm_backward(*arguments)
    assert_close(found, torch.ops.aten.native_layer_norm_backward(*arguments))


def gru_step(model, x, lengths=None):
    """The outputs and the gradients, for an input that is packed to `lengths` if they are given."""
    x = x.detach().to(model.weight_hh_l0.dtype).requires_grad_()
    y, final = model(pack_padded_sequence(x, lengths, enforce_sorted=False) if lengths else x)
    y = y.data if lengths else y
    return y, final, torch.autograd.grad(y.sin().sum() + final.sum(), [x, *model.parameters()])


def exact(model):
    twin = copy.deepcopy(model).double()
    twin.__class__ = torch.nn.GRU
    return twin


@forced
def test_unsorted_lengths_and_backward_in_eval_mode(device):
    model = opforge.nn.GRU(4, 6, bidirectional=True, device=device).eval()
    x, lengths = torch.randn(6, 5, 4, device=device), [2, 6, 1, 4, 3]
    assert_close(gru_step(model, x, lengths), gru_step(exact(model).train(), x, lengths))


@forced
@pytest.mark.parametrize("hidden", [7, 70])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_sequence_does_not_reach_its_neighbours(device, hidden, value):
    model, x = opforge.nn.GRU(5, hidden, device=device), torch.randn(3, 3, 5, device=device)
    x[1, 1, 4] = value
    assert_close(model(x), exact(model)(x.double()))


@forced
def test_a_small_gru_state_keeps_its_digits(device):
    model = opforge.nn.GRU(9, 21, bias=False, device=device)
    x = 1e-6 * torch.randn(5, 3, 9, device=device)
    assert_close(model(x), exact(model)(x.double()))


@forced
def test_only_the_final_state_has_a_gradient(device):
    model, x = opforge.nn.GRU(4, 6, device=device), torch.randn(3, 2, 4, device=device)
    found, expected = (
        torch.autograd.grad(each(x)[1].sum(), each.weight_hh_l0)
        for each, x in ((model, x), (exact(model), x.double()))
    )
    assert_close(found, expected)


@forced
def test_vmap_over_a_gru(device):
    model, x = opforge.nn.GRU(4, 6, device=device), torch.randn(3, 5, 2, 4, device=device)
    twin = exact(model)
    expected = torch.stack([twin(each)[0] for each in x.double()])
    assert_close(torch.vmap(lambda each: model(each)[0])(x), expected)


def test_a_gru_has_second_derivatives(device):
    def penalty_grads(model, x):
        (grad,) = torch.autograd.grad(
            model(x.requires_grad_())[0].sin().sum(), x, create_graph=True
        )
        return torch.autograd.grad(grad.square().sum(), list(model.parameters()))

    model, x = opforge.nn.GRU(4, 6, device=device), torch.randn(3, 2, 4, device=device)
    with opforge.backend("triton"), opforge.explain() as calls:
        found = penalty_grads(model, x)
    assert "gru" in ran(calls, "triton")
    assert_close(found, penalty_grads(exact(model).cpu(), x.detach().cpu().double()))


@forced
def test_plain_tf32_would_be_caught(interpreter, monkeypatch):
    model, x = opforge.nn.GRU(4, 32), torch.randn(4, 2, 4)
    monkeypatch.setattr(gpu.recurrence, "dot", lambda *operands: tl.dot(*operands))
    assert relative_error(model(x)[0], exact(model)(x.double())[0]) > 1e-5


@forced
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm"])
def test_offsets_pass_32_bits(interpreter, name):
    """Only the last program runs, so the tensors' other pages are never touched."""
    x, last = torch.empty((1 << 21) + 1, 2048, dtype=torch.float16), torch.randn(2048).half()
    x[-1], argument = last, [2048] if name == "layer_norm" else -1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            gpu.devices, "empty", lambda like, shape, dtype=None: like.new_empty(shape, dtype=dtype)
        )
        with interpreter.scheduled_by(lambda run, programs, *_: run(programs - 1)):
            found = getattr(functional, name)(x, argument)[-1]
    assert_close(found, getattr(F, name)(last.double(), argument))


def test_products_do_not_come_back_through_accelerate(device):
    x, weight = torch.randn(2, 5, 8, device=device), torch.randn(3, 8, device=device)
    with opforge.accelerate(), opforge.backend("triton"), opforge.explain() as calls:
        found = F.linear(x, weight, weight[:, 0]), torch.bmm(x, x.mT), ops.npu_linear(x, weight)
    assert [call.backend for call in calls] == ["triton"] * 3
    x, weight = x.double(), weight.double()
    assert_close(found, (x @ weight.T + weight[:, 0], x @ x.mT, x @ weight.T))


@forced
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("width", [19, 4099])
def test_cross_entropy_with_special_rows(device, width, smoothing):
    x, target = torch.randn(5, width, device=device), torch.tensor([0, 1, 2, -100, 4]).to(device)
    x[0, 1:], x[1, 1], x[2, 5], x[3, 0] = -math.inf, -math.inf, math.nan, math.inf
    found = ops.npu_cross_entropy_loss(x, target, None, "none", -100, smoothing)[0]
    assert_close(
        found, F.cross_entropy(x.double(), target, reduction="none", label_smoothing=smoothing)
    )


@forced
def test_a_residual_of_another_dtype(device):
    x, residual, weight = torch.randn(3, 4, 24, device=device)
    x, weight = x.bfloat16(), weight[0]
    y, _, _, summed = ops.npu_add_layer_norm(x, residual, weight, weight)
    assert torch.equal(summed, x + residual)
    assert_close(y, F.layer_norm(summed.double(), [24], weight.double(), weight.double()))
