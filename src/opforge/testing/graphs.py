"""Small graphs for the kernels that only compiled and loaded programs run, beside float64."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ..compile.running import Compiled
from ..dispatch.explaining import explain
from ..dispatch.operators import OPERATORS
from . import oracle
from .trials import Trial

Function = Callable[[Tensor, Tensor], Tensor]


def _standardised(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(-1, True)
    return (centred * (centred.square().mean(-1, True) + 1e-3).rsqrt() * gain).to(x.dtype)


def _picked(x: Tensor, row: Tensor) -> Tensor:
    return x[torch.arange(len(x)) * -1] + row


def _overwritten(x: Tensor, row: Tensor) -> Tensor:
    """Writes to an input, in the form in which AOTAutograd hands that over."""
    return x.copy_(x.index_put((torch.arange(0, len(x), 2),), row)) * 2


# Each takes (rows, width) and (width,).
GRAPHS: dict[str, Function] = {
    "a pointwise chain": lambda x, row: torch.where(x > 0, F.silu(x) * row, x.sigmoid().log()),
    "reductions of rows": _standardised,
    "a group norm": lambda x, row: F.group_norm(x.T[None], 1, row, row),
    "a lookup": _picked,
    "a concatenation": lambda x, row: torch.cat([x.T.sigmoid(), row[:, None]], 1),
    "a write in place": _overwritten,
}


def attempt_graph(function: Function, dtype: torch.dtype) -> list[Trial]:
    trial = Trial(dtype)
    for rows, width in (300, 257), (3, 5), (2, 64):
        inputs = [trial.tensor(rows, width), trial.tensor(width)]
        module = make_fx(lambda *args: [function(*args)], tracing_mode="fake")(*inputs)
        module.graph.eliminate_dead_code()
        compiled = Compiled(module)
        expected = function(*(tensor.double() for tensor in inputs))
        with explain() as calls:
            (found,) = compiled(inputs)
        if {call.backend for call in calls} != {"cpu"}:
            raise AssertionError(f"expected our kernels alone, but got\n{calls}")
        trial.compare("result", found, expected)
    return [trial]


def _packed_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    panels = OPERATORS["graph::packed_weights"](weight.T)
    return OPERATORS["graph::packed_linear"](x, panels, len(weight), bias, (), None)


def attempt_packed_linear(dtype: torch.dtype) -> list[Trial]:
    """Multiplies by weights that are packed as a loaded program's are, which must be float32."""
    if dtype is not torch.float32:
        return []
    trial = Trial(dtype)
    for rows, depth, columns in (43, 300, 101), (1, 531, 270), (9, 37, 50):
        operands = trial.tensor(rows, depth), trial.tensor(columns, depth), trial.tensor(columns)
        expected = oracle.linear(*(operand.double() for operand in operands))
        trial.compare("result", _packed_linear(*operands), expected)
    return [trial]
