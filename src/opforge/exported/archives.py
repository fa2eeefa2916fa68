"""Reads the archive that `torch.export.save` writes, and checks each member's CRC-32.

`torch.export.load` would take seconds, and needs the classes that the model's results have.
"""

import ctypes
import hashlib
import io
import json
import pickle
import zipfile
from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from ..nn._quantised import check_version, unpickled
from . import schema

_DESCRIPTION = "models/model.json"
_EXAMPLES = "data/sample_inputs/model.pt"
_PAYLOADS = {
    "data/weights/": "model_weights_config.json",
    "data/constants/": "model_constants_config.json",
}
_PARTS_OF_A_TENSOR = "torch._utils._rebuild_tensor_v2", "collections.OrderedDict", "torch.Size"
_CHUNK_BYTES = 1 << 18  # which is still cached when it is copied


class Archive(NamedTuple):
    description: dict[str, Any]  # the graph, its signature and its ranges
    tensors: dict[str, Tensor]  # the parameters, buffers and constants; of quantised ones the bytes
    quantised: dict[str, Any]  # for each of those, what makes a weight of its bytes again
    digest: str  # of all but the tensors' values
    examples: bytes  # the pickled example inputs


def _read_bytes(archive: zipfile.ZipFile, member: str) -> Tensor:
    size = archive.getinfo(member).file_size
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    with archive.open(member) as file:
        for first in range(0, size, _CHUNK_BYTES):
            chunk = file.read(_CHUNK_BYTES)
            ctypes.memmove(data.data_ptr() + first, chunk, len(chunk))
    return data


def _bytes_and_facts(version: int, packed: Tensor, facts: Any, _: bool) -> tuple[Tensor, Any]:
    """Stands in for `unpickled`, as the first call on a tensor subclass has torch import SymPy."""
    check_version(version)
    return packed, facts


class _Unpickler(pickle.Unpickler):
    """Rebuilds a quantised weight, and refuses to run any other code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (unpickled.__module__, unpickled.__name__):
            return _bytes_and_facts
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or f"{module}.{name}" in _PARTS_OF_A_TENSOR:
            return super().find_class(module, name)
        raise schema.Unsupported("it has a weight of a tensor subclass that is not opforge's")


def _restricted_load(data: bytes) -> Any:
    restricted = SimpleNamespace(Unpickler=_Unpickler, __name__=__name__)
    return torch.load(io.BytesIO(data), pickle_module=restricted, weights_only=False)


def _unpickle(archive: zipfile.ZipFile, member: str) -> tuple[Tensor, Any]:
    return _restricted_load(archive.read(member))


def example_inputs(archive: Archive) -> Any:
    """Returns the positional and the named examples, or None if other code would have to run."""
    with suppress(schema.Unsupported):
        return _restricted_load(archive.examples) if archive.examples else None
    return None


def _view(data: Tensor, meta: dict[str, Any]) -> Tensor:
    dtype = schema.DTYPES[meta["dtype"]]
    shape = schema.examples(meta["sizes"])
    if 0 in shape:
        return data.new_empty(shape, dtype=dtype)
    strides = schema.examples(meta["strides"])
    return data.view(dtype).as_strided(shape, strides, meta["storage_offset"]["as_int"])


def _read_payloads(archive: zipfile.ZipFile, root: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    read_bytes = cache(partial(_read_bytes, archive))  # tied weights share a member
    unpickle = cache(partial(_unpickle, archive))
    tensors = {}
    quantised = {}
    for folder, index in _PAYLOADS.items():
        for name, payload in json.loads(archive.read(root + folder + index))["config"].items():
            member = root + folder + payload["path_name"]
            if not (meta := payload["tensor_meta"]):
                raise schema.Unsupported(f"{name} is an object, and not a tensor")
            schema.check_on_cpu(name, meta)
            if not payload["use_pickle"]:
                tensors[name] = _view(read_bytes(member), meta)
            else:
                tensors[name], quantised[name] = unpickle(member)
    return tensors, quantised


def read(file: IO[bytes]) -> Archive:
    with zipfile.ZipFile(file) as archive, torch.inference_mode(False):
        members = archive.namelist()
        root = members[0].partition("/")[0] + "/"
        if root + _DESCRIPTION not in members:
            raise schema.Unsupported("it is truncated, or has no program from torch.export.save")
        text = archive.read(root + _DESCRIPTION)
        description = json.loads(text)
        if (version := description["schema_version"]["major"]) != schema.MAJOR_VERSION:
            raise schema.Unsupported(
                f"it has version {version} of PyTorch's schema, and this opforge reads version"
                f" {schema.MAJOR_VERSION}"
            )
        tensors, quantised = _read_payloads(archive, root)
        examples = archive.read(root + _EXAMPLES)
    # The first tensor that has each storage stands for it.
    owners = {x.untyped_storage().data_ptr(): name for name, x in reversed(tensors.items())}
    layouts = [
        (name, x.dtype, x.shape, x.stride(), owners[x.untyped_storage().data_ptr()])
        for name, x in tensors.items()
    ]
    digest = hashlib.sha256(text + repr((layouts, quantised)).encode()).hexdigest()
    return Archive(description, tensors, quantised, digest, examples)
