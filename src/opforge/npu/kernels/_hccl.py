"""The `hccl` back end of `torch.distributed`, on gloo. Collectives cross like other operators."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..bindings import _internals


def _flattened(stock: Callable[..., Any], out: Tensor, input: Tensor, *others: Any) -> Any:
    """Flattens both tensors, as gloo cuts along the first axis and the chip takes any shape."""
    if not (out.is_contiguous() and input.is_contiguous()):
        return stock(out, input, *others)
    return out, stock(out.view(-1), input.view(-1), *others)[1]


ON_HOST = dict.fromkeys(["c10d::_allgather_base_", "c10d::_reduce_scatter_base_"], _flattened)


def _name_of(backend: Any, rank: int, init_comm: bool = True) -> str:
    """Returns the name by which the fused operators find a back end's group."""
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
