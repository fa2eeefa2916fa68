"""A digest of the source that our kernels are traced from, for the key of their cache.

`import opforge` imports this, so that it can tell whether the files are still those that Python
loaded. After an upgrade under a running process they are not, and must not name its kernels.
"""

import hashlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PACKAGE = os.path.dirname(os.path.dirname(__file__))

# The CPU back end may not import these, so editing them need not compile its kernels again.
OUT_OF_REACH = {"aten", "bench", "cli", "compile", "dispatch", "nn", "npu", "ops", "testing"}


def _files(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith((".py", ".pyc")):  # some installs have only the second kind
            yield entry
        elif entry.name == "__pycache__" or (folder == _PACKAGE and entry.name in OUT_OF_REACH):
            continue
        elif entry.is_dir():
            yield from _files(entry.path)


def _stamps() -> dict[str, tuple[int, int, int]]:
    """Returns each source file's size and times. It finds none in a zip archive, for one."""
    try:
        found = {entry.path: entry.stat() for entry in _files(_PACKAGE)}
    except OSError:
        return {}
    return {
        path: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in found.items()
    }


_stamps_at_import = _stamps()


@cache
def _digest() -> str | None:
    digest = hashlib.sha256()
    try:
        for path in sorted(_stamps_at_import):
            digest.update(os.fsencode(path.removeprefix(_PACKAGE)) + b"\0")
            digest.update(Path(path).read_bytes() + b"\0")
    except OSError:
        return None
    return digest.hexdigest()


def digest_for(module_file: str | None) -> str | None:
    """Returns a digest of all the source that a module can reach, or None if that is uncertain."""
    if module_file not in _stamps_at_import:
        return None
    digest = _digest()  # first, so that the comparison also covers the time of reading
    return digest if _stamps() == _stamps_at_import else None
