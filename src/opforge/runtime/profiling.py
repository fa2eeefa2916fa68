"""Torch's profiler, without the lines that it prints when it starts and stops."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.autograd import profiler

_STDERR = 2
_NOISE = b"USDT:", b"STAGE:"  # Kineto's log levels for its own progress


@contextmanager
def _filtered_stderr() -> Iterator[None]:
    """Holds back what is written to the descriptor, and then passes on all but the noise.

    Kineto writes from C++. It reads its log level only once, perhaps before opforge is imported.
    """
    with open(os.dup(_STDERR), "wb") as stderr, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.writelines(line for line in held if not line.startswith(_NOISE))


@contextmanager
def quiet_profile() -> Iterator[profiler.profile]:
    running = ExitStack()
    with _filtered_stderr():
        profile = running.enter_context(profiler.profile())
    try:
        yield profile
    finally:
        with _filtered_stderr():
            running.close()
