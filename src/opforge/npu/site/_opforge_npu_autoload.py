"""`import torch` brings the device along in a child process, as it does with the real package."""

import sys
from importlib import import_module
from importlib.util import find_spec


def load() -> None:
    # The child may be another Python, without opforge, whose torch has to keep working.
    if "torch_npu" not in sys.modules and ("opforge" in sys.modules or find_spec("opforge")):
        import_module("torch_npu")
