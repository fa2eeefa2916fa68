"""The storage formats: where each puts the elements of a tensor. It works on CPU tensors.

A pickle of a `torch_npu.Format` names this module, so it must not move.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage


class Format(IntEnum):
    """The chip's storage formats, under its numbers. This is `torch_npu.Format`."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


class _Tiling(NamedTuple):
    """The order of a format's axes in memory.

    A capital in `stored` counts the blocks of an axis, and its small letter runs inside one.
    """

    family: Format
    stored: str
    c0: int | None = 16  # the block of the last stored axis; None if the dtype decides


_BLOCK = 16
_AXES = {Format.ND: "bmk", Format.NCHW: "nchw", Format.NCDHW: "ncdhw"}
_TILINGS = {
    Format.NC1HWC0: _Tiling(Format.NCHW, "nChwc"),
    Format.FRACTAL_Z: _Tiling(Format.NCHW, "ChwNnc"),
    Format.NDHWC: _Tiling(Format.NCDHW, "ndhwc"),
    Format.NDC1HWC0: _Tiling(Format.NCDHW, "ndChwc"),
    Format.FRACTAL_Z_3D: _Tiling(Format.NCDHW, "dChwNnc"),
    Format.FRACTAL_NZ: _Tiling(Format.ND, "bKMmk", None),
    **{Format[f"FRACTAL_NZ_C0_{c0}"]: _Tiling(Format.ND, "bKMmk", c0) for c0 in (2, 4, 8, 16, 32)},
}
_BASES = Format.ND, Format.NCHW, Format.NHWC, Format.NCDHW
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def known(acl_format: int) -> Format:
    if acl_format not in _TILINGS and acl_format not in _BASES:
        raise RuntimeError(f"acl_format is an unknown format type: {acl_format}")
    return Format(acl_format)


def family(format: Format) -> Format:
    """Returns the base format whose axes this one cuts into blocks."""
    return _TILINGS[format].family if format in _TILINGS else format


def default_format(rank: int) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(rank, Format.ND)


def for_rank(format: Format, rank: int) -> Format:
    """Returns the base format that a request for one gives at this rank."""
    if format is Format.NCDHW or (format is Format.ND and rank == 4):
        return default_format(rank)
    return Format.ND if format is Format.NCHW and rank != 4 else format


class StorageLayout(NamedTuple):
    """A format, and the dense tensor that it lays out: the base of every view of the storage."""

    format: Format
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    c0: int = 0  # only an internal format has one

    @staticmethod
    def of(base: Tensor) -> "StorageLayout":
        return StorageLayout(
            default_format(base.dim()), tuple(base.shape), base.stride(), base.itemsize
        )

    def cast(self, format: Format, c0: int | None = None) -> "StorageLayout":
        """Returns this layout in another format. `c0` counts only for FRACTAL_NZ."""
        if format not in _TILINGS:
            return self._replace(format=format, c0=0)
        tiling = _TILINGS[format]
        rank = len(self.shape)
        if tiling.family is Format.ND and rank < 2:
            return self.cast(Format.ND)
        if {Format.NCHW: rank > 4, Format.NCDHW: rank != 5}.get(tiling.family):
            raise RuntimeError(f"acl_format {format} cannot lay out the shape {self.shape}")
        return self._replace(
            format=format, c0=tiling.c0 or c0 or (32 if self.itemsize == 1 else 16)
        )

    @property
    def is_internal(self) -> bool:
        return self.c0 > 0

    @property
    def logical_bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def _axes(self) -> tuple[list[int], list[int], dict[str, int]]:
        """Returns the shape at the family's rank, that with padding, and its blocks' sizes."""
        tiling = _TILINGS[self.format]
        shape = list(self.shape)
        if tiling.family is Format.ND:
            shape = [math.prod(shape[:-2]), *shape[-2:]]
        elif len(shape) < 4:
            shape = [1, *shape, 1, 1, 1][:4]
        padded = []
        split: dict[str, int] = {}
        for axis, size in zip(_AXES[tiling.family], shape, strict=True):
            if axis.upper() in tiling.stored:
                block = self.c0 if axis == tiling.stored[-1] else _BLOCK
                size += -size % block
                split |= {axis.upper(): size // block, axis: block}
            else:
                split[axis] = size
            padded.append(size)
        return shape, padded, split

    def _words(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=_WORDS[self.itemsize], device="cpu").set_(storage)

    def blocked(self, logical: UntypedStorage) -> UntypedStorage:
        """Returns the bytes as the internal format has them, padded with zeros."""
        shape, padded, split = self._axes()
        stored = _TILINGS[self.format].stored
        base = self._words(logical).as_strided(self.shape, self.strides).reshape(shape)
        padding = [side for old, new in zip(shape, padded, strict=True) for side in (new - old, 0)]
        tiles = F.pad(base, padding[::-1]).reshape(list(split.values()))
        tiles = tiles.permute([list(split).index(axis) for axis in stored])
        return tiles.clone(memory_format=torch.contiguous_format).untyped_storage()

    def unblocked(self, storage: UntypedStorage) -> UntypedStorage:
        """Undoes `blocked`, into a new storage."""
        shape, padded, split = self._axes()
        stored = _TILINGS[self.format].stored
        words = self._words(storage)
        tiles = words.view([split[axis] for axis in stored])
        base = tiles.permute([stored.index(axis) for axis in split]).reshape(padded)
        logical = words.new_empty(math.prod(self.shape))
        values = base[tuple(map(slice, shape))].reshape(self.shape)
        logical.as_strided(self.shape, self.strides).copy_(values)
        return logical.untyped_storage()
