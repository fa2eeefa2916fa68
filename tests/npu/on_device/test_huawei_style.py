"""Every core operator, tested the way that Huawei's own tests are written."""

import unittest

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU
from torch_npu.testing.common_utils import (
    SkipIfNotGteCANNVersion,
    SupportedDevices,
    create_common_tensor,
    create_dtype_tensor,
    freeze_rng_state,
)
from torch_npu.testing.decorator import Dtypes, Formats, instantiate_tests
from torch_npu.testing.testcase import TestCase

from opforge.testing.tolerance import LIMITS, relative_error

FORMATS = 0, 2, 3, 4, 29


class Operators(TestCase):
    """Each check takes its tensors from `create_common_tensor`, and its answers from the CPU."""

    prec = 1e-4

    def tensors(self, dtype, npu_format, *shapes, bound=1):
        np.random.seed(0)
        pairs = [
            create_common_tensor([dtype, npu_format, shape], -bound, bound) for shape in shapes
        ]
        return [cpu.float().requires_grad_() for cpu, _ in pairs], [npu for _, npu in pairs]

    def agree(self, expected, found):
        """`assertRtolEqual` forgives a share of wild values, so our own tolerance follows it."""
        for cpu, npu in zip(expected, found, strict=True):
            self.assertTrue(npu.is_npu)
            arrays = (each.detach().cpu().numpy() for each in (cpu.to(npu.dtype), npu))
            self.assertRtolEqual(*arrays, self.prec)
            for pair in zip(
                *(each.flatten().split(1 << 24) for each in (npu.cpu(), cpu)), strict=True
            ):
                self.assertLessEqual(relative_error(*pair), LIMITS[npu.dtype])

    def check_softmax(self, dtype, npu_format, shape):
        (x, bias, grad), (x_, bias_, grad_) = self.tensors(dtype, npu_format, *[shape] * 3)
        mask, softmax, out = torch_npu.npu_dropout_with_add_softmax(x_, bias_, 0.5, 0.25, -1)
        expected = (0.5 * x + bias).softmax(-1)
        dropped = expected * mask[: x.numel()].view(shape).cpu() / 0.75
        self.agree((expected, dropped), (softmax, out))
        self.agree(
            torch.autograd.grad(dropped, (x, bias), grad),
            torch_npu.npu_dropout_with_add_softmax_backward(grad_, mask, softmax, 0.5, 0.25, -1),
        )

    def check_layer_norm(self, dtype, npu_format, shape):
        width = shape[-1:]
        (x, grad), (x_, grad_) = self.tensors(dtype, npu_format, shape, shape)
        parameters, moved = self.tensors(np.float32, npu_format, width, width)
        exact = [each.double() for each in (x, *parameters)]
        expected = torch.autograd.grad(
            F.layer_norm(exact[0], width, *exact[1:]), exact, grad.double()
        )
        _, mean, rstd = torch.native_layer_norm(x_, width, *moved, 1e-5)
        arguments = grad_, x_, width, mean, rstd, *moved
        self.agree(expected, torch.ops.aten.native_layer_norm_backward(*arguments, [True] * 3))
        self.agree(expected, torch_npu.npu_layernorm_grad(*arguments))

    def check_log_softmax(self, dtype, npu_format, shape):
        (grad, output), moved = self.tensors(dtype, npu_format, shape, shape, bound=2)
        expected = torch._log_softmax_backward_data(grad, output, 1, torch.float32)
        found = torch._log_softmax_backward_data(*moved, 1, moved[0].dtype)
        out = create_common_tensor([dtype, npu_format, (2, 3)], 0, 1)[1].resize_(0)
        self.assertIs(torch._log_softmax_backward_data(*moved, 1, out.dtype, out=out), out)
        self.agree([expected] * 2, (found, out))

    def check_linear(self, dtype, npu_format, rows, depth, columns):
        shapes = (rows, depth), (columns, depth), (columns,), (rows, columns)
        (*inputs, grad), (*moved, grad_) = self.tensors(dtype, npu_format, *shapes)
        expected = F.linear(*inputs)
        self.agree([expected], [torch_npu.npu_linear(*moved)])
        self.agree(
            torch.autograd.grad(expected, inputs[:2], grad),
            torch_npu.npu_linear_backward(grad_, *moved[:2]),
        )

    def check_gru(self, dtype, npu_format, steps, batch, inputs, hidden):
        shapes = [(steps, batch, hidden), (steps, batch, inputs), (1, batch, hidden)]
        shapes += [(inputs, 3 * hidden), (hidden, 3 * hidden), (3 * hidden,), (3 * hidden,)]
        cpu, (grad_, x_, hx_, *params_) = self.tensors(dtype, npu_format, *shapes, bound=0.2)
        (grad, x, hx, *params), flags = cpu, (True, 1, 0.0, True, False, False)
        expected = torch.gru(x, hx, [each.t() for each in params], *flags)
        self.agree(expected, torch.gru(x_, hx_, [each.t() for each in params_], *flags))
        length = torch.tensor([steps]).int().npu()
        outputs = torch_npu.npu_gru(x_, hx_, *params_, length, *flags)
        self.agree([expected[0]] * 2, outputs[:2])
        self.agree(
            torch.autograd.grad(expected[0], (*params[:2], x, *params[2:], hx), grad),
            torch_npu.npu_gru_backward(grad_, None, x_, *params_, length, hx_, *outputs),
        )


@instantiate_tests
class TestSmall(Operators):
    @SupportedDevices(["Ascend910B"])
    @Dtypes(np.float16, np.float32)
    @Formats(*FORMATS)
    def test_softmax(self, dtype, npu_format):
        self.check_softmax(dtype, npu_format, (2, 3, 17, 33))

    @Dtypes(np.float16, np.float32)
    @Formats(*FORMATS)
    def test_layer_norm(self, dtype, npu_format):
        self.check_layer_norm(dtype, npu_format, (3, 5, 33))

    @Dtypes(np.float16, np.float32)
    @Formats(*FORMATS)
    def test_log_softmax(self, dtype, npu_format):
        self.check_log_softmax(dtype, npu_format, (3, 19, 5))

    @SkipIfNotGteCANNVersion("9.0.0")
    @Dtypes(np.float16, np.float32)
    @Formats(*FORMATS)
    def test_linear(self, dtype, npu_format):
        self.check_linear(dtype, npu_format, 19, 33, 21)

    @Dtypes(np.float16, np.float32)
    @Formats(*FORMATS)
    def test_gru(self, dtype, npu_format):
        self.check_gru(dtype, npu_format, 4, 3, 9, 17)


@pytest.mark.slow
@instantiate_tests
class TestLarge(Operators):
    """The largest tensor of each has over 170 million elements, and the format varies."""

    prec = 1e-3  # a float32 sum of 167,000 terms that cancel is not good to 1e-4 of what is left

    def test_softmax(self):
        self.check_softmax(np.float16, 29, (41, 16, 512, 512))

    def test_layer_norm(self):
        self.check_layer_norm(np.float16, 3, (326, 512, 1024))

    def test_log_softmax(self):
        self.check_log_softmax(np.float16, 0, (5600, 30522))

    def test_linear(self):
        self.check_linear(np.float16, 4, 5600, 64, 30522)

    def test_gru(self):
        self.check_gru(np.float32, 2, 128, 1301, 1024, 16)


class TestHelpers(TestCase):
    def fails(self, assertion, *args, **kwargs):
        with self.assertRaises(AssertionError):
            assertion(*args, **kwargs)

    def test_assert_equal(self):
        x = torch.tensor([1.0, torch.nan])
        self.assertEqual({"a": [x.npu() + 5e-6, "b", None]}, {"a": (x.numpy(), "b", None)})
        self.assertEqual(torch.tensor([3]).npu(), 3)
        self.assertEqual(x, x + 0.5, 0.6)
        self.assertEqual(x / 0, x / 0, allow_inf=True)
        self.assertNotEqual(x, x + 1e-3)
        for pair in (x, x + 1e-4), (x, x.flip(0)), (x, x[None]), (x / 0, x / 0), ([1], [1, 2]):
            self.fails(self.assertEqual, *pair)
        self.fails(self.assertEqual, 2**60, 2**60 + 1)
        self.fails(self.assertEqual, x, x.half(), exact_dtype=True)
        self.fails(self.assertNotEqual, x, x + 1e-6)
        with self.assertRaisesRegex(AssertionError, "my words"):
            self.assertEqual(1, 2, "my words")

    def test_assert_rtol_equal(self):
        x = torch.ones(20_000)
        self.assertRtolEqual([x, 1e3 * x], [x + 5e-5, 1e3 * x + 0.05, "ignored"])
        self.assertRtolEqual(x, x.index_fill(0, torch.arange(2), 9))
        self.assertRtolEqual(x.npu(), x.half(), auto_trans_dtype=True)
        self.assertRtolEqual(x.bfloat16(), x.bfloat16().npu())
        for pair in (
            (x, x.index_fill(0, torch.arange(3), 9)),
            (x, x.half()),
            (x, x.bfloat16()),
            (x / 0, x / 0),
            (x > 0, x.cumsum(0) > 1),
            (x.bfloat16(), 1.01 * x.bfloat16()),
        ):
            self.fails(self.assertRtolEqual, *pair)

    def test_tensors(self):
        cpu, npu = create_dtype_tensor((50, 9), torch.int64, 29, -1, 1, no_zero=True)
        self.assertEqual((cpu.dtype, cpu.unique().tolist()), (torch.int32, [-1, 1]))
        self.assertEqual((cpu, 29), (npu, torch_npu.get_npu_format(npu)))
        with freeze_rng_state():
            first = torch.rand(1)
        self.assertEqual((first, torch.initial_seed()), (torch.rand(1), 666))

    def test_skips(self):
        for skip in SupportedDevices(["Ascend310P"]), skipIfUnsupportMultiNPU(3):
            self.assertRaises(unittest.SkipTest, skip(lambda: None))
        for run in SupportedDevices(["Ascend910B"]), skipIfUnsupportMultiNPU(2):
            self.assertEqual(run(lambda: 1)(), 1)
        self.assertTrue(hasattr(TestSmall, "test_gru_float16_29"))
