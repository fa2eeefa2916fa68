"""The instruction sets that kernels are compiled for, and which of them this host can run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from ..runtime import machine
from ..runtime.errors import KernelError
from ..runtime.threads import build_lock
from .failures import attempting


@dataclass(frozen=True, eq=False)  # hashed by identity, which each launch can afford
class Target:
    """What a kernel may know about its CPU, and what LLVM is told about it."""

    name: str
    lanes: int  # float32 values in a vector register
    registers: int
    triple: str
    cpu: str
    features: str
    has_fast_pairs: bool = False  # whether `fma_pairs` does more in a cycle than `fma`

    def has(self, feature: str) -> bool:
        """By LLVM's name for it. Without its foundation, no part of AVX-512 is there."""
        flags = self.features.split(",")
        return f"+{feature}" in flags and not (feature.startswith("avx512") and "-avx512f" in flags)

    @property
    def has_int16_dots(self) -> bool:
        """Whether `fma_int16` is one instruction, where it is otherwise two."""
        return (
            self.has("avx512vnni") if self.lanes == 16 else self.lanes == 8 and self.has("avxvnni")
        )

    @property
    def has_fast_int16(self) -> bool:
        """Whether `fma_int16` does enough more in a cycle than `fma` to pay for rounding.

        Two instructions need two multipliers, and a third unit to add. Haswell, Broadwell and
        Zen 1 and 2 have one multiplier, and Intel has only two units for 512 bits.
        """
        return self.has_int16_dots or (self.name == "avx2" and self.cpu in ("skylake", "znver3"))

    @property
    def int8_pairs_saturate(self) -> bool:
        """Whether `fma_int8` passes through sums of two products in 16 bits."""
        needed = {8: "avx2", 16: "avx512bw"}.get(self.lanes)
        return bool(needed and self.has(needed)) and not self.has_int16_dots

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "+avx2,+fma,+f16c"
_AVX512 = _AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"

# Best first. As they stand these cross-compile; `host_targets` fits them to this machine.
TARGETS = {
    "avx512": Target("avx512", 16, 32, _X86, "x86-64-v4", _AVX512),
    "avx2": Target("avx2", 8, 16, _X86, "x86-64-v3", _AVX2),
    "neon": Target("neon", 4, 32, "aarch64-unknown-linux-gnu", "generic", "+neon"),
    "generic": Target("generic", 4, 16, _X86, "generic", ""),
}


@cache
@attempting("identify this CPU")
def host_targets() -> dict[str, Target]:
    """The targets that this CPU can execute, best first."""
    with build_lock:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        present = llvm.get_host_cpu_features() if triple.startswith("x86_64") else llvm.FeatureMap()
    found = {}
    if triple.startswith("x86_64"):
        for name, excluded in ("avx512", ""), ("avx2", ",-avx512f"):
            if all(present.get(flag[1:]) for flag in TARGETS[name].features.split(",")):
                # The whole list, since a hypervisor may hide features that the CPU's name implies.
                # Without the last one, LLVM splits the int16 dot product in two.
                features = present.flatten() + excluded + ",+fast-dpwssd"
                # Intel has the bfloat16 dot product too, but at no gain over its two FMA units.
                pairs = name == "avx512" and bool(present.get("avx512bf16")) and "znver" in cpu
                found[name] = replace(
                    TARGETS[name], triple=triple, cpu=cpu, features=features, has_fast_pairs=pairs
                )
    elif triple.startswith(("aarch64", "arm64")):
        dots = ",+dotprod" if "dot" in machine.current.features else ""
        found["neon"] = replace(TARGETS["neon"], triple=triple, features="+neon" + dots)
    return found | {"generic": replace(TARGETS["generic"], triple=triple)}


_current: Target | None = None


def target() -> Target:
    """The target in use: the one that `OPFORGE_ISA` names, or else the host's best."""
    global _current
    if _current is None:
        available = host_targets()
        name = os.environ.get("OPFORGE_ISA") or next(iter(available))
        if name not in available:
            problem = "is not supported by this CPU" if name in TARGETS else "is unknown"
            raise KernelError(f"OPFORGE_ISA={name} {problem}; choose from {', '.join(available)}")
        _current = available[name]
    return _current


@contextmanager
def use_target(chosen: Target) -> Iterator[None]:
    """Switches the whole process to another target, for tests and for reading assembly."""
    global _current
    previous, _current = _current, chosen
    try:
        with machine.substituted(chosen):
            yield
    finally:
        _current = previous
