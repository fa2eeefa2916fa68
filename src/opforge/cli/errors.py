class UsageError(Exception):
    """A mistake in the command, to be reported without a traceback."""
