"""The one description of this machine, which routing reads and LLVM's targets are derived from."""

import logging
import multiprocessing
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from . import gate, stored_profiles
from .cpu_families import profile_for
from .cpu_profile import Profile
from .threads import max_threads

USUAL_L2_BYTES = 512 << 10
# No x86 or Arm core has a larger L2 to itself. Apple's belongs to a cluster of up to six cores.
_LARGEST_PRIVATE_L2_BYTES = 3 << 20
_CLUSTER_CORES = 6

# Features have LLVM's names throughout. These are torch's names for the ones that we ask about.
_LLVM_NAMES = {
    "sse4a": "sse4a",
    "avx2": "avx2",
    "fma3": "fma",
    "f16c": "f16c",
    "avx_vnni": "avxvnni",
    "avx512_f": "avx512f",
    "avx512_bw": "avx512bw",
    "avx512_dq": "avx512dq",
    "avx512_vl": "avx512vl",
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "avx512_fp16": "avx512fp16",
    "amx_bf16": "amx-bf16",
    "amx_fp16": "amx-fp16",
    "atomics": "lse",
    "dot": "dotprod",
    "i8mm": "i8mm",
    "bf16": "bf16",
    "fp16_arith": "fullfp16",
}


@dataclass(frozen=True, eq=False)  # hashed by identity, since it is part of a plan's guard in tests
class Machine:
    """A CPU, the PyTorch that runs on it, and its profile.

    Routing must not load LLVM, so `describe` goes by what torch reports. The last three fields are
    known only to LLVM, and `jit/targets.py` fills them in for the host before it derives a target.
    """

    features: frozenset[str]
    l2_bytes: int  # one core's share
    blas: str  # the library that torch was built with, such as "mkl", "accelerate" or "open"
    has_onednn: bool
    profile: Profile  # the family's, with any tuning that was measured here
    tuned: Mapping[int, Profile] = field(default_factory=dict)  # by the number of threads
    set_aside: str = ""  # why a stored profile is not used, if there is one
    kernel_threads: Callable[[], int] = max_threads  # fewer than torch's if we cannot use its pool
    triple: str = ""
    core: str = "generic"  # such as "znver3"
    absent_features: frozenset[str] = frozenset()  # even if the core's name implies them

    def profile_in_use(self) -> Profile:
        """Returns the profile whose standings hold for torch's present number of threads."""
        if problem := self.problem_with_tuning():
            _report_once(problem)
        return self.tuned.get(torch.get_num_threads(), self.profile) if self.tuned else self.profile

    def problem_with_tuning(self) -> str:
        """Returns the sentences that say why a stored profile does not decide now, or ""."""
        if not self.tuned or (threads := torch.get_num_threads()) in self.tuned:
            return self.set_aside
        counts = " and ".join(map(str, sorted(self.tuned)))
        return (
            f"opforge was tuned with {counts} threads and torch now has {threads}, so the built-in "
            f"profile routes its calls. `opforge tune --threads {threads}` measures that too."
        )


_has_reported = False


def _report_once(problem: str) -> None:
    """Logs a problem, except in a worker process. A warning would raise in strict test suites."""
    global _has_reported
    if not _has_reported and multiprocessing.parent_process() is None:
        _has_reported = True
        logging.getLogger("opforge").warning(problem)


def describe(capabilities: Mapping[str, Any], build: str, has_onednn: bool) -> Machine:
    """Describes a machine from `torch.cpu.get_capabilities()` and `torch.__config__.show()`."""
    features = frozenset(ours for torchs, ours in _LLVM_NAMES.items() if capabilities.get(torchs))
    vendor = ""
    if capabilities.get("architecture") == "x86_64":
        vendor = "AMD" if "sse4a" in features else "Intel"  # a hypervisor may hide the name
    l2_bytes = capabilities.get("l2_cache_size") or USUAL_L2_BYTES
    if l2_bytes > _LARGEST_PRIVATE_L2_BYTES:
        l2_bytes //= _CLUSTER_CORES
    blas_setting = re.search(r"BLAS_INFO=(\w+)", build)
    blas = blas_setting[1].lower() if blas_setting else ""
    profile = profile_for(vendor, features, blas, has_onednn)
    return Machine(features, l2_bytes, blas, has_onednn, profile)


def identity() -> dict[str, str]:
    """Returns what a stored profile must have in common with the host."""
    capabilities = torch.cpu.get_capabilities()
    signs = {"avx512": "avx512_bw", "avx2": "avx2", "neon": "neon"}
    best = next((name for name, sign in signs.items() if capabilities.get(sign)), "generic")
    return {
        "CPU": capabilities.get("cpu_name") or "unknown",
        "features": " ".join(sorted(built_in.features)),
        "L2 bytes": str(built_in.l2_bytes),
        "BLAS": built_in.blas,
        "instruction set": os.environ.get("OPFORGE_ISA") or best,
    }


def with_measurements(
    described: Machine, measurements: stored_profiles.Measurements, source: str
) -> Machine:
    """Returns a machine that follows the measurements of `opforge tune`, from this source."""
    profile = measurements.tuned(described.profile)
    tuned = {
        threads: profile._replace(
            name=f"tuned here with {threads} thread{'s' * (threads > 1)} ({source})",
            measured_on={},
            **standings,  # type: ignore[arg-type]
        )
        for threads, standings in measurements.standings.items()
    }
    return replace(described, profile=profile, tuned=tuned)


def _with_stored_profile(described: Machine) -> Machine:
    this = identity()
    if path := stored_profiles.candidate_for(this):
        try:
            measurements = stored_profiles.read_for(this, path)
            return with_measurements(described, measurements, str(path))
        except stored_profiles.SetAside as problem:
            sentences = (
                f"opforge's profile {path} {problem}, so the built-in one decides. `opforge tune` "
                f"measures this machine. OPFORGE_PROFILE={stored_profiles.BUILT_IN} reads no file."
            )
            return replace(described, set_aside=sentences)
    return described


built_in = describe(
    torch.cpu.get_capabilities(), torch.__config__.show(), torch.backends.mkldnn.is_available()
)
host = _with_stored_profile(built_in)
current = host  # routing reads this, and tests put other machines in its place
substitutes: tuple[Hashable, ...] = ()  # the machines and targets that now stand in for the host's


@contextmanager
def substituted(part: Hashable) -> Iterator[None]:
    """Keeps what is decided meanwhile apart from what holds for the real machine."""
    global substitutes
    previous = substitutes
    substitutes = (*substitutes, part)
    try:
        with gate.closed():
            yield
    finally:
        substitutes = previous


@contextmanager
def use(other: Machine) -> Iterator[None]:
    """Routes the whole process as on another machine.

    Kernels keep their target, and operators keep the least sizes that they were declared with.
    """
    global current
    previous = current
    current = other
    try:
        with substituted(other):
            yield
    finally:
        current = previous
