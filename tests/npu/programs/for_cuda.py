"""A program for CUDA, with the one line that Huawei tells its users to add."""

import io
import sys

import torch
import torch.distributed as dist
from torch_npu.contrib import transfer_to_npu  # noqa: F401

assert torch.cuda.is_available() and torch.cuda.device_count() == 2
x = torch.ones(2, 2)
torch.save(x, file := io.BytesIO())
with torch.device("cuda:1"):
    by_default = torch.ones(1)
for index, tensor in [
    (0, x.cuda()),
    (1, x.cuda("cuda:1")),
    (1, x.to(1)),
    (1, by_default),
    (1, x.to(torch.device("cuda", 1))),
    (0, x.new_zeros(2, device="cuda")),
    (0, torch.tensor([1], device="cuda")),
    (1, torch.randn_like(x, device="cuda:1")),
    (0, torch.randint(5, [2], device="cuda", generator=torch.Generator("cuda"))),
    (0, torch.cuda.FloatTensor([1])),
    (0, torch.nn.Linear(1, 1).cuda().weight),
    (1, torch.nn.Linear(1, 1).to("cuda:1").weight),
    (0, torch.nn.Linear(1, 1, device="meta").to_empty(device="cuda").weight),
    (1, torch.load(io.BytesIO(file.getvalue()), "cuda:1")),
]:
    assert tensor.is_cuda and tensor.device == torch.device("npu", index)

for autocast in torch.autocast("cuda"), torch.cuda.amp.autocast():
    with autocast:
        assert (x.cuda() @ x.cuda()).dtype is torch.float16
assert torch.amp.GradScaler("cuda").scale(x.cuda()).max() == 65536
torch.cuda.random.manual_seed(5)
assert torch.npu.initial_seed() == 5 and torch.cuda.memory_allocated("cuda:1") > 0


@getattr(torch.jit, "script", lambda function: function)  # torch 2.16 has none
def scripted(x: torch.Tensor) -> torch.Tensor:
    return x + torch.ones_like(x) + torch.ones(2, device=x.device)


assert scripted(x.cuda()).tolist() == [[3, 3], [3, 3]]
dist.init_process_group("nccl", f"file://{sys.argv[1]}", rank=0, world_size=1)
dist.all_reduce(x.cuda())
print("back end:", dist.get_backend())
dist.destroy_process_group()
