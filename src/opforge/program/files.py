"""A program as a JSON file.

    {"format": "opforge program", "version": 1, "sha256": ..., "program": {field: value, ...}}

A tuple is an array. Any other value that JSON lacks is an object with one key, which is its type.
Loading builds only the types that are listed here, and finds operators by name, so it runs no code
from the file. The checksum finds damage, but a program tells kernels which memory to touch, so run
only those whose authors you trust.

A change to a stored record, or to what a step's operator takes, needs a new version.
"""

import base64
import hashlib
import json
import math
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..dispatch.operators import OPERATORS
from ..runtime.plans import Layout
from ..spec.convolution import Convolution, Window
from ..spec.formulas import Formula, Term
from .expressions import SizeExpression
from .programs import Program
from .records import (
    FORMULA,
    Alias,
    BufferView,
    Guard,
    Held,
    Measure,
    Step,
    Symbol,
    TorchCall,
    torch_operator,
)
from .strided import bytes_of, is_ordinary

VERSION = 1
_FORMAT = "opforge program"
# The keys are in files, so they stay as they are even if a class is renamed.
_RECORDS: dict[str, Any] = {
    "view": BufferView,
    "held": Held,
    "alias": Alias,
    "step": Step,
    "call": TorchCall,
    "symbol": Symbol,
    "measure": Measure,
    "guard": Guard,
    "formula": Formula,
    "term": Term,
    "layout": Layout,
    "convolution": Convolution,
    "window": Window,
}
_TAGS = {record: tag for tag, record in _RECORDS.items()}
_TORCH_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.layout, torch.memory_format)
}


class ProgramFileError(ValueError):
    """A program cannot be saved, or a file holds none that this release can run."""


def _tagged(value: Any) -> tuple[str, Any]:
    """Returns the tag of a value that JSON lacks, and the parts from which it can be rebuilt."""
    kind = type(value)
    if kind in _TAGS:
        return _TAGS[kind], value
    if kind is list:
        return "list", value
    if kind is dict:
        return "dict", value.items()
    if kind is SizeExpression:
        return "size", [value.function, *value.operands]
    if kind in (float, complex, torch.device):
        return kind.__name__, [str(value)]
    if kind in (torch.dtype, torch.layout, torch.memory_format):
        return "torch", [str(value)]
    if kind in (Tensor, torch.nn.Parameter) and is_ordinary(value):
        return "tensor", [Layout.of(value), base64.b64encode(bytes_of(value)).decode()]
    name = getattr(value, "__name__", kind.__name__)
    raise ProgramFileError(f"cannot save a program that holds `{name}`, which is not plain data")


def _encoded(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is tuple:
        return list(map(_encoded, value))
    tag, parts = _tagged(value)
    return {tag: list(map(_encoded, parts))}


def _tensor(layout: Layout, text: str) -> Tensor:
    shape, strides, dtype = layout
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if data := bytearray(base64.b64decode(text)):
        values = torch.frombuffer(data, dtype=dtype).view(shape)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        tensor[distinct].copy_(values[distinct])
    return tensor


_BUILDERS: dict[str, Callable[..., Any]] = _RECORDS | {
    "list": lambda *parts: list(parts),
    "dict": lambda *items: dict(items),
    "size": SizeExpression,
    "float": float,
    "complex": complex,
    "device": torch.device,
    "torch": _TORCH_CONSTANTS.__getitem__,
    "tensor": _tensor,
}


def _decoded(value: Any) -> Any:
    if type(value) is list:
        return tuple(map(_decoded, value))
    if type(value) is not dict:
        return value
    ((tag, parts),) = value.items()
    return _BUILDERS[tag](*map(_decoded, parts))


def _checksum(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def encoded(program: Program) -> dict[str, Any]:
    """Returns a program as data for JSON."""
    return {field.name: _encoded(getattr(program, field.name)) for field in fields(program)}


def decoded(contents: dict[str, Any]) -> Program:
    return Program(**{name: _decoded(value) for name, value in contents.items()})


def save(program: Program, path: str | os.PathLike[str]) -> None:
    """Writes a program to a file. Until it is complete, readers see the file that was there."""
    if type(program) is not Program:
        raise TypeError(f"program must be a Program, but got {type(program).__name__}")
    contents = encoded(program)
    header = {"format": _FORMAT, "version": VERSION, "sha256": _checksum(contents)}
    unfinished = Path(f"{os.fspath(path)}.{os.urandom(8).hex()}")
    try:
        unfinished.write_text(json.dumps(header | {"program": contents}) + "\n", "ascii")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _is_known(work: Step | TorchCall) -> bool:
    if work.undo and not _is_known(work.undo):
        return False
    if isinstance(work, TorchCall):
        return torch_operator(str(work.operator)) is not None
    declared = OPERATORS.get(work.operator)
    return declared.has_body if declared else work.operator == FORMULA


def _parsed(data: bytes) -> Program:
    document = json.loads(data)
    if type(document) is not dict or document.get("format") != _FORMAT:
        raise ProgramFileError("it is not an opforge program")
    if (version := document["version"]) > VERSION:
        raise ProgramFileError(
            f"it has version {version} of the format, and this opforge reads up to version"
            f" {VERSION}; upgrade opforge, or compile the program again"
        )
    contents = document["program"]
    if _checksum(contents) != document["sha256"]:
        raise ProgramFileError("it is damaged, since its checksum does not match")
    program = decoded(contents)
    if unknown := sorted({str(work.operator) for work in program.work if not _is_known(work)}):
        raise ProgramFileError(f"it needs {', '.join(unknown)}, which this process has not defined")
    return program


def load(path: str | os.PathLike[str]) -> Program:
    """Reads a program from a file."""
    data = Path(path).read_bytes()
    try:
        return _parsed(data)
    except ProgramFileError as error:
        raise ProgramFileError(f"cannot load {path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ProgramFileError(f"cannot load {path}: it is damaged ({error!r})") from error
