"""The facts about this machine that head a command's output."""

import os
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata

import torch

from .. import __version__, jit
from ..backends.cpu.gemm.microkernels.table import select
from ..dispatch import routing
from ..runtime import machine
from ..runtime.errors import KernelError
from .errors import UsageError

# ATen, MKL and oneDNN each read their own variable, once.
_ISA_VARIABLES = "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA"
_ISA_VALUES = {"avx2": ("avx2", "AVX2", "AVX2"), "generic": ("default", "SSE4_2", "SSE41")}


def run_again_with_torch_held(argv: Sequence[str]) -> int | None:
    """Runs a command in a process whose PyTorch has the same instruction set as our kernels.

    It returns the exit status, or None at once if this process is such a one.
    """
    name = jit.target().name
    if name == next(iter(jit.host_targets())) or not jit.target().is_x86:
        return None
    wanted = dict(zip(_ISA_VARIABLES, _ISA_VALUES[name], strict=True))
    if wanted.keys() <= os.environ.keys():
        return None
    return subprocess.call([sys.executable, "-m", "opforge", *argv], env=wanted | os.environ)


def _versions(*packages: str) -> str:
    others = (f"{package} {metadata.version(package)}" for package in packages)
    return ", ".join([f"opforge {__version__}", *others])


def _cpu_facts() -> dict[str, str]:
    try:
        target = jit.target()
    except KernelError as error:
        raise UsageError(error) from None
    name = torch.cpu.get_capabilities().get("cpu_name") or "unknown"
    threads = str(jit.max_threads())
    if jit.max_threads() < torch.get_num_threads():
        threads += " (a forked process cannot use torch's pool)"
    elif jit.max_barrier_threads() < jit.max_threads():
        threads += f" ({jit.max_barrier_threads()} can run at the same time)"
    gpu = "none"
    if torch.cuda.is_available():
        gpu = f"{torch.cuda.get_device_name()} (--device cuda uses it)"
    return {
        "cpu": f"{name} ({target.cpu})",
        "instruction set": f"{target.name} (this CPU runs {', '.join(jit.host_targets())})",
        "int8 products": select(torch.int8).instruction.name,
        "threads": threads,
        "profile": _describe_profile(),
        "gpu": gpu,
        "versions": _versions("torch", "llvmlite"),
    }


def _gpu_facts() -> dict[str, str]:
    if not torch.cuda.is_available():
        raise UsageError(f"--device cuda needs a GPU, and torch {torch.__version__} sees none")
    if not routing.has_triton():
        raise UsageError("--device cuda needs Triton, which the gpu extra installs")
    if routing.gpu().IS_INTERPRETED:
        raise UsageError("TRITON_INTERPRET is set, so the kernels would not run on the GPU")
    device = torch.device("cuda", torch.cuda.current_device())
    if refusal := routing.gpu().refusal(device):
        raise UsageError(refusal)
    gpu = torch.cuda.get_device_properties(device)
    return {
        "gpu": f"{gpu.name} (sm_{gpu.major}{gpu.minor})",
        "multiprocessors": str(gpu.multi_processor_count),
        "memory": f"{gpu.total_memory / (1 << 30):.0f} GiB",
        "versions": f"{_versions('torch')}, triton {routing.gpu().TRITON_VERSION}, "
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}",
    }


def describe(device: str = "cpu") -> dict[str, str]:
    """Returns the facts by name, or raises a `UsageError` if the device's kernels cannot run."""
    return _cpu_facts() if device == "cpu" else _gpu_facts()


def _describe_profile() -> str:
    """Returns the name of the profile in use, and where its verdicts on shapes were measured."""
    profile = machine.current.profile_in_use()
    if profile is not machine.current.profile:
        return profile.name
    sources = []
    for part in "products", "convolutions":
        cpus = profile.measured_on.get(part)
        sources.append(f"{part} measured on {cpus}" if cpus else f"{part} unmeasured")
    return f"built in, {profile.name} ({'; '.join(sources)})"


def show(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        print(f"{name + ':':17}{value}")
