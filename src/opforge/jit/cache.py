"""Object code on disk. Any trouble with the cache costs compilations and one warning.

An entry is the SHA-256 of its name and its contents, then a line with the symbols that it
calls, then the object file. Entries are disposable: the name changes with anything they rest on.
"""

import hashlib
import os
import stat
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CHECKSUM_BYTES = 32
_TROUBLE = OSError, RuntimeError, ImportError  # the second is for a home folder that is unknown
_OPEN_TO_OTHERS = "others can write to it"

_has_warned = False


class Entry(NamedTuple):
    code: bytes
    callees: list[str]


def cache_directory() -> Path:
    if chosen := os.environ.get("OPFORGE_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    # Without a home folder the "~" is left in place, and must not become a folder's name.
    return platformdirs.user_cache_path("opforge").expanduser()


def is_private(path: Path) -> bool:
    """Entries get executed, so nobody else may be able to write them."""
    if os.name != "posix":
        return True
    status = path.stat()
    trusted_owner = status.st_uid in (os.getuid(), 0)
    return trusted_owner and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(symbol: str, contents: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + contents).digest()


def read(symbol: str) -> Entry | None:
    with suppress(*_TROUBLE):
        path = cache_directory() / symbol
        if is_private(path.parent) and is_private(path):
            stored = path.read_bytes()
            checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if checksum == _checksum(symbol, contents):
                callees, _, code = contents.partition(b"\n")
                return Entry(code, callees.decode().split())
    return None


def _store(directory: Path, symbol: str, contents: bytes) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(directory):
        raise PermissionError(f"{directory} is not used, since {_OPEN_TO_OTHERS}")
    # Renaming is atomic, so readers and racing writers see a whole entry or none.
    descriptor, draft = tempfile.mkstemp(dir=directory, prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(symbol, contents) + contents)
        with suppress(PermissionError):  # on Windows, while another process has its own entry open
            os.replace(draft, directory / symbol)
    finally:
        Path(draft).unlink(missing_ok=True)


def write(symbol: str, entry: Entry) -> None:
    global _has_warned
    try:
        _store(cache_directory(), symbol, " ".join(entry.callees).encode() + b"\n" + entry.code)
    except _TROUBLE as error:
        if not _has_warned:
            _has_warned = True
            warnings.warn(
                f"opforge cannot cache its kernels, so each process compiles them again ({error}). "
                "Set OPFORGE_CACHE_DIR to a folder of your own.",
                RuntimeWarning,
                stacklevel=1,
            )


def describe_cache() -> str:
    try:
        directory = cache_directory()
        if not directory.exists():
            return f"{directory} (empty)"
        entries = sum(not name.startswith(".") for name in os.listdir(directory))
        if not is_private(directory):
            return f"{directory} (not used: {_OPEN_TO_OTHERS})"
    except _TROUBLE as error:
        return f"none ({error})"
    return f"{directory} ({entries} entries)"
