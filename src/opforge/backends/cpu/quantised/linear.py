"""A linear layer with quantised weights."""

from torch import Tensor

from ....jit import Int, Pointer, Team, kernel
from ....runtime.recording import empty
from ....spec.epilogues import Epilogue
from ....spec.quantised import QuantisedForm
from ..arena import ThreadScratch
from ..copies import all_contiguous, as_rows, with_adjacent_columns
from ..gemm.matrices import Matrix
from ..gemm.microkernels.record import MicroKernel
from ..gemm.microkernels.table import for_weights
from ..gemm.partitions import Partitioning, ProductShape, own_partitions
from ..gemm.sinks import Result, Sink, SinkTensors
from ..gemm.sources import LeftMatrix
from ..tuning import even_block
from .product import (
    QuantisedWeights,
    QuantisedWorkspace,
    granules,
    partition_quantised,
    quantised_split,
    strip_rows_limit,
)

__all__ = ["quantised_linear"]


@kernel
def _linear_kernel(
    team: Team,
    scratch: ThreadScratch,
    input: Matrix,
    packed: Pointer,
    result: SinkTensors,
    partitioning: Partitioning,
    first_row: Int,
    strip_rows: Int,
    *,
    micro_kernel: MicroKernel,
    epilogue: Epilogue,
) -> None:
    """Multiplies the input by the rows of the weights from `first_row` on."""
    shape = partitioning.shape
    own = scratch.of_thread(team.thread)
    driver = QuantisedWorkspace(micro_kernel, strip_rows, shape.depth, own).driver(
        LeftMatrix(input.row_major()),
        QuantisedWeights.of(micro_kernel, packed, shape.depth, first_row),
        Sink(*result, shape.columns, epilogue),
    )
    for partition in own_partitions(team, partitioning, granules(micro_kernel)):
        driver.multiply(partition)


def multiply_quantised(
    input: Tensor, packed: Tensor, form: QuantisedForm, first: int, result: Result
) -> None:
    """Plans the product into a result that is contiguous, as its bias and its residual are."""
    x = with_adjacent_columns(as_rows(input))
    micro_kernel = for_weights(form.format)
    shape = ProductShape(1, len(x), form.rows - first, form.depth)
    split = quantised_split(shape.rows, shape.columns * shape.depth)
    partitioning = partition_quantised(split, shape, micro_kernel)
    split = split.within(partitioning.total)
    most_rows = strip_rows_limit(micro_kernel, form.depth)
    strip_rows = even_block(partitioning.largest.rows, most_rows, micro_kernel.mr)
    words = QuantisedWorkspace(micro_kernel, strip_rows, form.depth).size
    _linear_kernel(
        split,
        ThreadScratch.allocate(split.threads, words),
        Matrix(x, x.stride(0)),
        packed,
        result.tensors,
        partitioning,
        first,
        strip_rows,
        micro_kernel=micro_kernel,
        epilogue=result.epilogue,
    )


def quantised_linear(
    input: Tensor,
    packed: Tensor,
    form: QuantisedForm,
    first: int,
    bias: Tensor | None,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    out = empty((*input.shape[:-1], form.rows - first), input.dtype)
    if out.numel():
        bias, residual = all_contiguous((bias, residual))
        multiply_quantised(input, packed, form, first, Result(bias, residual, out, epilogue))
    return out
