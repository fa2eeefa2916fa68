"""One step of each recurrent cell, forward and back, on (rows, features) tensors.

A step takes a = x W_input^T + b_input, c = h W_hidden^T + b_hidden and the states. It returns the
new states, and the values to save other than h. A step back takes the gradients of the new states,
then all the saved values. It returns the gradients of a and c, and those that reach the old states
other than through c.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...spec.recurrent import GRU, LSTM, Cell

_Step = tuple[Sequence[Tensor], Sequence[Tensor]]
_StepBack = tuple[Tensor, Tensor, Sequence[Tensor]]


def _gru_step(a: Tensor, c: Tensor, h: Tensor) -> _Step:
    ar, az, an = a.tensor_split(3, dim=1)
    cr, cz, cn = c.tensor_split(3, dim=1)
    r, z = torch.sigmoid(ar + cr), torch.sigmoid(az + cz)
    n = torch.tanh(an + r * cn)
    return [n + z * (h - n)], [z, r, n, cn]


def _gru_step_back(dh: Tensor, *saved: Tensor) -> _StepBack:
    z, r, n, cn, h = saved
    dn = dh * (1 - z) * (1 - n * n)
    dz = dh * (h - n) * z * (1 - z)
    dr = dn * cn * r * (1 - r)
    return torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1), [dh * z]


def _lstm_step(a: Tensor, c: Tensor, _: Tensor, memory: Tensor) -> _Step:
    i, f, j, o = (a + c).tensor_split(4, dim=1)
    i, f, j, o = i.sigmoid(), f.sigmoid(), j.tanh(), o.sigmoid()
    kept = f * memory
    memory = kept + i * j
    return [o * memory.tanh(), memory], [i, f, j, o, kept]


def _lstm_step_back(dh: Tensor, dm: Tensor, *saved: Tensor) -> _StepBack:
    i, f, j, o, kept, _ = saved
    squashed = torch.tanh(kept + i * j)
    dm = dm + dh * o * (1 - squashed * squashed)
    di = dm * j * i * (1 - i)
    df = dm * kept * (1 - f)
    dj = dm * i * (1 - j * j)
    da = torch.cat([di, df, dj, dh * squashed * o * (1 - o)], 1)
    return da, da, [torch.zeros_like(dh), dm * f]


STEP: dict[Cell, Callable[..., _Step]] = {GRU: _gru_step, LSTM: _lstm_step}
STEP_BACK: dict[Cell, Callable[..., _StepBack]] = {GRU: _gru_step_back, LSTM: _lstm_step_back}
