"""Run under torchrun. It never imports torch_npu, which comes with torch as the real one does."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

rank = int(os.environ["LOCAL_RANK"])
torch.npu.set_device(rank)
dist.init_process_group("hccl")
torch.manual_seed(0)
start = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 3))
batches = torch.randn(3, 2, 4, 5)  # steps, ranks, rows, features


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


expected = trained(copy.deepcopy(start), batches)
for name, wrap in {
    "DDP": lambda model: nn.parallel.DistributedDataParallel(model, [rank]),
    "DDP with unused parameters": lambda model: nn.parallel.DistributedDataParallel(
        model, find_unused_parameters=True, gradient_as_bucket_view=True
    ),
    "FSDP2": fully_shard,
}.items():
    found = trained(wrap(copy.deepcopy(start).npu()), batches[:, rank].npu())
    found = [each.full_tensor() if name == "FSDP2" else each for each in found]
    assert {each.device for each in found} == {torch.device("npu", rank)}
    torch.testing.assert_close(found, expected, check_device=False)
    print(f"{name} matches on rank {rank}", flush=True)

for format in 2, 29:
    own = torch.ops.npu.npu_format_cast(torch.full((2, 3), rank + 1.0).npu(), format)
    gathered = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(gathered, own)
    assert [each.sum().item() for each in gathered] == [6, 12]
    dist.all_reduce(own, async_op=True).wait()
    assert own.tolist() == [[3] * 3] * 2 and torch.ops.npu.get_npu_format(own) == format
    if rank:
        dist.recv(own, 0)
    else:
        dist.send(own.neg_(), 1)
    assert own.sum().item() == -18
dist.all_gather_object(names := [None, None], f"rank {rank}")
assert names == ["rank 0", "rank 1"]
dist.barrier()
dist.destroy_process_group()
