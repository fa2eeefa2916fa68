import os
import random
import unittest
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opforge.npu.plugin._missing import lacking

from .common_utils import set_npu_device

__all__ = ["TestCase", "run_tests"]
__getattr__ = lacking(__name__)

_NUMERIC = Tensor, np.ndarray, np.generic, Number


def run_tests() -> None:
    unittest.main()


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _dtype(value: Any) -> Any:
    return (
        torch.bfloat16 if getattr(value, "dtype", None) is torch.bfloat16 else _array(value).dtype
    )


def _distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns abs(x - y) without wrapping around, and for booleans too."""
    if x.dtype.kind in "biu" and y.dtype.kind in "biu":
        return np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
    with np.errstate(invalid="ignore"):
        return np.abs(np.subtract(x, y, dtype=np.result_type(x, y, np.float64)))


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False

    @classmethod
    def setUpClass(cls) -> None:
        set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)

    def _tolerance(self, prec: float | str | None, message: str) -> tuple[float, str]:
        """Returns the precision and the message. A string in place of the former is the latter."""
        if isinstance(prec, str):
            return self.precision, prec
        return self.precision if prec is None else prec, message

    def _require(self, holds: Any, fault: str, message: str | None) -> None:
        if not holds:
            self.fail(f"{fault}: {message}" if message else fault)

    def _alike(self, x: Any, y: Any, exact_dtype: bool, message: str | None) -> Any:
        """Returns both as arrays, after checking their shapes and where their NaNs are."""
        a, b = _array(x), _array(y)
        self._require(a.shape == b.shape, f"shapes differ, {a.shape} and {b.shape}", message)
        if exact_dtype:
            dtypes = _dtype(x), _dtype(y)
            self._require(str(dtypes[0]) == str(dtypes[1]), f"dtypes differ, {dtypes}", message)
        self._require(np.array_equal(a != a, b != b), "NaNs are in different places", message)
        return a, b

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Compares to an absolute error of `prec`, through any containers."""
        prec, message = self._tolerance(prec, message)
        options = prec, message, allow_inf, exact_dtype
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            for key in x:
                self.assertEqual(x[key], y[key], *options)
        elif isinstance(x, _NUMERIC) and isinstance(y, _NUMERIC):
            if isinstance(x, Number) or isinstance(y, Number):  # one element of any rank will do
                x, y = (_array(side).squeeze() for side in (x, y))
            a, b = self._alike(
                x, y, self.exact_dtype if exact_dtype is None else exact_dtype, message
            )
            excused = (a != a) | (allow_inf & (a == b))
            worst = _distances(a, b)[~excused].max(initial=0)
            self._require(worst <= prec, f"they differ by {worst}, more than {prec}", message)
        elif all(_is_sequence(side) or np.ndim(side) for side in (x, y)):
            super().assertEqual(len(x), len(y), message)
            for a, b in zip(x, y, strict=True):
                self.assertEqual(a, b, *options)
        else:
            super().assertEqual(x, y, message)

    def assertNotEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        prec, message = self._tolerance(prec, message)
        if not (isinstance(x, _NUMERIC) and isinstance(y, _NUMERIC)):
            super().assertNotEqual(x, y, message)
        elif (a := _array(x)).shape == (b := _array(y)).shape and np.array_equal(a != a, b != b):
            worst = _distances(a, b)[(a == a) & (a != b)].max(initial=0)
            self._require(worst >= prec, f"they differ by {worst}, less than {prec}", message)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Compares as leniently as the original: `prec` is also the share that may be wrong."""
        if _is_sequence(x) and _is_sequence(y):
            for pair in zip(x, y, strict=False):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        if auto_trans_dtype and isinstance(x, Tensor) and isinstance(y, Tensor):
            x = x.cpu().to(y.dtype)
        a, b = self._alike(x, y, True, message)
        if a.dtype == bool:
            self._require(np.array_equal(a, b), "the booleans differ", message)
        elif _dtype(x) is torch.bfloat16:
            self._require(np.allclose(a, b, prec16, prec16), "the values differ", message)
        else:
            limit, tiny = (prec16, 6e-8) if a.dtype == np.float16 else (prec, 1e-9)
            with np.errstate(all="ignore"):
                distance = np.abs(b - a)
                relative = distance / (np.maximum(np.abs(a), np.abs(b)) + tiny)
            misses = min(
                np.count_nonzero(~(error <= limit) & (a == a)) for error in (distance, relative)
            )
            fault = f"{misses} of {a.size} values differ by more than {limit}"
            self._require(misses <= limit * a.size, fault, message)
