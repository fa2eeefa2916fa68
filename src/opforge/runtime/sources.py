"""A digest of the source that kernels and programs are made from, for the keys of their cache.

`import opforge` imports this, so that it can tell whether the files are still those that Python
loaded. After an upgrade under a running process they are not, and must not name its kernels.
"""

import hashlib
import os
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

_PACKAGE = os.path.dirname(os.path.dirname(__file__))

# The CPU back end may not import these, so editing them need not compile its kernels again.
OUT_OF_REACH = {
    *("aten", "bench", "cli", "compile", "dispatch", "exported", "hf"),
    *("nn", "npu", "ops", "program", "replay", "testing", "tune"),
}


class _Sources:
    """The package's files as they were when it was imported, without some of its folders."""

    def __init__(self, skipped: Collection[str] = ()) -> None:
        self._skipped = skipped
        self.stamps = self._present_stamps()

    def _files(self, folder: str) -> Iterator[os.DirEntry[str]]:
        for entry in list(os.scandir(folder)):
            if entry.name.endswith((".py", ".pyc")):  # some installs have only the second kind
                yield entry
            elif entry.name == "__pycache__" or (
                folder == _PACKAGE and entry.name in self._skipped
            ):
                continue
            elif entry.is_dir():
                yield from self._files(entry.path)

    def _present_stamps(self) -> dict[str, tuple[int, int, int]]:
        """Returns each source file's size and times. It finds none in a zip archive, for one."""
        try:
            found = {entry.path: entry.stat() for entry in self._files(_PACKAGE)}
        except OSError:
            return {}
        return {
            path: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in found.items()
        }

    @cached_property
    def _digest(self) -> str | None:
        digest = hashlib.sha256()
        try:
            for path in sorted(self.stamps):
                digest.update(os.fsencode(path.removeprefix(_PACKAGE)) + b"\0")
                digest.update(Path(path).read_bytes() + b"\0")
        except OSError:
            return None
        return digest.hexdigest()

    def digest(self) -> str | None:
        digest = self._digest  # first, so that the comparison also covers the time of reading
        return digest if self.stamps and self._present_stamps() == self.stamps else None


_kernel_sources = _Sources(OUT_OF_REACH)
_all_sources = _Sources()


def digest_for(module_file: str | None) -> str | None:
    """Returns a digest of all the source that a kernel can reach, or None if that is uncertain."""
    return _kernel_sources.digest() if module_file in _kernel_sources.stamps else None


def digest_of_package() -> str | None:
    return _all_sources.digest()
