"""Object code on disk. Any trouble with the cache costs a compilation and nothing else.

An entry is the SHA-256 of its name and its contents, then a line with the symbols that it
calls, then the object file. Entries are disposable: the name changes with anything they rest on.
"""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CHECKSUM_BYTES = 32


class Entry(NamedTuple):
    code: bytes
    callees: list[str]


def cache_directory() -> Path:
    if chosen := os.environ.get("OPFORGE_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("opforge")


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
    path = cache_directory() / symbol
    with suppress(OSError):
        if is_private(path.parent) and is_private(path):
            stored = path.read_bytes()
            checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if checksum == _checksum(symbol, contents):
                callees, _, code = contents.partition(b"\n")
                return Entry(code, callees.decode().split())
    return None


def write(symbol: str, entry: Entry) -> None:
    directory = cache_directory()
    contents = " ".join(entry.callees).encode() + b"\n" + entry.code
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(directory):
            return
        # Renaming is atomic, so readers and racing writers see a whole entry or none.
        descriptor, draft = tempfile.mkstemp(dir=directory, prefix=".")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(symbol, contents) + contents)
            os.replace(draft, directory / symbol)
        finally:
            Path(draft).unlink(missing_ok=True)


def describe_cache() -> str:
    directory = cache_directory()
    if not directory.is_dir():
        return f"{directory} (empty)"
    if not is_private(directory):
        return f"{directory} (not used: others can write to it)"
    return f"{directory} ({len(list(directory.glob('[!.]*')))} entries)"
