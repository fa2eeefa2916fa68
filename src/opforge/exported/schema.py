"""The numbers by which the JSON of `torch.export` names PyTorch's constants."""

from typing import Any

import torch

MAJOR_VERSION = 8  # of the schema, whose minor versions only add to it

_DTYPE_NAMES = {
    1: "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128"
    " bool bfloat16",
    28: "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    " uint32 uint64",
}
DTYPES = {
    number: getattr(torch, name)
    for first, names in _DTYPE_NAMES.items()
    for number, name in enumerate(names.split(), first)
}
LAYOUTS = {
    1: torch.sparse_coo,
    2: torch.sparse_csr,
    3: torch.sparse_csc,
    4: torch.sparse_bsr,
    5: torch.sparse_bsc,
    7: torch.strided,
}
MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}


class Unsupported(Exception):
    """The program is sound, but has something that we cannot run."""


def tagged(union: dict[str, Any]) -> tuple[str, Any]:
    """Returns the one field that a union has set, and its value."""
    ((tag, value),) = union.items()
    return tag, value


def examples(sizes: list[dict[str, Any]]) -> list[int]:
    """Returns what some sizes were for the example inputs, and 0 for any that depend on data."""
    return [
        size["as_int"] if "as_int" in size else (size["as_expr"]["hint"] or {}).get("as_int", 0)
        for size in sizes
    ]


def check_on_cpu(name: str, tensor: dict[str, Any]) -> None:
    device = tensor["device"]["type"]
    if device != "cpu":
        raise Unsupported(f"{name} was exported on the device {device}, and not on the CPU")
    if LAYOUTS.get(tensor["layout"]) is not torch.strided:
        raise Unsupported(f"{name} is a sparse tensor")
