"""The cache of object code on disk. Trouble with it costs only compilations and one warning.

An entry is the SHA-256 of its name and its contents, then a line with the symbols that it
calls, then the object file. Entries are disposable: the name changes with anything they rest on.
An entry's time of modification is that of its last use, and the least recently used go first.
"""

import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..runtime.folders import cache_directory

_CHECKSUM_BYTES = 32
_TROUBLE = OSError, RuntimeError  # an unknown home folder raises RuntimeError
_OPEN_TO_OTHERS = "others can write to it"
_NAME = re.compile(r".+\.[0-9a-f]{32}")
_MOST_BYTES = 128 << 20
# Pruning lists the whole folder, so a process does it at its first write and then only after it
# has written this much. It leaves as much room.
_SPARE_BYTES = 8 << 20
_STAMP_SECONDS = 3600  # a use is recorded at most this often, so a warm start only reads

_has_warned = False
_room: dict[Path, int] = {}  # the bytes that this process may write there before it prunes


class CachedObject(NamedTuple):
    code: bytes
    callees: list[str]  # the symbols of the routines that it calls


def is_private(status: os.stat_result) -> bool:
    """Says whether only this user or root can write a file, as code that gets executed must be."""
    if os.name != "posix":
        return True
    trusted_owner = status.st_uid in (os.getuid(), 0)
    return trusted_owner and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(symbol: str, contents: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + contents).digest()


def _verified(path: Path) -> bytes | None:
    """Returns what follows the checksum, or None if the file is not a whole entry."""
    stored = path.read_bytes()
    checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return contents if checksum == _checksum(path.name, contents) else None


def read(symbol: str) -> CachedObject | None:
    """Returns the entry for a symbol, or None if it is missing, damaged or not private."""
    with suppress(*_TROUBLE):
        path = cache_directory() / symbol
        status = path.stat()
        if is_private(path.parent.stat()) and is_private(status) and (contents := _verified(path)):
            if time.time() - status.st_mtime > _STAMP_SECONDS:
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(path)
            callees, _, code = contents.partition(b"\n")
            return CachedObject(code, callees.decode().split())
    return None


def _listed(directory: Path) -> dict[str, os.stat_result]:
    """Returns the plain files that are named like entries."""
    found = {}
    for file in os.scandir(directory):
        with suppress(FileNotFoundError):  # another process is pruning too
            if _NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                found[file.name] = file.stat()
    return found


def _prune(directory: Path) -> None:
    """Deletes the least recently used entries, until `_SPARE_BYTES` more would fit.

    It needs no lock: a process holds in memory what it has read, and compiles what it cannot find.
    """
    files = _listed(directory)
    oldest_last = sorted(files, key=lambda name: files[name].st_mtime, reverse=True)
    total = sum(status.st_size for status in files.values())
    while total > _MOST_BYTES - _SPARE_BYTES:
        name = oldest_last.pop()
        total -= files[name].st_size
        with suppress(OSError):  # it is gone already, or open on Windows
            if _verified(directory / name):  # the folder may hold the user's files too
                (directory / name).unlink()


def _store(directory: Path, symbol: str, contents: bytes) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(directory.stat()):
        raise PermissionError(f"{directory} is not used, since {_OPEN_TO_OTHERS}")
    size = _CHECKSUM_BYTES + len(contents)
    if _room.get(directory, 0) < size:
        _prune(directory)
        _room[directory] = _SPARE_BYTES
    _room[directory] -= size
    # Renaming is atomic, so readers and racing writers see a whole entry or none.
    descriptor, draft = tempfile.mkstemp(dir=directory, prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(symbol, contents) + contents)
        with suppress(PermissionError):  # on Windows, while another process has its own entry open
            os.replace(draft, directory / symbol)
    finally:
        Path(draft).unlink(missing_ok=True)


def write(symbol: str, entry: CachedObject) -> None:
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
    """Returns the cache's folder and its state, as one line for the user."""
    try:
        directory = cache_directory()
        if not directory.exists():
            return f"{directory} (empty)"
        entries = len(_listed(directory))
        if not is_private(directory.stat()):
            return f"{directory} (not used: {_OPEN_TO_OTHERS})"
    except _TROUBLE as error:
        return f"none ({error})"
    return f"{directory} ({entries} entries)"
