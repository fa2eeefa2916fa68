"""Writes version 1 of quantised state dicts, pickles and exported programs.

The files in `quantised-v1/` were made with torch 2.13, and must never be made again. So this writes
only those that are missing. Those named "levels-" have the weight format 425, and the others are
from commits up to f8f2fc1.
"""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import opforge

FOLDER, TOKENS = Path(__file__).parent / "quantised-v1", torch.arange(0, 30, 4)


def model():
    """Has tied weights, a short last group and a short last panel."""
    layers = nn.Embedding(30, 40), nn.Linear(40, 130), nn.Linear(130, 40), nn.Linear(40, 30)
    layers[-1].weight = layers[0].weight
    return nn.Sequential(*layers)


def convolutional_model():
    """Has convolutions over two axes and over one, between an embedding and its tied head."""
    layers = nn.Sequential(
        nn.Embedding(30, 64),
        nn.Flatten(0),
        nn.Unflatten(0, (1, 64, 2, 4)),
        nn.Conv2d(64, 16, (1, 2), padding=(0, 1)),
        nn.Flatten(1),
        nn.Unflatten(1, (80, 2)),
        nn.Conv1d(80, 20, 1),
        nn.Flatten(1),
        nn.Linear(40, 64),
        nn.Linear(64, 30),
    )
    layers[-1].weight = layers[0].weight
    return layers


# By the prefix of their files.
MODELS = {"": model, "convolutional-": convolutional_model, "levels-": model}
NAMES = [(prefix, weights) for prefix in ("", "convolutional-") for weights in ("int8", "int4")]
NAMES.append(("levels-", "int4"))


def write_model(name, build, weights):
    frozen = opforge.freeze(build(), weights)
    values = [weight.clone() for weight in frozen.parameters()]
    exact = build().double()
    for parameter, value in zip(exact.parameters(), values, strict=True):
        parameter.copy_(value)
    safetensors.torch.save_file(frozen.state_dict(), FOLDER / f"{name}.safetensors")
    torch.save((frozen, values, exact(TOKENS)), FOLDER / f"{name}.pt")


def write_programs(name):
    """Exports the pickled model, so that the programs share its answer."""
    from make import save_program

    frozen = torch.load(FOLDER / f"{name}.pt", weights_only=False)[0]
    program = torch.export.export(frozen, (TOKENS,))
    save_program(program, FOLDER / f"{name}.pt2")
    save_program(program.run_decompositions(), FOLDER / f"{name}-decomposed.pt2")


def write_views():
    weight = opforge.freeze(nn.Linear(40, 20), "int8").weight
    views = [weight.t(), weight[3:19], weight[5], weight[:, 2:9]]
    torch.save((views, [view.clone() for view in views]), FOLDER / "views.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for prefix, weights in NAMES:
        if not (FOLDER / f"{prefix}{weights}.pt").exists():
            write_model(prefix + weights, MODELS[prefix], weights)
    for weights in "int8", "int4":
        if not (FOLDER / f"convolutional-{weights}.pt2").exists():
            write_programs(f"convolutional-{weights}")
    if not (FOLDER / "views.pt").exists():
        write_views()
