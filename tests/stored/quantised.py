"""Writes version 1 of quantised state dicts and pickles. Those files must never be made again."""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import opforge

FOLDER, TOKENS = Path(__file__).parent / "quantised-v1", torch.arange(0, 30, 4)


def model():
    """With tied weights, a short last group and a short last panel."""
    layers = nn.Embedding(30, 40), nn.Linear(40, 130), nn.Linear(130, 40), nn.Linear(40, 30)
    layers[-1].weight = layers[0].weight
    return nn.Sequential(*layers)


if __name__ == "__main__":
    FOLDER.mkdir()
    torch.set_grad_enabled(False)
    for weights in "int8", "int4":
        frozen, exact = opforge.freeze(model(), weights), model().double()
        values = [each.clone() for each in frozen.parameters()]
        for parameter, value in zip(exact.parameters(), values, strict=True):
            parameter.copy_(value)
        safetensors.torch.save_file(frozen.state_dict(), FOLDER / f"{weights}.safetensors")
        torch.save((frozen, values, exact(TOKENS)), FOLDER / f"{weights}.pt")
