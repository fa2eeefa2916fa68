"""What a report says about where it was made."""

from importlib import metadata

import torch

from .. import jit
from .errors import UsageError


def describe() -> dict[str, str]:
    try:
        target = jit.target()
    except RuntimeError as error:
        raise UsageError(error) from None
    name = torch.cpu.get_capabilities().get("cpu_name") or "unknown"
    threads = str(jit.max_threads())
    if jit.max_threads() < torch.get_num_threads():
        threads += " (this torch has no OpenMP runtime to share)"
    return {
        "cpu": f"{name} ({target.cpu})",
        "instruction set": f"{target.name} (this CPU runs {', '.join(jit.host_targets())})",
        "threads": threads,
        "gpu": f"{torch.cuda.get_device_name()} (not used)"
        if torch.cuda.is_available()
        else "none",
        "versions": ", ".join(
            f"{each} {metadata.version(each)}" for each in ("opforge", "torch", "llvmlite")
        ),
    }


def show(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        print(f"{name + ':':17}{value}")
