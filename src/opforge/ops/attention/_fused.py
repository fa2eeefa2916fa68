"""The node that a compiled graph has in place of attention that a model spells out."""

import torch
from torch import Tensor

from ...backends import CpuBackend
from ...dispatch.declaring import declare
from ...runtime import recording
from ...spec.attention import HEADS_FIRST, SEQUENCE_FIRST, Operands, Options
from ...spec.formulas import ADJACENT, REPEATED, Formula, Term
from ._attention import check_forward

# output *= total / total, for the operands (totals, output). A total of 0 makes its row NaN.
_NAN_IF_ALL_HIDDEN = Formula(
    (
        Term("load", torch.float32, constant=0),
        Term("truediv", torch.float32, (0, 0)),
        Term("load", torch.float32, constant=1),
        Term("mul", torch.float32, (1, 2)),
    ),
    stores=((1, 3),),
    steps=(REPEATED, ADJACENT),
    outer_axes=3,
)


@declare("graph::attention")
def _attention(
    backend: CpuBackend,
    query: Tensor,
    transposed_key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    joins_heads: bool,
) -> Tensor:
    """Attends as a softmax between two products does, so a row of -inf scores gives NaN.

    With `joins_heads`, the result is (batch, queries, heads, features).
    """
    operands = Operands(query, transposed_key.mT, value, bias)
    options = Options(scale, order=SEQUENCE_FIRST if joins_heads else HEADS_FIRST)
    check_forward(operands, options)
    output, _, totals = backend.attention_forward(operands, options)
    assert totals is not None
    layout = output.shape, totals.expand(output.shape).stride(), output.stride()
    table = [number for axes in layout for number in reversed(axes)]
    backend.evaluate(
        _NAN_IF_ALL_HIDDEN, table, recording.Reinterpreted(None, torch.int64), totals, output
    )
    return output.transpose(1, 2) if joins_heads else output
