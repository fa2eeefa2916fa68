"""`opforge run`: a program as `python` would run it, accelerated or with the npu device."""

import atexit
import os
import runpy
import sys
from argparse import Namespace
from contextlib import ExitStack, nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch

from ..aten import accelerate
from ..dispatch.explaining import Calls, explain
from ..npu._install import add_to_childrens_path, install_for_command
from ..runtime.imports import after_import
from .errors import UsageError

_SITE = Path(__file__).resolve().with_name("site")  # makes a child process call `enter_worker`
# These environment variables pass the command's options on to child processes.
_EXPLAINS = "_OPFORGE_RUN_EXPLAINS"
_PRECISION = "_OPFORGE_RUN_PRECISION"
_ON_NPU = "_OPFORGE_RUN_ON_NPU"


def _report(calls: Calls, heading: str = "") -> None:
    sys.stdout.flush()
    print(f"{heading}{calls}\n", end="", file=sys.stderr)  # one write, as ranks share the stream


def _set_precision() -> None:
    if _PRECISION in os.environ:
        torch.set_float32_matmul_precision(os.environ[_PRECISION])


def _register_quantiser(_: ModuleType) -> None:
    with suppress(ImportError):  # a program with an older transformers has to keep working
        import_module("opforge.hf")


def _offer_quantised_models() -> None:
    """Lets the program load our quantised models, if it ever imports transformers' loader."""
    after_import("transformers.modeling_utils", _register_quantiser)


def enter_worker() -> None:
    """Applies the command's options in a process that the program has started."""
    _set_precision()
    if os.environ.get(_ON_NPU):  # the npu device has its own way into children
        return
    accelerate()
    _offer_quantised_models()
    if _EXPLAINS in os.environ:
        stack = ExitStack()
        calls = stack.enter_context(explain())
        stack.callback(lambda: _report(calls, f"In process {os.getpid()}:\n") if calls else None)
        atexit.register(stack.close)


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
    if arguments.precision:
        os.environ[_PRECISION] = arguments.precision
        _set_precision()
    if arguments.npu:
        try:
            install_for_command(arguments.strict)
        except (RuntimeError, ValueError) as error:
            raise UsageError(str(error)) from None
    else:
        accelerate()
        _offer_quantised_models()
        if arguments.explain:
            os.environ[_EXPLAINS] = "1"
    if arguments.precision or not arguments.npu:
        os.environ[_ON_NPU] = "1" if arguments.npu else ""
        add_to_childrens_path(_SITE)
    sys.argv = program
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if arguments.is_module else str(Path(name).resolve().parent)
    package = name.partition(".")[0]  # a package can be found without importing anything
    if arguments.is_module and not (package and find_spec(package)):
        raise UsageError(f"no such module: {name}")

    with explain() if arguments.explain else nullcontext() as calls:
        try:
            if arguments.is_module:
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(name, run_name="__main__")
        finally:
            if calls is not None:
                _report(calls)
    return 0
