"""`opforge run`: a program as `python` would run it, accelerated or with the npu device."""

import os
import runpy
import sys
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from ..npu._install import install_for_command
from ..overrides import accelerate
from ..routing import explain
from .errors import UsageError


def main(arguments: Namespace) -> int:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise UsageError("name a script, or a module with -m")
    name = program[0]
    if not arguments.is_module and not Path(name).exists():
        raise UsageError(f"no such script: {name}")
    if arguments.strict and not arguments.npu:
        raise UsageError("--strict needs --npu")
    # Torch reads this at its first allocation, and then asks for huge pages for large tensors.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if arguments.npu:
        try:
            install_for_command(arguments.strict)
        except (RuntimeError, ValueError) as error:
            raise UsageError(str(error)) from None
    else:
        accelerate()
    sys.argv = program
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if arguments.is_module else str(Path(name).resolve().parent)

    with explain() if arguments.explain else nullcontext() as calls:
        try:
            if arguments.is_module:
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(name, run_name="__main__")
        finally:
            if calls is not None:
                sys.stdout.flush()
                print(calls, file=sys.stderr)
    return 0
