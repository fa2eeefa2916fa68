"""Quantised models and native generation for transformers. Importing this registers both."""

import transformers

if int(transformers.__version__.partition(".")[0]) < 5:
    raise ImportError(f"opforge.hf needs transformers 5, but this is {transformers.__version__}")

from . import _patches, _quantiser
from ._config import OpforgeConfig
from ._generation import routing

_patches.install()
routing.install()

__all__ = ["OpforgeConfig"]
