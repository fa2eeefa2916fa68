"""A model of transformers in CTranslate2, with int8 weights from its own converter."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .. import jit
from . import pretrained

NAME = "CTranslate2"


def is_installed() -> bool:
    return find_spec("ctranslate2") is not None


_model: Any = None  # in a process that serves one


def _load(name: str, kind: str, workers: int, threads: int) -> None:
    global _model
    import ctranslate2

    def convert(path: Path) -> None:
        ctranslate2.converters.TransformersConverter(name).convert(str(path), quantization="int8")

    file_name = f"ctranslate2-{ctranslate2.__version__}-int8"
    folder = str(pretrained.kept(name, file_name, convert))
    kinds = {"Translator": ctranslate2.Translator, "Whisper": ctranslate2.models.Whisper}
    _model = kinds[kind](folder, compute_type="int8", inter_threads=workers, intra_threads=threads)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(_model, *args)


class Server:
    """A "Translator" or a "Whisper", whose `workers` share torch's number of threads.

    It has a process of its own. In ours it would use torch's OpenMP runtime, change its number of
    threads, and slow both sides down.
    """

    def __init__(self, name: str, kind: str, workers: int = 1) -> None:
        if jit.target().name == "avx512":  # its own kernels stop at AVX2 unless they are told
            os.environ.setdefault("CT2_FORCE_CPU_ISA", "AVX512")
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(
            _load, name, kind, workers, torch.get_num_threads() // workers
        ).result()

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(model, *args)`."""
        return self._process.submit(_call, function, *args).result()
