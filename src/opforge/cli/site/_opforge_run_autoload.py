"""`import torch` calls this in each process that a program under `opforge run` starts."""

import sys
from importlib import import_module
from importlib.util import find_spec


def load() -> None:
    # The child may be another Python, without opforge, whose torch has to keep working.
    if "opforge" in sys.modules or find_spec("opforge"):
        import_module("opforge.cli.run").enter_worker()
