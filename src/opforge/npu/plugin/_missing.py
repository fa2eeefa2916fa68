"""What a name that we lack raises."""

from collections.abc import Callable
from typing import NoReturn


def lacking(module: str) -> Callable[[str], NoReturn]:
    """Returns a `__getattr__` for a module, which says that opforge lacks the name."""

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(
            f"opforge's torch_npu does not provide {module}.{name}; "
            "docs/npu.md lists the names that it has"
        )

    return __getattr__
