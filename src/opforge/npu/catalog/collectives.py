"""A product together with a collective."""

from typing import Annotated, Any

import torch.distributed as dist
from torch import Tensor

from ...dispatch import checks as check
from ...ops.gemm._grouped import multiply
from ..kernels import _hccl
from .declaring import FLOAT, device_operator, require
from .products import even_ends


def _group(hcom: str, world_size: int) -> Any:
    group = _hccl.group_named(hcom)
    require(group is not None, "hcom", "come from get_hccl_comm_name", hcom)
    size = group.size()
    require(size == world_size, "world_size", f"be that of the group, {size}", world_size)
    return group


@device_operator(
    """npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *,
    str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None,
    int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor""",
    ignored="comm_turn comm_mode",
)
def mm_reduce_scatter(
    self: Annotated[Tensor, FLOAT, "M K"],
    x2: Annotated[Tensor, FLOAT, "K N"],
    hcom: str,
    world_size: int,
) -> Tensor:
    """Sums `self @ x2` over the ranks, and gives each its run of the rows."""
    group = _group(hcom, world_size)
    check.alike(self=self, x2=x2)
    require(
        len(self) % world_size == 0, "self", f"have rows that {world_size} ranks can share", self
    )
    sums = multiply(self, x2[None], even_ends(self), widens=True)
    own = sums.new_empty(len(self) // world_size, x2.shape[1])
    if check.has_values(self):
        dist.reduce_scatter(own, list(sums.view(world_size, *own.shape)), group=group)
    return own.to(self.dtype)


@device_operator(
    """npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *,
    Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0,
    bool gather_output=True, int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None)
    -> (Tensor, Tensor)""",
    ignored="gather_output comm_turn comm_mode",
)
def all_gather_mm(
    self: Annotated[Tensor, FLOAT, "M K"],
    x2: Annotated[Tensor, FLOAT, "K N"],
    hcom: str,
    world_size: int,
) -> tuple[Tensor, Tensor]:
    """Joins the ranks' rows of `self`, and returns their product with `x2` and then those rows."""
    group = _group(hcom, world_size)
    check.alike(self=self, x2=x2)
    parts = self.new_empty(world_size, *self.shape)
    if check.has_values(self):
        dist.all_gather(list(parts), self.contiguous(), group)
    return multiply(joined := parts.flatten(0, 1), x2[None], even_ends(joined)), joined
