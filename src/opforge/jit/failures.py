"""The conversion of whatever stops a kernel's build into the one error that callers handle."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..runtime.errors import KernelError


class _TracingError(KernelError, TypeError):
    """A kernel misused the language, which its author expects to see as a `TypeError`."""


@contextmanager
def attempting(action: str) -> Iterator[None]:
    """Raises any failure in the block as a `KernelError` that says "could not `action`".

    A warning that the user has made an error passes as it is.
    """
    try:
        yield
    except (KernelError, Warning):
        raise
    except Exception as error:
        kind = _TracingError if isinstance(error, TypeError) else KernelError
        raise kind(f"could not {action}: {str(error).strip() or repr(error)}") from error
