"""The `hccl` back end of `torch.distributed`, on gloo. Collectives cross like other operators."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import _internals


def _name_of(backend: Any, rank: int, init_comm: bool = True) -> str:
    """The name by which the fused operators find a back end's group."""
    return next(
        name
        for name, group in _internals.process_groups().items()
        if _internals.backend_of(group) == backend
    )


def group_named(name: str) -> Any:
    return _internals.process_groups().get(name)


def register() -> None:
    if not (dist.is_available() and dist.is_gloo_available()):
        return

    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> object:
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    # The CPU is listed because that is where the tensors are by the time gloo sees them.
    dist.Backend.register_backend("hccl", create, devices=["npu", "cpu"])
    vars(dist)["is_hccl_available"] = lambda: True
    dist.ProcessGroupGloo.get_hccl_comm_name = _name_of  # type: ignore[attr-defined]
