"""Searches some sentences by meaning with MiniLM: stock, and then frozen and compiled."""

import argparse
import copy
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import opforge

SENTENCES = [
    "The bread needs another ten minutes in the oven.",
    "Our train was delayed by snow on the line.",
    "She tuned the violin before the concert began.",
    "Interest rates rose for the third time this year.",
    "A fox crossed the garden just after midnight.",
]


@torch.inference_mode()
def embed(model: Any, batch: Any) -> Tensor:
    """The mean of each sentence's tokens, at unit length."""
    hidden = model(**batch).last_hidden_state
    return F.normalize((hidden * batch.attention_mask[..., None]).sum(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="Why is public transport running late?")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--weights", choices=["int8", "int4"], help="float32 by default")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    stock = AutoModel.from_pretrained(options.model).eval()
    ours = opforge.freeze(copy.deepcopy(stock), weights=options.weights)
    ours = torch.compile(ours, backend="opforge", dynamic=True)  # for sentences of any length

    known, query = (
        tokenizer(each, padding=True, return_tensors="pt") for each in (SENTENCES, [options.query])
    )
    for name, model in ("stock", stock), ("opforge", ours):
        scores = embed(model, known) @ embed(model, query)[0]  # the first calls compile
        start = time.perf_counter()
        for _ in range(100):
            embed(model, query)
        milliseconds = 10 * (time.perf_counter() - start)
        best = SENTENCES[scores.argmax()]
        print(f"{name:8}{milliseconds:6.2f} ms a query, score {scores.max():.3f}: {best}")


if __name__ == "__main__":
    main()
