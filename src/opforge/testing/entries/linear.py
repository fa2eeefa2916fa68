"""Linear layers."""

from itertools import product

from ... import ops
from .. import oracle
from ..trials import Trial
from .table import Shape, entry

# (leading shape, K, N)
_PRODUCTS = (
    ((3, 43), 300, 101),
    ((3,), 531, 270),
    *(((rows,), 37, 50) for rows in (1, 2, 4, 5, 7, 8, 9, 24, 25, 33)),
    *(((26,), 11, columns) for columns in (1, 7, 8, 12, 16, 17, 23, 24, 25, 47, 48, 49, 97)),
    *(((rows,), depth, 9) for rows, depth in product((1, 30), (1, 3, 4, 5, 16, 17, 256, 257))),
    ((530,), 20, 1100),
    ((9000,), 12, 10),
    ((2,), 300, 2200),
    ((50,), 3, 130),
    ((0,), 4, 5),
    ((3,), 0, 5),
    ((3,), 4, 0),
)


@entry(*_PRODUCTS)
def npu_linear(trial: Trial, leading: Shape, depth: int, columns: int) -> None:
    x = trial.tensor(*leading, depth)
    weight = trial.tensor(columns, depth)
    bias = trial.tensor(columns)
    trial.both_ways(ops.npu_linear, oracle.linear, x, weight, bias)
    trial.compare("no bias", ops.npu_linear(x, weight), oracle.linear(x.double(), weight.double()))


@entry(*_PRODUCTS)
def npu_linear_backward(trial: Trial, leading: Shape, depth: int, columns: int) -> None:
    x = trial.tensor(*leading, depth)
    weight = trial.tensor(columns, depth)
    grad = trial.tensor(*leading, columns)
    _, exact = trial.exact_grads(oracle.linear, (x, weight), [grad])
    for name, found, expected in zip(
        ("dx", "dw"), ops.npu_linear_backward(grad, x, weight), exact, strict=True
    ):
        trial.compare(name, found, expected)
