"""The GRUs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...spec.recurrent import GRU
from .. import oracle
from ..trials import Large, Trial
from .recurrent import compare_stack, layer_params, running_rows
from .table import Shape, entry

# (T, B, I, H, lengths, whether the biases and hx are float32)
_NPU_GRUS = (
    (6, 5, 11, 19, None, False),
    (6, 5, 11, 19, (2, 6, 0, 4, 3), True),
    *((4, 3, 5, hidden, None, False) for hidden in (1, 4, 7, 8, 9, 16, 17, 33)),
    (1, 1, 20, 40, None, True),
    (3, 2, 4, 5, (0, 0), False),
    (3, 2, 4, 5, (1, 2), False),
    (4, 0, 3, 5, None, False),
)
_WIDE_NPU_GRUS = ((3, 3, 5, 130, (2, 3, 0), True),)


def _npu_gru_inputs(
    trial: Trial,
    steps: int,
    batch: int,
    inputs: int,
    hidden: int,
    lengths: Shape | None,
    wide: bool,
) -> tuple[list[Tensor], Tensor, Callable[..., Any]]:
    """Returns the six tensors, `seq_length`, and the formula."""
    dtype = torch.promote_types(trial.dtype, torch.float32) if wide else trial.dtype
    w_ih, w_hh, *biases = layer_params(trial, GRU, inputs, hidden, dtype)
    x = trial.tensor(steps, batch, inputs)
    hx = trial.tensor(batch, hidden, dtype=dtype)

    def formula(x: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Tensor) -> list[Tensor]:
        running = running_rows(steps, batch, lengths, trial.device)
        return oracle.rnn_steps("gru", x, [hx], [w_ih.T, w_hh.T, *biases], running)

    seq_length = torch.tensor(lengths or [steps], device=trial.device)
    return [x, hx, w_ih.T, w_hh.T, *biases], seq_length, formula


_FLAGS = True, 1, 0.0, False, False, False


@entry(*_NPU_GRUS, triton=_WIDE_NPU_GRUS)
def npu_gru(trial: Trial, *case: Any) -> None:
    tensors, seq_length, formula = _npu_gru_inputs(trial, *case)

    def run(*tensors: Tensor) -> Any:
        return ops.npu_gru(*tensors, seq_length, *_FLAGS)

    trial.both_ways(run, formula, *tensors, differentiable=2, dtype=tensors[4].dtype)


@entry(*_NPU_GRUS, triton=_WIDE_NPU_GRUS)
def npu_gru_backward(trial: Trial, *case: Any) -> None:
    tensors, seq_length, formula = _npu_gru_inputs(trial, *case)
    x, hx, *params = tensors
    grady = trial.tensor(*x.shape[:2], hx.shape[1], dtype=hx.dtype)
    outputs, exact = trial.exact_grads(formula, tensors, [grady])
    saved = (output.detach().to(hx.dtype) for output in outputs)
    grads = ops.npu_gru_backward(grady, None, x, *params, seq_length, hx, *saved)
    for grad, index in zip(grads, (2, 3, 0, 4, 5, 1), strict=True):
        trial.compare(f"gradient {index}", grad, exact[index], tensors[index].dtype)


@entry(
    (7, 9, 10, 21, 2, "bias both first"),
    (6, 5, 7, 70, 1, "bias both packed"),
    *((5, batch, 6, 9, 1, "bias") for batch in (1, 2, 3, 4, 5, 7, 8, 9, 17)),
    *((4, 4, 3, hidden, 1, "bias") for hidden in (2, 3, 4, 5, 12, 15, 16, 23, 24, 25, 48, 49)),
    *((1, batch, 21, 37, 2, "bias") for batch in (1, 2, 5)),
    (3, 5, 4, 6, 3, "first"),
    (2, 2, 4, 6, 1, ""),
    (3, 3, 4, 6, 2, "bias packed"),
    Large((20, 2, 30, 400, 1, "bias packed")),  # threads share the hidden units
    Large((1, 1, 300, 420, 1, "bias")),
    Large((70, 1, 5, 12, 1, "bias both")),  # past a chunk of steps
    Large((5, 150, 8, 4, 1, "bias both packed")),  # several slices of the batch
    (4, 0, 3, 5, 2, "bias both"),
    (3, 4, 0, 5, 1, "bias"),
    triton=(
        Large((3, 9, 5, 128, 1, "bias both")),  # the most that one program holds
        Large((60, 20, 8, 256, 1, "bias both packed")),  # many barriers, to catch a race
        # On an H100, each way to tile a team, and then more programs than can run at once.
        *(Large((3, batch, 8, 512, 1, "bias both")) for batch in (16, 64, 250, 300)),
        *(Large((3, batch, 8, 1024, 1, "bias")) for batch in (16, 64)),
        Large((3, 5, 8, 1100, 1, "bias both packed")),
    ),
)
def gru(trial: Trial, *case: Any) -> None:
    def run(sizes: Tensor | None, tensors: Sequence[Tensor], flags: Any) -> Any:
        x, hx, *params = tensors
        return ops.gru(x, *([] if sizes is None else [sizes]), hx, params, *flags)

    compare_stack(trial, GRU, run, *case)
