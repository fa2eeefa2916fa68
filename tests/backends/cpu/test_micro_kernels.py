"""Every row of the table of micro-kernels that this CPU can run."""

import pytest
import torch
from helpers import launch

from opforge import jit
from opforge.backends.cpu.gemm.microkernels.table import TABLE

HOST = jit.host_targets()
ROWS = [
    row for row in TABLE if row.isa in HOST and (not row.feature or HOST[row.isa].has(row.feature))
]


@jit.kernel
def dot_kernel(
    team: jit.Team, sums: jit.Pointer, left: jit.Pointer, right: jit.Pointer, *, instruction
):
    for at in jit.vectors(0, jit.constant(16, jit.INT64)):
        sums[at] = instruction.emit(left[at], right[at], sums[at])


def whole_numbers(dtype, terms, saturates):
    """Returns terms that span the dtype, or as much of it as the products can hold exactly."""
    if dtype.is_floating_point:
        return torch.randint(-100, 100, (16, terms)).to(dtype)
    limits = torch.iinfo(dtype)
    values = torch.randint(limits.min + 1, limits.max + 1, (16, terms))
    return (values // 2 if saturates and dtype.is_signed else values).to(dtype)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.isa}-{row.instruction}")
def test_each_instruction_adds_the_dot_product_of_each_lane(row):
    _, _, kr, left_dtype, right_dtype, sum_dtype, _, saturates, dot = row.instruction
    left, right = (whole_numbers(dtype, kr, saturates) for dtype in (left_dtype, right_dtype))
    sums = torch.arange(16, dtype=sum_dtype)
    expected = sums + (left.double() * right.double()).sum(1)
    if dot:  # so each vector has two rows of terms, and each of one's meets each of the other's
        left, right = (terms[:8].view(4, 2, kr) for terms in (left, right))
        expected = sums + (left.double() @ right.double().mT).flatten()
    words = [terms if kr == 1 else terms.view(torch.int32) for terms in (left, right)]
    with jit.use_target(HOST[row.isa]):
        launch(dot_kernel, 1, sums, *words, instruction=row.instruction)
    assert torch.equal(sums.double(), expected)
