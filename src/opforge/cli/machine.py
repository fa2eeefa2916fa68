"""The facts about this machine that head the output of `check` and of `bench`."""

from importlib import metadata

import torch

from .. import __version__, jit
from ..dispatch import routing
from ..runtime import machine
from ..runtime.errors import KernelError
from .errors import UsageError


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
        "threads": threads,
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


def describe_profile() -> str:
    """Returns the name of the profile in use, and where its verdicts on shapes were measured."""
    profile = machine.current.profile
    sources = []
    for part in "products", "convolutions":
        cpus = profile.measured_on.get(part)
        sources.append(f"{part} measured on {cpus}" if cpus else f"{part} unmeasured")
    return f"{profile.name} ({'; '.join(sources)})"


def show(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        print(f"{name + ':':17}{value}")
