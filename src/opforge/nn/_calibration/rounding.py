"""Rounds a matrix so that its products with the calibration's inputs change least.

It minimises the trace of E @ M @ E.T, where E is the error and M = x.T @ x. As in GPTQ, columns are
rounded in order, and later ones make up for the errors of earlier ones. The step here is a whole
group, so the usual kernel does the rounding. With M = U @ D @ U.T, for U block upper triangular
with a unit diagonal, group g is rounded after adding E[:, :g] @ U[:g, g] to it. What remains of its
error is weighted by D[g], from which the balance follows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.reference.quantised import copy_groups, with_balance
from ...ops.quantised import _quantised
from ...ops.quantised._quantising import (
    as_balance,
    encoded,
    measure_columns,
    quantise,
    restore_shared_part,
    typical,
)
from ...spec.quantised import GROUP, QuantisedForm
from .moments import Moments

# Other data may use a feature that this hardly does, so each gains this much of a typical power.
_LEAST_POWER = 0.1
# Correlations shrink towards zero by the first, and by up to the second when the rows are few.
_LEAST_DAMPING = 0.02
_SAMPLING_DAMPING = 0.5
_CHUNK_ROWS = 4096


class Feedback(NamedTuple):
    """What rounding needs to know about the inputs."""

    spans: list[slice]
    factors: list[Tensor]  # U for each span, of which only the blocks above the diagonal are valid
    powers: Tensor  # the diagonal of D


def feedback_for(moments: Moments) -> Feedback | None:
    """Factorises the moments, in their own memory. Returns None if the inputs were all zero."""
    powers = torch.cat([block.diagonal() for block in moments.blocks])
    if not powers.isfinite().all():
        raise ValueError("calibration gives it inputs that are not finite, or are too large")
    if not powers.any():
        return None
    sizes = (powers.double() + _LEAST_POWER * typical(powers.double())).sqrt().float()
    remaining = []
    for span, block in zip(moments.spans, moments.blocks, strict=True):
        own = sizes[span]
        damping = _LEAST_DAMPING + _SAMPLING_DAMPING * len(own) / (len(own) + moments.rows)
        block.div_(own).div_(own[:, None]).mul_(1 - damping).fill_diagonal_(1)
        root = torch.linalg.cholesky(block.flip(0, 1)).flip(0, 1)  # which is upper triangular
        for first in range(0, len(own), GROUP):
            group = slice(first, first + GROUP)
            above = torch.linalg.solve_triangular(
                root[group, group], root[:first, group], upper=True, left=False
            )
            block[:first, group] = above * (own[:first, None] / own[group])
            remaining.append(root[group, group].square().sum(1))
    return Feedback(moments.spans, moments.blocks, torch.cat(remaining) * sizes.double().square())


def rounded(matrix: Tensor, form: QuantisedForm, feedback: Feedback) -> Tensor:
    """Returns the matrix's bytes. A `ValueError` says why it cannot."""
    sizes, _, _, means = measure_columns(matrix)
    if not sizes.any():
        return quantise(matrix, form.format)
    balance = as_balance((sizes / feedback.powers.sqrt()).sqrt())
    packed = with_balance(balance, form)
    for top in range(0, form.rows, _CHUNK_ROWS):
        for span, factor in zip(feedback.spans, feedback.factors, strict=True):
            # A group of these holds the weights until it is rounded, and then their errors.
            errors = matrix[top : top + _CHUNK_ROWS, span].to(torch.float32, copy=True)
            for first in range(0, errors.shape[1], GROUP):
                group = slice(first, first + GROUP)
                wanted = errors[:, group].addmm(errors[:, :first], factor[:first, group])
                part_form = QuantisedForm(len(wanted), wanted.shape[1], form.format)
                part = encoded(wanted, part_form, balance[span][group])
                errors[:, group] -= _quantised.values(
                    part, None, *part_form.numbers(), torch.float32
                )
                copy_groups(packed, form, part, part_form, top, span.start + first)
    restore_shared_part(matrix, packed, form, means)
    return packed
