"""The instruction sets that kernels are compiled for, derived from a machine's description."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property

import llvmlite.binding as llvm

from ..runtime import machine
from ..runtime.cpu_families import BLANK
from ..runtime.cpu_profile import Profile, Tuning
from ..runtime.errors import KernelError
from ..runtime.machine import Machine
from ..runtime.threads import build_lock
from .failures import attempting


@dataclass(frozen=True, eq=False)  # hashed by identity, which each launch can afford
class Target:
    """One instruction set on one CPU, with all that a kernel or its planner may know about it."""

    name: str
    lanes: int  # float32 values in a vector register
    registers: int
    triple: str
    cpu: str
    features: str  # as LLVM takes them, such as "+avx2,-avx512f"
    tuning: Tuning
    l2_bytes: int = machine.USUAL_L2_BYTES
    is_counted: bool = False  # see `counters.py`

    def __repr__(self) -> str:
        """Returns all that tracing may read. It is part of each kernel's name in the cache.

        The rest of the tuning only chooses among kernels, so changing it compiles nothing again.
        """
        facts = [getattr(self, field.name) for field in fields(self) if field.name != "tuning"]
        return f"Target{(*facts, *self.tuning.traced)}"

    @cached_property
    def _flags(self) -> frozenset[str]:
        return frozenset(self.features.split(","))

    def has(self, feature: str) -> bool:
        """Says whether kernels may use a feature. No part of AVX-512 counts without its base."""
        is_excluded = feature.startswith("avx512") and "-avx512f" in self._flags
        return f"+{feature}" in self._flags and not is_excluded

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple


_X86 = "x86_64-unknown-linux-gnu"
_ARM = "aarch64-unknown-linux-gnu"
_AVX2 = "+avx2,+fma,+f16c"
_AVX512 = _AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
_ARM_EXTRAS = "lse", "dotprod", "i8mm"

# The least that each instruction set needs, best first. As they stand, these cross-compile.
TARGETS = {
    "avx512": Target("avx512", 16, 32, _X86, "x86-64-v4", _AVX512, BLANK.tunings["avx512"]),
    "avx2": Target("avx2", 8, 16, _X86, "x86-64-v3", _AVX2, BLANK.tunings["avx2"]),
    "neon": Target("neon", 4, 32, _ARM, "generic", "+neon", BLANK.tunings["neon"]),
    "generic": Target("generic", 4, 16, _X86, "generic", "", BLANK.tunings["generic"]),
}


def targets_of(described: Machine) -> dict[str, Target]:
    """Returns the targets that a machine can execute, best first."""

    def fitted(name: str, cpu: str, features: str) -> Target:
        return replace(
            TARGETS[name],
            triple=described.triple,
            cpu=cpu,
            features=features,
            tuning=described.profile.tuning_for(name, described.core),
            l2_bytes=described.l2_bytes,
        )

    targets = []
    if described.triple.startswith("x86_64"):
        known = sorted(described.features | described.absent_features)
        flags = ",".join(("+" if name in described.features else "-") + name for name in known)
        for name, excluded in ("avx512", ""), ("avx2", ",-avx512f"):
            if all(flag[1:] in described.features for flag in TARGETS[name].features.split(",")):
                # Without the last flag, LLVM splits the int16 dot product in two.
                targets.append(fitted(name, described.core, f"{flags}{excluded},+fast-dpwssd"))
    elif described.triple.startswith(("aarch64", "arm64")):
        extras = [f",+{name}" for name in _ARM_EXTRAS if name in described.features]
        if described.core.startswith("neoverse-v"):
            # LLVM's models of these cores give a paired load more micro-operations than two loads.
            extras.append(",+slow-paired-128")
        targets.append(fitted("neon", described.core, "+neon" + "".join(extras)))
    targets.append(fitted("generic", "generic", ""))
    return {target.name: target for target in targets}


def _completed(host: Machine) -> Machine:
    """Adds what only LLVM knows to the host's description.

    On x86 that is the state of every feature that LLVM may emit, which is more than torch reports.
    A hypervisor may hide any of them, although the core's name implies it.
    """
    with build_lock:
        host = replace(host, triple=llvm.get_process_triple(), core=llvm.get_host_cpu_name())
        if not host.triple.startswith("x86_64"):
            return host
        is_present = llvm.get_host_cpu_features()
    present = frozenset(filter(is_present.get, is_present))
    return replace(host, features=present, absent_features=frozenset(is_present) - present)


@cache
@attempting("identify this CPU")
def host_targets() -> dict[str, Target]:
    return targets_of(_completed(machine.host))


_current: Target | None = None


def target() -> Target:
    """Returns the target in use: the one that `OPFORGE_ISA` names, or else the host's best."""
    global _current
    if _current is None:
        available = host_targets()
        name = os.environ.get("OPFORGE_ISA") or next(iter(available))
        if name not in available:
            problem = "is not supported by this CPU" if name in TARGETS else "is unknown"
            raise KernelError(f"OPFORGE_ISA={name} {problem}; choose from {', '.join(available)}")
        _current = available[name]
    return _current


def host_tuning(profile: Profile) -> Tuning:
    """Returns a profile's tuning for the host's core and the instruction set in use."""
    return profile.tuning_for(target().name, _completed(machine.host).core)


def adopt_tuning(tuning: Tuning) -> None:
    """Changes the tuning of the target in use. Plans that exist already keep the old one."""
    global _current
    _current = replace(target(), tuning=tuning)


@contextmanager
def use_target(chosen: Target) -> Iterator[None]:
    """Switches the whole process to another target, for tests and for reading assembly."""
    global _current
    previous = _current
    _current = chosen
    try:
        with machine.substituted(chosen):
            yield
    finally:
        _current = previous
