"""What the operating system tells about the process's pages, and can be told about them."""

import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

_HUGE_PAGE = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # see mallopt(3)
_ENTRY_BYTES = 8  # for each page, in Linux's pagemap
# The top three bits of an entry say that its page is present, swapped out, and a file's.
_IS_RESIDENT_FILE_PAGE = bytes(flags >> 5 == 0b101 for flags in range(256))

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _advise(storage: torch.UntypedStorage, advice: str) -> None:
    """Calls `madvise` on the whole pages only, since the allocator and others share the rest."""
    if sys.platform == "linux" and hasattr(mmap, advice):
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        length = max(storage.nbytes() - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(storage.data_ptr() + skipped, length, getattr(mmap, advice))


def advise_huge_pages(storage: torch.UntypedStorage) -> None:
    """Makes first touch 512 times rarer, where the system grants huge pages on request."""
    if storage.nbytes() >= 2 * _HUGE_PAGE:
        _advise(storage, "MADV_HUGEPAGE")


def discard_pages(storage: torch.UntypedStorage) -> None:
    """Gives a storage's pages back, and so loses its contents.

    Freeing is not enough, since glibc keeps blocks of up to 32 MB resident.
    """
    _advise(storage, "MADV_DONTNEED")


def keep_freed_pages() -> None:
    """Makes glibc reuse freed blocks of up to 32 MB from now on, as it does only at times."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in (_M_TRIM_THRESHOLD, 1 << 30), (_M_MMAP_THRESHOLD, 32 << 20):
            ctypes.CDLL(None).mallopt(option, size)


class FileMapping(NamedTuple):
    addresses: range
    path: str


@lru_cache(4096)  # since a model is loaded with one search of all the lines for each weight
def _file_mapping(line: bytes) -> FileMapping | None:
    bounds, _, _, _, inode, *path = line.split(maxsplit=5)
    addresses = range(*(int(bound, 16) for bound in bounds.split(b"-")))
    return None if inode == b"0" else FileMapping(addresses, os.fsdecode(b"".join(path)))


def file_mappings() -> Iterator[FileMapping]:
    """Returns the files that the process has mapped, where the system lists them."""
    maps = Path("/proc/self/maps")
    lines = maps.read_bytes().splitlines() if maps.exists() else []
    return filter(None, map(_file_mapping, lines))


def _unchanged_runs(addresses: range) -> Iterator[range]:
    """Yields the runs of resident pages that no write has copied from the file."""
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        file.seek(addresses.start // mmap.PAGESIZE * _ENTRY_BYTES)
        entries = file.read(len(addresses) // mmap.PAGESIZE * _ENTRY_BYTES)
    flags = entries[_ENTRY_BYTES - 1 if sys.byteorder == "little" else 0 :: _ENTRY_BYTES]
    marks = flags.translate(_IS_RESIDENT_FILE_PAGE) + b"\0"
    stop = 0
    while (first := marks.find(1, stop)) >= 0:
        stop = marks.find(0, first)
        yield addresses[first * mmap.PAGESIZE : stop * mmap.PAGESIZE]


def evict_files(is_chosen: Callable[[FileMapping], bool]) -> None:
    """Takes some mapped files' pages out of the process, to which they return if they are read.

    A checkpoint stays mapped while any of its tensors lives, with every page that was ever read.
    Pages that have been written are kept, but no other thread may be writing to these mappings.
    `MADV_PAGEOUT` would allow that, but it passes over pages that another process maps too, and
    drops the others from the system's cache.
    """
    if sys.platform != "linux":
        return
    with suppress(OSError):
        for mapping in filter(is_chosen, file_mappings()):
            for run in _unchanged_runs(mapping.addresses):
                _madvise(run.start, len(run), mmap.MADV_DONTNEED)


def return_to_system() -> None:
    """Gives back the pages of all that has been freed, which glibc would keep resident."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def resident_bytes() -> int:
    """Returns the process's size in physical memory. Raises OSError if the system does not say."""
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS; [2] is WorkingSetSize
        own_process = ctypes.c_void_p(-1)
        size = ctypes.sizeof(counters)
        if not ctypes.windll.kernel32.K32GetProcessMemoryInfo(own_process, counters, size):
            raise ctypes.WinError()
        return counters[2]
    if sys.platform == "darwin":
        usage = (ctypes.c_uint64 * 12)()  # rusage_info_v0; [8] is ri_resident_size
        if ctypes.CDLL(None).proc_pid_rusage(os.getpid(), 0, usage):
            raise OSError("proc_pid_rusage failed")
        return usage[8]
    sizes = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(sizes, 128).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(sizes)
