"""The places where `torch_npu`'s operators are wrong or surprising, and what ours do there."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close

from opforge import ops
from opforge.spec import philox
from opforge.testing import oracle

pytestmark = pytest.mark.usefixtures("backend")
FLAGS = True, 1, 0.0, False, False, False


def fused(x, prob=0.5):
    return ops.npu_dropout_with_add_softmax(x, x, 1, prob, -1)


def test_masks_follow_and_advance_the_default_generator():
    x, masks = torch.zeros(8, 64), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        masks.append([fused(x)[0], fused(x)[0]])
    assert all(map(torch.equal, masks[0], masks[1]))
    assert not torch.equal(*masks[0])
    assert not torch.equal(masks[0][0], masks[2][0])


def test_the_addend_gets_the_gradient_of_the_logits():
    x, addend = (torch.randn(3, 9, requires_grad=True) for _ in range(2))
    _, probabilities, out = ops.npu_dropout_with_add_softmax(x, addend, 3, 0, -1)
    out.backward(grad := torch.randn(3, 9))
    assert_close(addend.grad, torch._softmax_backward_data(grad, probabilities, -1, x.dtype))
    assert_close(x.grad, 3 * addend.grad)
    assert not probabilities.requires_grad
    assert probabilities.data_ptr() != out.data_ptr()


def test_the_keep_probability_is_not_rounded_to_the_dtype():
    # In bfloat16, 1 - 0.001 is 1.
    mask = fused(torch.zeros(4096, 128, dtype=torch.bfloat16), 0.001)[0]
    assert (mask == 0).double().mean().item() == pytest.approx(0.001, rel=0.15)


@pytest.mark.parametrize("prob", [0, 0.5])
def test_the_mask_is_padded_bytes_that_drop_probabilities(prob):
    x = torch.randn(3, 50)
    mask, probabilities, out = fused(x, prob)
    assert (mask.shape, mask.dtype) == ((256,), torch.uint8)
    assert not mask[150:].any()
    assert_close(probabilities, (2 * x).softmax(-1))
    assert_close(out, probabilities * mask[:150].view(3, 50) / (1 - prob))


def test_mask_sizes_are_64_bit():
    fused(torch.zeros(1, 1))
    with torch._subclasses.FakeTensorMode():
        assert fused(torch.empty(2**23 + 1, 1025))[0].numel() == -(-(2**23 + 1) * 1025 // 128) * 128
    assert philox.mask_bytes(2**40) > 2**37


def layer_norm_arguments(shape, normalized, dtype=torch.float32):
    x, weight = torch.randn(shape).to(dtype), torch.randn(normalized)
    _, mean, rstd = torch.native_layer_norm(x.float(), normalized, weight, weight, 0.1)
    return [torch.randn(shape).to(dtype), x, normalized, mean, rstd, weight, weight.clone()]


def test_layer_norm_keeps_leading_ones_and_leaves_its_weight_alone():
    arguments = layer_norm_arguments((4, 1, 8), (1, 8))
    before = arguments[5].clone()
    grads = ops.npu_layernorm_grad(*arguments)
    assert torch.equal(arguments[5], before)
    # Agreeing with aten also shows that `rstd` is not read as a variance.
    assert_close(grads, torch.ops.aten.native_layer_norm_backward(*arguments, [True] * 3))


@pytest.mark.parametrize("mask", [[bool(bits >> at & 1) for at in range(3)] for bits in range(8)])
def test_layer_norm_honours_the_output_mask(mask):
    arguments = layer_norm_arguments((3, 5, 24), (24,))
    expected = torch.ops.aten.native_layer_norm_backward(*arguments, mask)
    assert_close(ops.native_layer_norm_backward(*arguments, mask), expected)


def test_layer_norm_takes_flat_16_bit_statistics_and_gives_the_parameters_dtype():
    arguments = layer_norm_arguments((3, 5, 24), (24,), torch.float16)
    expected = ops.npu_layernorm_grad(*arguments)
    arguments[3:5] = (each.flatten().half() for each in arguments[3:5])
    grads = ops.npu_layernorm_grad(*arguments)
    assert [grad.dtype for grad in grads] == [torch.float16, torch.float32, torch.float32]
    assert_close(grads, expected, torch.float16)


def test_npu_layernorm_grad_has_no_derivative():
    arguments = layer_norm_arguments((3, 8), (8,))
    arguments[5].requires_grad_()
    assert not any(grad.requires_grad for grad in ops.npu_layernorm_grad(*arguments))


@pytest.mark.parametrize(
    ("given", "input_dtype", "result"),
    [
        (torch.float32, torch.float16, torch.float16),
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float64, torch.float32),
        (torch.bfloat16, torch.float32, torch.bfloat16),
    ],
)
def test_log_softmax_result_dtype(given, input_dtype, result):
    x = torch.randn(3, 9).to(given)
    assert ops._log_softmax_backward_data(x, x, 1, input_dtype).dtype is result
    out = torch.empty(0, dtype=result)
    assert ops._log_softmax_backward_data(x, x, 1, input_dtype, out=out) is out
    assert out.shape == x.shape


def test_log_softmax_takes_large_outputs_and_any_out():
    grad, output = torch.randn(4, 9), 50 * torch.rand(4, 9)
    expected = grad.double() - output.double().exp() * grad.double().sum(1, keepdim=True)
    for out in torch.empty(4, 9), torch.empty(9, 4).t(), grad:
        version = out._version
        assert ops._log_softmax_backward_data(grad, output, 1, grad.dtype, out=out) is out
        assert_close(out, expected)
        assert out._version > version


def test_linear_sums_its_bias_gradient_in_float32_over_leading_axes():
    x, weight = torch.randn(3, 500, 4).bfloat16(), torch.randn(6, 4).bfloat16()
    bias = torch.zeros(6, dtype=torch.bfloat16, requires_grad=True)
    y = ops.npu_linear(x, weight, bias)
    assert_close(y, x.double() @ weight.double().T)
    y.sum().backward()
    assert bias.grad.tolist() == [1504] * 6  # 1500, rounded once


def test_linear_rounds_once():
    x, weight, bias = (
        torch.tensor(each).bfloat16() for each in ([[256.0, 1]], [[1.0, 1]], [-256.0])
    )
    assert ops.npu_linear(x, weight, bias).item() == 1


def test_linear_keeps_and_computes_only_what_is_needed():
    x, weight = torch.randn(5, 4, requires_grad=True), torch.randn(6, 4)
    y = ops.npu_linear(x.clone(), weight)
    with torch.no_grad():
        grads = y.grad_fn.apply(torch.ones(5, 6))
    assert [grad is not None for grad in grads] == [True, False, False]
    assert [each.data_ptr() for each in y.grad_fn.saved_tensors] == [weight.data_ptr()]


def gru_tensors(steps=4, batch=3, dtype=torch.float32):
    shapes = (steps, batch, 5), (1, batch, 6), (5, 18), (6, 18), (18,), (18,)
    return [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]


def test_gradients_enter_output_h_at_every_step():
    tensors, grad = gru_tensors(), torch.randn(4, 3, 6)
    y, states, *gates = ops.npu_gru(*tensors, torch.tensor([4]), *FLAGS)
    assert y.data_ptr() != states.data_ptr()
    assert not any(gate.requires_grad for gate in gates)
    through_y = torch.autograd.grad(y, tensors, grad, retain_graph=True)
    assert through_y[1].shape == (1, 3, 6)
    assert_close(torch.autograd.grad(states, tensors, grad), through_y)


@pytest.mark.parametrize(
    "ignored", [torch.tensor([2]), torch.tensor(math.nan), torch.ones(3), torch.ones(3, 1).long()]
)
def test_flags_and_anything_but_lengths_are_ignored(ignored):
    tensors = gru_tensors()
    flags = {"has_biases": False, "num_layers": 3, "dropout": 0.9, "train": True}
    found = ops.npu_gru(*tensors, ignored, **flags, bidirectional=True, batch_first=True)
    assert all(map(torch.equal, found, ops.npu_gru(*tensors, torch.full((3,), 4), *FLAGS)))


def test_lengths_act_as_a_packed_sequence():
    x, hx, w_ih, w_hh, *biases = tensors = gru_tensors()
    lengths = torch.tensor([2, 4, 1], dtype=torch.int32)
    y, states, *_ = ops.npu_gru(*tensors, lengths, *FLAGS)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    named = dict(zip(torch.nn.GRU(5, 6).state_dict(), (w_ih.T, w_hh.T, *biases), strict=True))
    output, final = torch.func.functional_call(torch.nn.GRU(5, 6), named, (packed, hx))
    assert_close((y, states[-1:]), (torch.nn.utils.rnn.pad_packed_sequence(output)[0], final))


def test_gru_results_follow_the_bias_and_gradients_their_own_arguments():
    tensors = [*gru_tensors(dtype=torch.float16)[:4], *gru_tensors()[4:]]
    outputs = ops.npu_gru(*tensors, torch.tensor([4]), *FLAGS)
    assert {each.dtype for each in outputs} == {torch.float32}
    x, hx, *params = tensors
    grads = ops.npu_gru_backward(None, outputs[0], x, *params, torch.tensor([4]), hx, *outputs)
    owners = *params[:2], x, *params[2:], hx
    assert [(grad.shape, grad.dtype) for grad in grads] == [(it.shape, it.dtype) for it in owners]


def test_gru_drops_between_layers_in_training_only():
    model, x, hx = torch.nn.GRU(5, 6, 2), torch.randn(4, 3, 5), torch.randn(2, 3, 6)
    params = list(model.parameters())
    assert_close(ops.gru(x, hx, params, True, 2, 0.5, False, False, False), model(x, hx))

    torch.manual_seed(1)
    y, _ = ops.gru(x, hx, params, True, 2, 0.5, True, False, False)
    torch.manual_seed(1)
    noise = torch.dropout(torch.ones(4, 3, 6), 0.5, True)
    running = torch.ones(4, 3, 1, dtype=torch.bool)
    below = oracle.rnn_steps("gru", x, [hx[0]], params[:4], running)[0]
    assert_close(y, oracle.rnn_steps("gru", below * noise, [hx[1]], params[4:], running)[0])


def test_the_first_argument_may_be_called_input():
    x = torch.randn(2, 5)
    for name in "input", "self":
        result = ops.npu_dropout_with_add_softmax(**{name: x}, x1=x, alpha=1, prob=0, dim=1)
        assert_close(result[2], F.softmax(2 * x, 1))
