"""The operators, with the schemas of their `torch_npu` and `aten` namesakes, on any device.

Each is also `torch.ops.opforge.<name>`. docs/operators.md has the formulas and shapes.
"""

from collections.abc import Callable as _Callable
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ._public import public_functions as _public_functions

_functions = _public_functions(__name__)
globals().update(_functions)
__all__ = sorted(_functions)

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Callable[..., _Any]:
        return _functions[name]
