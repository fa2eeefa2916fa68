"""Trains a small Llama written for an Ascend chip, beside its twin in plain PyTorch on the CPU.

opforge run --npu examples/llama.py

Nothing here is about opforge: the command supplies `torch_npu` and the device.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor, nn

WIDTH, HEADS, KEY_HEADS, HIDDEN, LAYERS = 128, 4, 2, 352, 2
HEAD_WIDTH, VOCABULARY, EPSILON = WIDTH // HEADS, 256, 1e-6
BATCH, LENGTH = 8, 128
TOLERANCE = 1e-3  # of the loss, in float32


class Fused:
    """Attention's tensors are (batch, length, heads, head width)."""

    def __init__(self) -> None:
        # The chip takes a causal mask in this one size, whatever the length. True hides.
        self.causal_mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()

    def add_and_norm(self, x: Tensor, update: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        normed, _, x = torch_npu.npu_add_rms_norm(x, update, gain, EPSILON)
        return x, normed

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch_npu.npu_rotary_mul(x, cos, sin)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options = {"atten_mask": self.causal_mask, "sparse_mode": 3, "scale": HEAD_WIDTH**-0.5}
        return torch_npu.npu_fusion_attention(query, key, value, HEADS, "BSND", **options)[0]

    def gate(self, x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch_npu.npu_cross_entropy_loss(logits, targets)[0]


class Plain:
    def add_and_norm(self, x: Tensor, update: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        x = x + update
        return x, x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * gain

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def attend(self, *tensors: Tensor) -> Tensor:
        heads = (each.transpose(1, 2) for each in tensors)
        return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )

    def gate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_gain, self.mlp_gain = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))
        self.project = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, ops, x: Tensor, update: Tensor, *angles: Tensor) -> tuple[Tensor, Tensor]:
        """Each update is added to `x` by the norm that comes after it."""
        x, normed = ops.add_and_norm(x, update, self.attention_gain)
        heads = self.project(normed).unflatten(2, (-1, HEAD_WIDTH))
        query, key, value = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 2)
        seen = ops.attend(ops.rotate(query, *angles), ops.rotate(key, *angles), value)
        x, normed = ops.add_and_norm(x, self.mix(seen.flatten(2)), self.mlp_gain)
        return x, self.down(ops.gate(self.up(normed)))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.predict = nn.Linear(WIDTH, VOCABULARY, bias=False)
        rates = 10_000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        angles = torch.outer(torch.arange(LENGTH), rates).repeat(1, 2)[None, :, None]
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, ops, tokens: Tensor) -> Tensor:
        x = self.embed(tokens[:, :-1])
        update = torch.zeros_like(x)
        for block in self.blocks:
            x, update = block(ops, x, update, self.cos, self.sin)
        logits = self.predict(ops.add_and_norm(x, update, self.gain)[1])
        return ops.loss(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(model: Llama, ops, batches: Tensor) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for tokens in batches:
        loss = model(ops, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be positive")

    torch.manual_seed(0)
    passages = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH + 1, LENGTH)
    batches, twin = passages[torch.randint(len(passages), (steps, BATCH))], Llama()
    fused = train(copy.deepcopy(twin).npu(), Fused(), batches.npu())
    plain = train(twin, Plain(), batches)

    print("step  fused on npu  plain on cpu")
    for step in sorted({*range(0, steps, 10), steps - 1}):
        print(f"{step + 1:4}{fused[step]:14.5f}{plain[step]:14.5f}")
    gap = (torch.tensor(fused) - torch.tensor(plain)).abs().max().item()
    print(f"largest difference: {gap:.1e}")
    if not gap < TOLERANCE:
        raise SystemExit("the twins' losses differ")


if __name__ == "__main__":
    main()
