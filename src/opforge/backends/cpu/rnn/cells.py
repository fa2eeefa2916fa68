"""The arithmetic of each recurrent cell, on one vector of hidden units. Nothing here knows time.

With a = x W_input^T + b_input and c = h W_hidden^T + b_hidden, a row of either is a sequence of
*gate groups*: one vector of each gate, for the same units.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....jit import Pointer, Span, Value, fma, loop, sigmoid, tanh, target, zeros
from ....spec.recurrent import GRU, LSTM, Cell

Values = Sequence[Value]


class Arithmetic(NamedTuple):
    # Turns so many floats of a into the gates, given c. A pass is one long chain of dependent
    # instructions; kept apart, they are short enough for the processor to overlap several groups.
    activate: Callable[[Pointer, Pointer, Value], None]
    # Takes the gates, c and the states. Returns the new states, and the values to save but h.
    step: Callable[[Values, Values, Values], tuple[Values, Values]]
    # Takes the new states' gradients and the saved values. Returns the deltas, and the old states'
    # gradients other than through c.
    step_back: Callable[[Values, Values], tuple[Values, Values]]
    # The *deltas* are the gradient of a, after this many blocks: those of c's last gates, where
    # its gradient differs. So the gradient of c is the first blocks, rotated by as many.
    extra_blocks: int


def gate_spans(start: Value, gates: int) -> list[Span]:
    """Returns the vectors of the gate group that begins at this offset."""
    lanes = target().lanes
    return [Span(start + gate * lanes, lanes) for gate in range(gates)]


def _gru_activate(a: Pointer, c: Pointer, floats: Value) -> None:
    """Computes r = sigmoid(ar + cr), z = sigmoid(az + cz), n = tanh(an + r cn)."""
    size = GRU.gates * target().lanes
    for group in loop(0, floats, size):
        for gate in gate_spans(group, 2):
            a[gate] = sigmoid(a[gate] + c[gate])
    for group in loop(0, floats, size):
        reset, _, new = gate_spans(group, GRU.gates)
        a[new] = tanh(fma(a[reset], c[new], a[new]))


def _gru_step(gates: Values, c: Values, states: Values) -> tuple[Values, Values]:
    (r, z, n), (h,) = gates, states
    return [fma(z, h - n, n)], [z, r, n, c[2]]


def _gru_step_back(grads: Values, saved: Values) -> tuple[Values, Values]:
    (dh,), (z, r, n, cn, h) = grads, saved
    d_blend = dh * (1.0 - z)
    dn = d_blend * fma(-n, n, 1.0)
    dr, dz = dn * r * cn * (1.0 - r), d_blend * (h - n) * z
    return [dn * r, dr, dz, dn], [dh * z]


def _lstm_activate(a: Pointer, c: Pointer, floats: Value) -> None:
    """Computes i, f and o as sigmoids of a + c, and j as its tanh."""
    size = LSTM.gates * target().lanes
    for group in loop(0, floats, size):
        input_gate, forget, _, output_gate = gate_spans(group, LSTM.gates)
        for gate in input_gate, forget, output_gate:
            a[gate] = sigmoid(a[gate] + c[gate])
    for group in loop(0, floats, size):
        _, _, new, _ = gate_spans(group, LSTM.gates)
        a[new] = tanh(a[new] + c[new])


def _lstm_step(gates: Values, _: Values, states: Values) -> tuple[Values, Values]:
    i, f, j, o = gates
    kept = f * states[1]
    memory = fma(i, j, kept)
    return [o * tanh(memory), memory], [i, f, j, o, kept]


def _lstm_step_back(grads: Values, saved: Values) -> tuple[Values, Values]:
    (dh, dm), (i, f, j, o, kept, _) = grads, saved
    squashed = tanh(fma(i, j, kept))  # again, which spares keeping a seventh tensor
    d_shown = dh * o
    dm = fma(d_shown, fma(-squashed, squashed, 1.0), dm)
    d_admitted = dm * i
    di, df = d_admitted * j * (1.0 - i), dm * kept * (1.0 - f)
    dj, do = d_admitted * fma(-j, j, 1.0), d_shown * squashed * (1.0 - o)
    return [di, df, dj, do], [zeros(dh.lanes), dm * f]


ARITHMETIC: dict[Cell, Arithmetic] = {
    GRU: Arithmetic(_gru_activate, _gru_step, _gru_step_back, extra_blocks=1),
    LSTM: Arithmetic(_lstm_activate, _lstm_step, _lstm_step_back, extra_blocks=0),
}
