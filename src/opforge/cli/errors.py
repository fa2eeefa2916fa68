"""The error that every command reports in the same way."""


class UsageError(Exception):
    """A mistake in the command, to be reported without a traceback."""
