"""The failure that is ours and not the caller's."""


class KernelError(RuntimeError):
    """A kernel could not be built or loaded. Its launch never began."""
