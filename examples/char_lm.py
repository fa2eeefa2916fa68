"""A character-level language model: GRU, layer norm and one attention block. Plain PyTorch.

python examples/char_lm.py [TEXT_FILE]
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        query, key, value = (
            self.project(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        )
        future = torch.full((length, length), -torch.inf).triu(1)
        scores = (query * query.shape[-1] ** -0.5) @ key.mT + future
        attended = self.dropout(scores.softmax(-1)) @ value
        return self.output(attended.transpose(1, 2).reshape(batch, length, width))


class Model(nn.Module):
    def __init__(self, alphabet: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet, width)
        self.gru = nn.GRU(width, width, num_layers=2, dropout=dropout, batch_first=True)
        self.attention_norm = nn.LayerNorm(width)
        self.attention = CausalAttention(width, heads=4, dropout=dropout)
        self.final_norm = nn.LayerNorm(width)
        self.predict = nn.Linear(width, alphabet)

    def forward(self, characters: Tensor) -> Tensor:
        x, _ = self.gru(self.embed(characters))
        x = x + self.attention(self.attention_norm(x))
        return self.predict(self.final_norm(x))


def parse() -> tuple[argparse.Namespace, str]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 4")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--report", type=Path, help="write each step's loss and time as JSON")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length, options.width) < 1 or options.width % 4:
        parser.error("sizes must be positive, and the width a multiple of 4")
    try:
        text = (
            options.text.read_text("utf-8-sig", "replace")
            if options.text
            else "".join(topics.values())
        )
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) <= options.length:
        parser.error(f"the text must be longer than --length, {options.length} characters")
    return options, text


def main() -> None:
    options, text = parse()
    codes = {character: code for code, character in enumerate(sorted(set(text)))}
    windows = torch.tensor([codes[character] for character in text]).unfold(
        0, options.length + 1, 1
    )

    torch.manual_seed(0)
    sampler = torch.Generator().manual_seed(
        0
    )  # its own, so that dropout does not change the batches
    model = Model(len(codes), options.width, options.dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses, seconds = [], []
    for _ in (progress := trange(options.steps, unit="step")):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (options.batch,), generator=sampler)]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    milliseconds = 1e3 * statistics.median(seconds)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, {milliseconds:.1f} ms a step")
    if options.report:
        options.report.write_text(json.dumps({"losses": losses, "seconds": seconds}))


if __name__ == "__main__":
    main()
