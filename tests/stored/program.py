"""Wrote `program-v1/`. Never write it again: a new version of the format gets a new folder.

PYTHONPATH=tests/compile:tests python tests/stored/program.py FOLDER
"""

import copy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F


def function(images, filters, weight, cache, positions):
    """Has every kind of record: it convolves, pools, attends, writes, and calls PyTorch."""
    pooled = F.max_pool2d(F.conv2d(images, filters, padding=1).relu(), 2)
    x = F.gelu(pooled.mean((2, 3)) @ weight) * torch.tensor([0.5, -0.0] * 8)
    x = weight[0] * (x * (x.pow(2.0).mean(-1, keepdim=True) + 1e-6).rsqrt())
    cache[positions] = x
    cache[0] = x.masked_fill(x > 9, -torch.inf).amax(0)
    heads = cache[None, None]
    attended = F.scaled_dot_product_attention(x[None, None], heads, heads)
    return attended, x.cumsum(0, dtype=torch.float64)[1:], x.size(0) // 2


def inputs(batch):
    shapes = (batch, 4, 6, 6), (16, 4, 3, 3), (16, 16), (20, 16)
    return [*(torch.randn(shape) / 2 for shape in shapes), torch.randperm(20)[:batch]]


def main(folder):
    from compiled import compiled, watched

    from opforge.program import files

    run = compiled(function)
    calls = []
    for batch in 3, 5, 9:
        given = inputs(batch)
        for tensor in given[0], given[-1]:
            torch._dynamo.mark_dynamic(tensor, 0)
        original = copy.deepcopy(given)
        with watched() as ran:
            run(*given)
        for tensor, values in zip(given, original, strict=True):
            tensor.copy_(values)
        plain = [value if type(value) is int else value.clone() for value in ran.inputs[0]]
        calls.append((plain, function(*original), original[3]))
    folder.mkdir()
    files.save(ran.programs[0], folder / "program.json")
    torch.save(calls[1:], folder / "calls.pt")
    print(ran.programs[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
