"""Quantises a matrix: measures its columns, chooses their balance, and rounds it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends import Backend
from ...backends.reference.quantised import chunk_rows, scale_rows, with_balance
from ...dispatch import checks as check
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...dispatch.operators import Operator
from ...dispatch.planning import Unplanned
from ...runtime import recording
from ...spec.quantised import BLOCK, GROUP, WEIGHT_FORMATS, QuantisedForm, WeightFormat, format_name
from ._quantised import checked_form, values

NOT_FINITE = "it has values that are not finite"
# These are relative to a typical column.
_LEAST_SPREAD = 1 / 8  # below which one counts as constant
_LEAST_SIZE = 1 / 16  # below which it is probably dead, and evening it out protects it enough

_LEAST_BALANCE = 2.0**-120  # whose inverse is still finite

# Rows share a large part if, at length 1, their mean is this long. The errors are then half as
# large again as those of the rows without it.
_LEAST_SHARED = 0.75
# A row that has less of that part would have to be scaled too much.
_LEAST_COSINE = 0.5


class Columns(NamedTuple):
    """The statistics of each column of a matrix, once its rows are scaled to length 1."""

    sizes: Tensor  # the norms
    spreads: Tensor  # the norms about the means
    peaks: Tensor
    means: Tensor


@declare("internal::column_statistics", cpu_only=True)
def _column_statistics(backend: Backend, matrix: Tensor) -> Tensor:
    return backend.column_statistics(matrix)


@declare(
    "internal::encode_panels",
    label=lambda *args: f"quantise_{format_name(args[-1])}",
    cpu_only=True,
)
def _encode_panels(
    backend: Backend, matrix: Tensor, inverses: Tensor, packed: Tensor, number: int
) -> Tensor:
    form = checked_form(packed, len(matrix), matrix.shape[1], number, matrix)
    check.buffer("inverses", inverses, torch.float32, form.depth, matrix)
    if recording.is_recording() and form.format not in WEIGHT_FORMATS.values():
        raise Unplanned
    return backend.encode_panels(matrix, inverses, packed, form)


def _run(operator: Operator, *args: Any) -> Tensor:
    """Runs the kernel where there is one. Any weight can be quantised, whatever is forced."""
    if (found := operator.planned.attempt(*args)) is not None:
        return found
    with routing.reference_only("no kernel may quantise this weight"):
        return operator(*args)


def typical(sizes: Tensor) -> Tensor:
    """Returns the median of the sizes that are not zero."""
    return sizes.where(sizes > 0, torch.nan).nanmedian().nan_to_num(1.0)


def _expected_emphasis(sizes: Tensor, spreads: Tensor, peaks: Tensor) -> Tensor:
    """Guesses, from the weights alone, how much more than its share each column's error matters.

    In trained models, the largest features meet columns that stand out in one of three ways. Such
    a column is large, or it hardly varies from row to row, or it has one huge weight. The exponents
    were fitted to the divergence of six language models.

    A group's mean emphasis is at most 2. Where the guess is wrong, the mean squared error is
    therefore at most twice that of columns which were simply evened out.
    """
    sizes, spreads, peaks = (measure / typical(measure) for measure in (sizes, spreads, peaks))
    emphasis = (sizes.clamp_min(1) / spreads.clamp(_LEAST_SPREAD, 1)).square() * peaks.clamp_min(1)
    extras = F.pad((emphasis - 1) * (sizes > _LEAST_SIZE), (0, -len(sizes) % GROUP)).view(-1, GROUP)
    counts = F.pad(torch.ones_like(sizes), (0, -len(sizes) % GROUP)).view(-1, GROUP).sum(1, True)
    extras /= (extras.sum(1, True) / counts).clamp_min(1)
    return 1 + extras.flatten()[: len(sizes)]


def measure_columns(matrix: Tensor) -> Columns:
    statistics = _run(_column_statistics, matrix).double()
    if not statistics.isfinite().all():
        raise ValueError(NOT_FINITE)
    sums, squares, peaks = statistics
    spreads = (squares - sums.square() / len(matrix)).clamp_min(0).sqrt()
    sizes = squares.sqrt().maximum(peaks)  # the squares may have underflowed
    return Columns(sizes, spreads, peaks, sums / len(matrix))


def as_balance(factors: Tensor, seed: int = 0) -> Tensor:
    """Scales the factors so that x @ H cannot overflow, and gives them irregular signs.

    The signs keep an input's mean from piling up in one term of a block.
    """
    generator = torch.Generator().manual_seed(seed)
    coins = torch.randint(2, factors.shape, generator=generator, device="cpu")
    signs = 2 * coins.to(factors.device) - 1
    shares = (factors / factors.max()).clamp_min(_LEAST_BALANCE).where(factors > 0, 0)
    return (shares * signs / BLOCK).float()


def encoded(matrix: Tensor, form: QuantisedForm, balance: Tensor) -> Tensor:
    """Rounds a matrix under this balance. A `ValueError` says why it cannot."""
    packed = with_balance(balance, form)
    inverses = torch.where(balance == 0, 0, 1 / (BLOCK * balance))
    if _run(_encode_panels, matrix, inverses, packed, form.format.number):
        is_finite = matrix.isfinite().all()
        raise ValueError("its values are too large for float32" if is_finite else NOT_FINITE)
    return packed


def restore_shared_part(matrix: Tensor, packed: Tensor, form: QuantisedForm, mean: Tensor) -> None:
    """If the rows share a large part, scales each so that its product with their mean is exact.

    A model that has learnt such rows has inputs that lie far along that mean. The errors in this
    one direction would then drown the differences between the outputs.
    """
    if mean.norm() < _LEAST_SHARED:
        return
    direction = mean / mean.norm()
    factors = []
    for indices in torch.arange(form.rows, device=packed.device).split(chunk_rows(form)):
        rows = matrix[indices].double().contiguous()
        rounded = values(packed, indices, *form.numbers(), torch.float32)
        wanted, found = ((part * direction).sum(1) for part in (rows, rounded))
        has_part = wanted.abs().minimum(found.abs()) > _LEAST_COSINE * rows.norm(dim=1)
        factors.append(torch.where(has_part & found.isfinite(), wanted / found, 1))
    scale_rows(packed, form, torch.cat(factors))


def quantise(
    weight: Tensor, format: WeightFormat, seed: int = 0, balance: Tensor | None = None
) -> Tensor:
    """Packs a matrix that is not empty. A `ValueError` says why it cannot.

    Unless a `balance` is given, `seed` draws its signs. Two seeds give independent rounding errors.
    """
    form = QuantisedForm(len(weight), weight.shape[1], format)
    if weight.is_meta:
        return weight.new_empty(form.nbytes, dtype=torch.uint8)
    sizes, spreads, peaks, means = measure_columns(weight)
    if balance is None:
        if not sizes.any():
            return weight.new_zeros(form.nbytes, dtype=torch.uint8)
        balance = as_balance(sizes / _expected_emphasis(sizes, spreads, peaks).sqrt(), seed)
    packed = encoded(weight, form, balance)
    restore_shared_part(weight, packed, form, means)
    return packed
