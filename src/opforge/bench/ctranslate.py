"""A model of transformers in CTranslate2, with int8 weights from its own converter."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .. import jit
from . import pretrained

NAME = "CTranslate2"


def is_installed() -> bool:
    return find_spec("ctranslate2") is not None


def load(name: str, kind: str, workers: int = 1) -> Any:
    """Returns a "Translator" or a "Whisper", whose `workers` share torch's number of threads."""
    if jit.target().name == "avx512":  # its own kernels stop at AVX2 unless they are told
        os.environ.setdefault("CT2_FORCE_CPU_ISA", "AVX512")
    import ctranslate2

    def convert(path: Path) -> None:
        ctranslate2.converters.TransformersConverter(name).convert(str(path), quantization="int8")

    folder = pretrained.kept(name, f"ctranslate2-{ctranslate2.__version__}-int8", convert)
    kinds = {"Translator": ctranslate2.Translator, "Whisper": ctranslate2.models.Whisper}
    threads = torch.get_num_threads() // workers
    return kinds[kind](
        str(folder), compute_type="int8", inter_threads=workers, intra_threads=threads
    )
