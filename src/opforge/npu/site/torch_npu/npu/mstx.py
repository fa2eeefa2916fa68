"""Marks for Huawei's profiler, which is not here to read them."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from opforge.npu.plugin._missing import lacking

__all__ = ["mark", "mstx_range", "range_end", "range_start"]
__getattr__ = lacking(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
_numbers = itertools.count(1)


def mark(message: str, stream: Any = None, domain: str = "default") -> None:
    """Does nothing."""


def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
    return next(_numbers)


def range_end(range_id: int, domain: str = "default") -> None:
    """Does nothing."""


def mstx_range(
    message: str, stream: Any = None, domain: str = "default"
) -> Callable[[Function], Function]:
    return lambda function: function
