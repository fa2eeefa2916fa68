"""Which devices can run the kernels, what they have room for, and how a kernel is launched."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from ...runtime.errors import KernelError

# Triton reads this as each kernel is defined, so a later change of the variable counts for nothing.
IS_INTERPRETED: bool = triton.knobs.runtime.interpret
TRITON_VERSION: str = triton.__version__

_OLDEST_TRITON = "3.6"
_OLDEST_CAPABILITY = 8, 0  # the first with bfloat16, TF32 and asynchronous copies
_PROCESSOR_REGISTERS = 1 << 16
_THREAD_REGISTERS = 255


@cache
def refusal(device: torch.device) -> str | None:
    """Returns the reason why the kernels cannot run on this device, or None if they can."""
    if TorchVersion(TRITON_VERSION) < _OLDEST_TRITON:
        return f"Triton {TRITON_VERSION} is older than {_OLDEST_TRITON}"
    if device.type == "cpu":
        return None if IS_INTERPRETED else "Triton takes CPU tensors only under TRITON_INTERPRET=1"
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs, and this torch is built for ROCm"
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CAPABILITY:
        return "compute capability {}.{} is below {}.{}".format(*capability, *_OLDEST_CAPABILITY)
    try:
        triton.runtime.driver.active.get_current_target()  # the first use builds a C extension
    except Exception as error:
        return f"Triton cannot start; it needs a C compiler and Python's headers ({error})"
    return None


class Capacity(NamedTuple):
    processors: int  # streaming multiprocessors; so many programs are sure to run at once
    shared_bytes: int  # for each of them


@cache
def capacity_of(device: torch.device) -> Capacity:
    if IS_INTERPRETED:  # which runs one program after another, and plans here as for an H100
        return Capacity(1, 227 << 10)
    properties: Any = torch.cuda.get_device_properties(device)
    return Capacity(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def _quietly() -> AbstractContextManager[Any]:
    """Silences NumPy, in which the interpreter computes, about infinities that are intended."""
    import numpy

    return numpy.errstate(all="ignore")


def launch(
    kernel: Any,
    beside: Tensor,
    programs: int,
    warps: int,
    *arguments: Any,
    per_processor: int = 1,
    **options: Any,
) -> None:
    """Queues the programs on the current stream of the device that has `beside`.

    Triton itself would use the current device, whichever that is. `per_processor` programs must
    find room in one processor's registers. `options` are the compiler's, never the kernel's.
    """
    # Without a stated limit, the assembler sometimes spills to reach a round number of registers.
    registers = min(_PROCESSOR_REGISTERS // (32 * warps * per_processor), _THREAD_REGISTERS)
    options |= {"num_warps": warps, "maxnreg": registers, "enable_fp_fusion": True}
    options["sanitize_overflow"] = False  # or a kernel with an assertion would check every sum
    if not programs:
        return
    grid = programs, 1, 1
    if IS_INTERPRETED:
        with _quietly():
            kernel[grid](*arguments, **options)
        return
    with torch.cuda.device(beside.get_device()):
        try:
            start = kernel.warmup(*arguments, grid=grid, **options)[grid]  # compiles, then loads
        except Exception as error:
            raise KernelError(f"Triton could not build {kernel.__name__}: {error}") from error
        start(*arguments)


def dense(*tensors: Tensor | None) -> list[Any]:
    """Returns the tensors as contiguous ones, since the kernels take no strides."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Allocates a buffer for a kernel to fill. All come from here, so tests can poison them."""
    return like.new_empty(shape, dtype=dtype)
