"""Small graphs for the kernels that the compile back end generates, beside float64."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ..compile.running import Compiled
from ..dispatch.explaining import explain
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
    "a lookup": _picked,
    "a concatenation": lambda x, row: torch.cat([x.T.sigmoid(), row[:, None]], 1),
    "a write in place": _overwritten,
}


def attempt_graph(function: Function, dtype: torch.dtype) -> list[Trial]:
    trial = Trial(dtype)
    for rows, width in (300, 257), (3, 5), (2, 64):
        inputs = [trial.tensor(rows, width), trial.tensor(width)]
        compiled = Compiled(make_fx(lambda *args: [function(*args)], tracing_mode="fake")(*inputs))
        expected = function(*(tensor.double() for tensor in inputs))
        with explain() as calls:
            (found,) = compiled(inputs)
        if {call.backend for call in calls} != {"cpu"}:
            raise AssertionError(f"expected our kernels alone, but got\n{calls}")
        trial.compare("result", found, expected)
    return [trial]
