"""Exports of operators under construction."""

from . import _npu_lstm  # noqa: F401
from ._public import function as _function

__all__ = ["npu_lstm"]

npu_lstm = _function("npu_lstm")
