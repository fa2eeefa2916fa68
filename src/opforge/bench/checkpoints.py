"""Quantised checkpoints and float32 answers, which are made once and kept in the cache folder."""

import zlib
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import __version__
from ..dispatch import planning
from . import pretrained


def quantised(name: str, task: str, weights: str, **options: Any) -> Any:
    """Returns a model that is quantised as it is loaded from floats."""
    from ..hf import OpforgeConfig

    return pretrained.load(name, task, quantization_config=OpforgeConfig(weights), **options)


def folder(name: str, task: str, weights: str) -> Path:
    """Returns the folder of a quantised model and its tokenizer."""

    def write(path: Path) -> None:
        quantised(name, task, weights).save_pretrained(path)
        pretrained.tokenizer(name).save_pretrained(path)

    return pretrained.kept(name, f"opforge-{__version__}-{weights}", write)


def load(name: str, task: str, weights: str) -> Any:
    """Returns a quantised model, for which no length that an earlier case has met is planned."""
    import_module("..hf", __package__)  # which teaches transformers the format
    planning.forget()
    return pretrained.load(str(folder(name, task, weights)), task)


def digest(inputs: object) -> str:
    """Returns a part of a file's name that changes with the printed form of the inputs."""
    return f"{zlib.crc32(repr(inputs).encode()):08x}"


def float_answer(name: str, task: str, inputs: object, answer: Callable[[Any], Tensor]) -> Tensor:
    """Returns what `answer` makes of the float32 model. The `inputs` identify the question."""

    @torch.no_grad()
    def write(path: Path) -> None:
        torch.save(answer(pretrained.load(name, task)), path)

    return torch.load(pretrained.kept(name, f"answer-{digest(inputs)}.pt", write), mmap=True)
