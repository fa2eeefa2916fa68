"""Importing this sends a program that was written for CUDA to the npu."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.device_mesh

from opforge.npu import _placement
from opforge.npu._settings import redirected

from .. import npu


def _forward(source: Any, target: Any) -> None:
    for name in source.__all__:
        if isinstance(value := getattr(source, name), type(npu)):
            if hasattr(target, name):
                _forward(value, getattr(target, name))
        elif hasattr(target, name):
            setattr(target, name, value)


def _as_hccl(value: Any) -> Any:
    if isinstance(value, str) and "nccl" in value.lower().replace(":", ",").split(","):
        return "hccl"
    return redirected(value)


_placement.take_over_cuda()
_forward(npu, torch.cuda)
for _owner, _names in (torch.Tensor, ("cuda", "is_cuda")), (torch.nn.Module, ("cuda",)):
    for _name in _names:
        _ours = getattr(_owner, _name.replace("cuda", "npu"))
        setattr(_owner, _name, _placement.rewriting(_ours) if callable(_ours) else _ours)
if dist.is_available():
    for _name in "init_process_group", "new_group", "is_backend_available":
        setattr(dist, _name, _placement.rewriting(getattr(dist, _name), _as_hccl))
    vars(dist)["is_nccl_available"] = dist.is_gloo_available
    vars(dist.device_mesh)["init_device_mesh"] = _placement.rewriting(
        dist.device_mesh.init_device_mesh
    )

warnings.warn(
    "transfer_to_npu: torch.cuda, .cuda(), CUDA devices and nccl now mean the npu and hccl",
    RuntimeWarning,
    stacklevel=1,
)
