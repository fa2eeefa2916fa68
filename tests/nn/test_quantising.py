"""The kernels that quantise a weight, and the balance that they are given."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, ran
from quantised_models import R, both
from torch import nn

import opforge
from opforge import jit
from opforge.backends.reference.quantised import quantised_rows, stored_balance
from opforge.dispatch import planning
from opforge.nn import _progress
from opforge.ops.quantised._quantising import quantise
from opforge.spec.quantised import WEIGHT_FORMATS, QuantisedForm
from opforge.testing.tolerance import WEIGHT_ERROR, relative_error


def rounded(matrix, weights, **options):
    form = QuantisedForm(*matrix.shape, WEIGHT_FORMATS[weights])
    return quantised_rows(quantise(matrix, form.format, **options), form, None, torch.float64)


@both
@pytest.mark.parametrize("target", jit.host_targets())
def test_the_kernel_rounds_as_the_reference_does(weights, target):
    """The sizes leave a short panel, a short group and a short block."""
    matrix = R(150, 300) * R(150, 1).exp()
    matrix[7] = 0
    with jit.use_target(jit.host_targets()[target]), opforge.explain() as calls:
        planning.forget()
        found = rounded(matrix, weights)
    assert ran(calls) == {"column_statistics", f"quantise_{weights}"}
    expected = rounded(matrix.double(), weights)
    assert torch.isclose(found, expected, rtol=1e-3, atol=1e-5).double().mean() > 0.99
    assert relative_error(found, matrix) < WEIGHT_ERROR[weights] and not found[7].any()


@both
@pytest.mark.parametrize("shared", [0, 3])
def test_the_bytes_depend_on_the_values_alone(weights, shared):
    matrix = (R(700, 200) + shared).bfloat16().half().float()
    matrix[matrix.abs() < 1e-3] = 0  # which float16 would not hold
    expected = quantise(matrix, WEIGHT_FORMATS[weights])
    for threads, dtype in (1, torch.bfloat16), (3, torch.float16), (7, torch.float32):
        torch.set_num_threads(threads)
        for given in matrix.to(dtype), matrix.to(dtype).T.contiguous().T:
            assert torch.equal(quantise(given, WEIGHT_FORMATS[weights]), expected)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_and_columns_of_any_size_keep_their_digits(weights, dtype):
    matrix = R(40, 128, dtype=dtype) * torch.logspace(-15, 35, 40, dtype=torch.float64)[:, None]
    matrix[:, 5] *= 1e-25
    matrix[:10, 5] = 0
    matrix = matrix.to(dtype).double()
    errors = (rounded(matrix.to(dtype), weights) - matrix) / matrix.norm(dim=1, keepdim=True)
    assert errors.norm(dim=1).max() < 2 * WEIGHT_ERROR[weights]
    assert errors[:, 5].norm() < 1e-25 * WEIGHT_ERROR[weights]


@both
@pytest.mark.parametrize("has_balance", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_cannot_be_stored_raises(weights, dtype, has_balance):
    options = {"balance": torch.full((70,), 1 / 64)} if has_balance else {}
    for value in torch.nan, torch.inf, -torch.inf:
        matrix = R(20, 70, dtype=dtype)
        matrix[19, 69] = value
        with pytest.raises(ValueError, match="not finite"):
            rounded(matrix, weights, **options)
    with pytest.raises(ValueError, match="too large"):
        rounded(R(20, 70, dtype=dtype).sign() * torch.finfo(dtype).max, weights, **options)


def with_a_huge_weight(column):
    column[3] = 60


def nearly_constant(column):
    column.mul_(0.15).add_(1.6)


@pytest.mark.parametrize("mark", [with_a_huge_weight, nearly_constant])
def test_a_column_that_stands_out_is_ready_for_a_massive_feature(mark):
    """Llama's MLPs have the first kind of column, and GPT-2's head has the second."""
    matrix, x = R(2048, 256), R(8, 256).double()
    mark(matrix[:, 9])
    x[:, 9] = 500
    sizes = F.normalize(matrix).norm(dim=0)
    evened = rounded(matrix, "int4", balance=sizes * R(256).sign() / sizes.max() / 64)
    errors = [(x @ (found - matrix).T).norm() for found in (rounded(matrix, "int4"), evened)]
    assert errors[0] < 0.5 * errors[1]


def test_a_wrong_guess_about_the_features_costs_little():
    matrix = R(500, 256)
    matrix[:, ::2] *= 1e-3
    matrix[:, 1::8] += 5
    errors = (rounded(matrix, "int8") - matrix).norm(dim=0) / matrix.norm(dim=0)
    assert errors.max() < 2**0.5 * WEIGHT_ERROR["int8"]


def test_any_back_end_may_be_forced():
    matrix = R(20, 70)
    form = QuantisedForm(20, 70, WEIGHT_FORMATS["int8"])
    expected = stored_balance(quantise(matrix, form.format), form)
    for name in "reference", "triton", "cpu":
        with opforge.backend(name):
            assert_close(stored_balance(quantise(matrix.double(), form.format), form), expected)


def test_only_a_long_job_shows_its_progress(capsys, monkeypatch):
    for seconds, is_shown in (1000, False), (0, True):
        monkeypatch.setattr(_progress, "_QUIET_SECONDS", seconds)
        opforge.freeze(nn.Linear(64, 64), "int8")
        printed = capsys.readouterr()
        assert not printed.out and ("Quantising" in printed.err) == is_shown


@pytest.mark.parametrize(("weights", "most"), [("int8", 1e-4), ("int4", 0.4)])
@pytest.mark.parametrize("has_balance", [False, True])
def test_rows_that_share_a_large_part_keep_their_products_with_it(weights, most, has_balance):
    """Pythia's head is like this. The bound is relative to the error in any other direction."""
    matrix = R(1000, 300) + 3.4 * R(300).sign()
    matrix[3], matrix[4], matrix[5] = 0, R(300), -matrix[5]
    options = {"balance": R(300).sign() / 64} if has_balance else {}
    errors = rounded(matrix, weights, **options) - matrix
    direction = F.normalize(F.normalize(matrix.double()).mean(0), dim=0)
    assert (errors[5:] @ direction).std() < most * errors.std()
    assert (errors.norm(dim=1) <= 1.5 * WEIGHT_ERROR[weights] * matrix.norm(dim=1)).all()
