"""Products at "high" precision, on the kinds of data that a shared scale is blind to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from .. import ops
from ..dispatch import routing
from .entries import ENTRIES
from .tolerance import worst_row_error
from .trials import Trial


@contextmanager
def precision(name: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _decades(count: int, most: float) -> Tensor:
    return 10 ** torch.linspace(-most, most, count)[torch.randperm(count)]


def _spread_features(left: Tensor, right: Tensor) -> None:
    """Scales features as in a table that is not normalised, and the weights to undo that."""
    left *= (sizes := _decades(len(right), 3))
    right /= sizes[:, None]


def _spread_rows_and_columns(left: Tensor, right: Tensor) -> None:
    left *= _decades(len(left), 6)[:, None]
    right *= _decades(right.shape[1], 2)


def _outliers(left: Tensor, right: Tensor) -> None:
    for operand in left, right:
        operand *= torch.where(torch.rand(operand.shape) < 3 / operand.numel(), 1e7, 1)


def _ignored_feature(left: Tensor, right: Tensor) -> None:
    left[:, 0] = 1e12
    right[0] = 0


def _sparse(left: Tensor, right: Tensor) -> None:
    left *= torch.rand(left.shape) < 0.05
    right.relu_()


def _extreme(factor: float, left: Tensor, right: Tensor) -> None:
    """Scales values until their squares leave float32's range, though no term of a sum does."""
    left[::50] *= factor
    right[:, ::50] /= factor


HAZARDS: dict[str, Callable[[Tensor, Tensor], None]] = {
    "ordinary values": lambda left, right: None,
    "features of many sizes": _spread_features,
    "rows and columns of many sizes": _spread_rows_and_columns,
    "lone outliers": _outliers,
    "a huge feature with no weight": _ignored_feature,
    "mostly zeros": _sparse,
    "very large rows": partial(_extreme, 1e25),
    "very small rows": partial(_extreme, 1e-25),
}


@contextmanager
def reproducibly(setting: str) -> Iterator[None]:
    """Sets the precision and a seed, and gives whole products to one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), precision(setting):
            torch.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)


@reproducibly("high")
def error_under(hazard: str) -> float:
    """Returns the worst error of a row of a product, on data that has this hazard."""
    left, right = torch.randn(301, 777), torch.randn(777, 403)
    HAZARDS[hazard](left, right)
    with routing.backend("cpu"):
        return worst_row_error(ops.npu_linear(left, right.T), left, right)


_LAYERS = {
    "npu_fusion_attention": ("BNSD", (1, 2, 2), 200, 260, 64, 64, ""),
    "gru": (16, 33, 40, 260, 1, "bias"),
    "convolution": ((2, 20, 9, 14), (35, 20, 3, 3), 1, 1, 1, 1, False),
}


@reproducibly("high")
def errors_of_layers() -> dict[str, float]:
    """Returns the worst error among each layer's results and gradients."""
    trials = {
        name: ENTRIES[name].attempt(Trial(torch.float32), case, "cpu")
        for name, case in _LAYERS.items()
    }
    return {name: max(trial.errors.values()) for name, trial in trials.items()}
