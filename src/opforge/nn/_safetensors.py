"""Gives safetensors files checksums, and aligns their tensors. Any reader can still open them.

A file is the length of a JSON header in eight bytes, the header, and then the tensors' bytes. Two
entries of the header's metadata are ours:

    opforge.checksums    JSON that gives each key the CRC-32 of its tensor's dtype, shape and bytes
    opforge.checkpoint   a CRC-32 of all shards' checksums, which shows that they belong together
"""

import json
import math
import mmap
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..spec.quantised import LINE_BYTES

_CHECKSUMS = "opforge.checksums"
_CHECKPOINT = "opforge.checkpoint"
_METADATA = "__metadata__"
_LENGTH_BYTES = 8

Stored = tuple[str, Sequence[int], Any]  # a dtype as the header names it, a shape, and a buffer


def _checksum(stored: Stored) -> int:
    dtype, shape, buffer = stored
    return zlib.crc32(buffer, zlib.crc32(json.dumps([dtype, [*shape]]).encode()))


def _checksums(tensors: Mapping[str, Stored]) -> dict[str, int]:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # zlib releases the GIL
        return dict(zip(tensors, threads.map(_checksum, tensors.values()), strict=True))


def _checkpoint(checksums: Sequence[dict[str, int]]) -> str:
    merged = sorted(pair for shard in checksums for pair in shard.items())
    return str(zlib.crc32(json.dumps(merged).encode()))


@contextmanager
def _mapped(path: Path) -> Iterator[tuple[dict[str, str], dict[str, Stored]]]:
    """Yields the metadata and the tensors of a file that is known to be whole."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        start = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES], "little")
        header = json.loads(contents[_LENGTH_BYTES:start])
        metadata = header.pop(_METADATA, {})
        tensors: dict[str, Stored] = {}
        for key, entry in header.items():
            first, stop = (start + offset for offset in entry["data_offsets"])
            tensors[key] = entry["dtype"], entry["shape"], memoryview(contents)[first:stop]
        try:
            yield metadata, tensors
        finally:
            for _, _, buffer in tensors.values():
                buffer.release()


def _write(path: Path, metadata: dict[str, str], tensors: dict[str, Stored]) -> None:
    """Writes a file in which each tensor that fills whole cache lines also begins at one.

    The format allows no gaps, so this is done by the tensors' order and by padding the header.
    """
    keys = sorted(tensors, key=lambda key: -math.gcd(len(tensors[key][2]), LINE_BYTES))
    header: dict[str, Any] = {_METADATA: metadata}
    offset = 0
    for key in keys:
        dtype, shape, buffer = tensors[key]
        bounds = offset, offset + len(buffer)
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": bounds}
        offset += len(buffer)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % LINE_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        file.writelines(tensors[key][2] for key in keys)


def add_checksums(shards: Sequence[Path]) -> None:
    """Rewrites the files of one checkpoint."""
    checksums = []
    for path in shards:
        with _mapped(path) as (_, tensors):
            checksums.append(_checksums(tensors))
    checkpoint = _checkpoint(checksums)
    for path, own in zip(shards, checksums, strict=True):
        draft = path.with_suffix(".draft")
        with _mapped(path) as (metadata, tensors):
            metadata |= {_CHECKSUMS: json.dumps(own), _CHECKPOINT: checkpoint}
            _write(draft, metadata, tensors)
        path.unlink()  # since ext4 writes a file to the disk before it may replace another
        draft.rename(path)


def _verified(path: str, listed: str, tensors: Mapping[str, Stored]) -> dict[str, int]:
    try:
        expected = dict(json.loads(listed))
    except (TypeError, ValueError):
        raise ValueError(f"{path} is damaged: its checksums cannot be read") from None
    if absent := expected.keys() - tensors.keys():
        raise ValueError(f'{path} is damaged: it lacks "{min(absent)}"')
    for key, checksum in _checksums(tensors).items():
        if checksum != expected.get(key):
            raise ValueError(f'{path} is damaged: "{key}" does not match its checksum')
    return expected


def verify(shards: Mapping[str, tuple[Mapping[str, str], Mapping[str, Stored]]]) -> bool:
    """Takes the metadata and the tensors of each path, and raises a `ValueError` for any damage.

    It returns False if no file has checksums, as when another tool has written them all.
    """
    checkpoints = {metadata.get(_CHECKPOINT) for metadata, _ in shards.values()}
    checksums = [
        _verified(path, metadata[_CHECKSUMS], tensors)
        for path, (metadata, tensors) in shards.items()
        if _CHECKSUMS in metadata
    ]
    if not checksums and checkpoints <= {None}:
        return False
    if checkpoints != {_checkpoint(checksums)}:
        raise ValueError(
            f"the checkpoint in {Path(min(shards)).parent} is damaged: a shard is missing, or its"
            " files were not saved together"
        )
    return True
