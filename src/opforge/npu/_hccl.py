"""The `hccl` back end of `torch.distributed`, on gloo. Collectives cross like other operators."""

from datetime import timedelta

import torch.distributed as dist


def register() -> None:
    if not (dist.is_available() and dist.is_gloo_available()):
        return

    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> object:
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    # The CPU is listed because that is where the tensors are by the time gloo sees them.
    dist.Backend.register_backend("hccl", create, devices=["npu", "cpu"])
    vars(dist)["is_hccl_available"] = lambda: True
