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

# Ranks see different numbers of rows, and gradients are summed.
whole, norm = torch.randn(5, 3, 4, requires_grad=True), nn.BatchNorm1d(3)
synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(norm)).npu()
rows = slice(2) if rank else slice(2, 5)
own = whole[rows].detach().npu().requires_grad_()
norm(whole).exp().sum().backward()
synced(own).exp().sum().backward()
for each in synced.parameters():
    dist.all_reduce(each.grad)
torch.testing.assert_close(
    [own.grad, synced.running_var, synced.running_mean, synced.weight.grad, synced.bias.grad],
    [whole.grad[rows], norm.running_var, norm.running_mean, norm.weight.grad, norm.bias.grad],
    check_device=False,
)

left, right = torch.randn(2, 4, 5), torch.randn(2, 5, 3)
alone = [dist.new_group([each]) for each in range(2)][rank]
hcom, lone = (
    it._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    for it in (dist.group.WORLD, alone)
)
operands = left[rank].npu(), right[rank].npu()
torch.testing.assert_close(
    [
        torch.ops.npu.npu_mm_reduce_scatter_base(*operands, hcom, 2),
        *torch.ops.npu.npu_all_gather_base_mm(*operands, hcom, 2),
        torch.ops.npu.npu_mm_reduce_scatter_base(*operands, lone, 1),
    ],
    [
        (left @ right).sum(0).chunk(2)[rank],
        (left @ right[rank]).flatten(0, 1),
        left.flatten(0, 1),
        (left @ right)[rank],
    ],
    check_device=False,
)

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
