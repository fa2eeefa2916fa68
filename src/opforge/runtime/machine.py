"""The description of this machine that tuning and routing go by. Tests put others in its place."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from . import gate
from .threads import max_threads

_USUAL_L2_BYTES = 512 << 10
# No x86 or Arm core has a larger L2 to itself. Apple's belongs to a cluster of up to six cores.
_LARGEST_PRIVATE_L2_BYTES, _CLUSTER_CORES = 3 << 20, 6


class Machine(NamedTuple):
    vendor: str  # "AMD", "Intel", "Apple", or "" for any other
    features: frozenset[str]  # under the names of `torch.cpu.get_capabilities()`
    l2_bytes: int  # one core's share
    blas: str  # that torch was built with, such as "mkl", "accelerate" or "open"
    has_onednn: bool
    kernel_threads: Callable[[], int] = max_threads  # fewer than torch's if we cannot use its pool


def describe(capabilities: Mapping[str, Any], build: str, has_onednn: bool) -> Machine:
    """From the results of `torch.cpu.get_capabilities()` and `torch.__config__.show()`."""
    features = frozenset(name for name, value in capabilities.items() if value is True)
    if capabilities.get("architecture") == "x86_64":
        vendor = "AMD" if "sse4a" in features else "Intel"  # a hypervisor may hide the name
    else:
        vendor = "Apple" if "Apple" in capabilities.get("cpu_name", "") else ""
    l2_bytes = capabilities.get("l2_cache_size") or _USUAL_L2_BYTES
    if l2_bytes > _LARGEST_PRIVATE_L2_BYTES:
        l2_bytes //= _CLUSTER_CORES
    blas = re.search(r"BLAS_INFO=(\w+)", build)
    return Machine(vendor, features, l2_bytes, blas[1].lower() if blas else "", has_onednn)


current = describe(
    torch.cpu.get_capabilities(), torch.__config__.show(), torch.backends.mkldnn.is_available()
)


substitutes: tuple[Hashable, ...] = ()  # which plans and verdicts depend on, like all of `current`


@contextmanager
def substituted(part: Hashable) -> Iterator[None]:
    """Keeps what is decided meanwhile apart from what holds for the real machine."""
    global substitutes
    previous, substitutes = substitutes, (*substitutes, part)
    try:
        with gate.closed():
            yield
    finally:
        substitutes = previous


@contextmanager
def use(other: Machine) -> Iterator[None]:
    """Routes the whole process as on another machine. Kernels keep their target and blocks."""
    global current
    previous, current = current, other
    try:
        with substituted(other):
            yield
    finally:
        current = previous
