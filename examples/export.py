"""Exports an embedding model to a folder once, and then searches by meaning from that folder.

python examples/export.py minilm --weights int8       # needs transformers
python examples/export.py minilm "Who was playing?"   # needs only `tokenizers`
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor
from torch.export import Dim

import opforge

SENTENCES = [
    "The bread needs another ten minutes in the oven.",
    "Our train was delayed by snow on the line.",
    "She tuned the violin before the concert began.",
    "Interest rates rose for the third time this year.",
]


class Embedder(torch.nn.Module):
    """Returns the mean of each sentence's tokens, at unit length."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        hidden = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return F.normalize((hidden * mask[..., None]).sum(1))


def encoded(tokenizer: Tokenizer, texts: list[str]) -> tuple[Tensor, Tensor]:
    rows = tokenizer.encode_batch(texts)
    return torch.tensor([row.ids for row in rows]), torch.tensor(
        [row.attention_mask for row in rows]
    )


def export(name: str, weights: str | None, folder: Path) -> None:
    from transformers import AutoModel, AutoTokenizer

    original = AutoTokenizer.from_pretrained(name)
    longest = min(original.model_max_length, 512)
    tokenizer = original.backend_tokenizer
    tokenizer.enable_padding(pad_id=original.pad_token_id, pad_token=original.pad_token)
    tokenizer.enable_truncation(longest)
    model = opforge.freeze(Embedder(AutoModel.from_pretrained(name)), weights)
    sizes = {0: Dim("batch"), 1: Dim("length", max=longest)}
    program = torch.export.export(
        model, encoded(tokenizer, SENTENCES), dynamic_shapes=(sizes, sizes)
    )
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.export.save(program, folder / "model.pt2")


def search(folder: Path, query: str) -> None:
    start = time.perf_counter()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    embed = opforge.load(folder / "model.pt2")
    scores = embed(*encoded(tokenizer, SENTENCES)) @ embed(*encoded(tokenizer, [query]))[0]
    seconds = time.perf_counter() - start
    print(f"After {seconds:.2f} s, score {scores.max():.3f}: {SENTENCES[scores.argmax()]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="it is exported to if it has no model yet")
    parser.add_argument("query", nargs="?", default="Why is public transport running late?")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--weights", choices=["int8", "int4"], help="float32 by default")
    options = parser.parse_args()
    if not (options.folder / "model.pt2").exists():
        export(options.model, options.weights, options.folder)
    search(options.folder, options.query)


if __name__ == "__main__":
    main()
