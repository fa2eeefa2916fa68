"""A machine's description, the targets that follow from it, and its profile."""

from dataclasses import replace

import llvmlite.binding as llvm
import machines
import pytest
import torch

from opforge import jit
from opforge.backends.cpu import tuning
from opforge.backends.cpu.gemm.microkernels.table import select
from opforge.jit.launching import run_launch
from opforge.runtime import cpu_families, machine, sources
from opforge.runtime.cpu_profile import Profile
from opforge.testing.tolerance import TF32_ERROR

PROFILES = [value for value in vars(cpu_families).values() if isinstance(value, Profile)]
every_profile = pytest.mark.parametrize("profile", PROFILES, ids=lambda profile: profile.name)


def test_torch_and_llvm_agree_on_the_host():
    assert (machine.host.blas == "mkl") == torch.backends.mkl.is_available()
    if jit.target().is_x86:
        is_present = llvm.get_host_cpu_features()
        assert all(is_present[feature] for feature in machine.host.features)
        best = next(iter(jit.host_targets().values()))
        assert best.name == "generic" or best.features.startswith(is_present.flatten())


def test_a_target_follows_from_the_description():
    masked = replace(machines.MASKED_ZEN_4, absent_features=frozenset(["avx512vnni"]))
    avx512, avx2, generic = jit.targets_of(masked).values()
    assert (avx512.name, avx512.cpu, avx512.l2_bytes) == ("avx512", "znver4", 1 << 20)
    assert "-avx512vnni" in avx512.features.split(",")  # which LLVM would infer from the core
    assert avx512.has("avx512bw") and not avx2.has("avx512bw") and not generic.has("avx2")


@pytest.mark.parametrize(
    ("described", "features", "instruction"),
    [
        (machines.CORTEX_A72, "+neon", "smull"),
        (machines.GRAVITON_2, "+neon,+lse,+dotprod", "sdot"),
        (machines.GRAVITON_3, "+neon,+lse,+dotprod,+i8mm,+slow-paired-128", "smmla"),
        (machines.APPLE_M2, "+neon,+lse,+dotprod,+i8mm", "sdot"),
    ],
    ids=lambda value: getattr(value, "core", ""),
)
def test_arm_code_is_for_its_core_and_has_only_the_reported_features(
    described, features, instruction
):
    neon = jit.targets_of(described)["neon"]
    assert (neon.triple, neon.cpu, neon.features) == (described.triple, described.core, features)
    with jit.use_target(neon):
        assert select(torch.int8).instruction.name == instruction
        assembly = run_launch.assembly((torch.int64, torch.int64))
    assert ("ldaddal" in assembly, "ldaxr" in assembly) == (
        "lse" in features,
        "lse" not in features,
    )
    assert "ldapr" not in assembly  # which these cores' names imply, but nobody has reported


@pytest.mark.parametrize(
    ("described", "name"),
    [
        (machines.ZEN_1, "AMD with AVX2"),
        (machines.ZEN_4, "AMD with AVX-512"),
        (machines.ZEN_5, "AMD Zen 5"),
        (machines.APPLE_M2, "unmeasured CPU, with Accelerate, without oneDNN"),
        (machines.ZEN_3_WITH_OPENBLAS, "AMD with AVX2, without MKL"),
        (machines.ALDER_LAKE, "Intel with AVX2"),
        (machines.ICE_LAKE, "Intel with AVX-512"),
        (machines.GRAVITON_3, "unmeasured CPU"),
    ],
)
def test_each_family_has_its_profile(described, name):
    assert described.profile.name == name


@every_profile
def test_a_profile_is_complete_and_keeps_int16_accurate(profile):
    assert profile.products.keys() == cpu_families.BLANK.products.keys()
    assert profile.convolutions.keys() == cpu_families.BLANK.convolutions.keys()
    assert profile.tunings.keys() >= jit.TARGETS.keys()
    assert profile.measured_on.keys() <= set(Profile._fields)
    assert all(9e-6 * sizes.int16_kc**0.5 < TF32_ERROR for sizes in profile.tunings.values())


@jit.kernel
def _block_kernel(team: jit.Team, out: jit.Pointer):
    out[0] = jit.constant(tuning.max_int16_kc() * tuning.sweep_floats(), jit.INT64)


def test_a_kernels_name_covers_what_tracing_reads_and_not_what_planners_choose(monkeypatch):
    monkeypatch.setattr(sources, "digest_for", lambda _: "as if it were in the package")
    plain = jit.TARGETS["avx2"]

    def symbol(l2_bytes=plain.l2_bytes, **changes):
        tuned = replace(plain, l2_bytes=l2_bytes, tuning=plain.tuning._replace(**changes))
        with jit.use_target(tuned):
            return _block_kernel._symbol((torch.int64,), ())

    assert symbol() == symbol(fast_kinds={"bf16": ()}, work_per_thread=1, kc=1, l2_eighths=1)
    others = symbol(l2_bytes=1), symbol(int16_kc=1), symbol(avoided=("fma",))
    assert len({symbol(), *others}) == 4


@pytest.mark.parametrize("kind", ["bf16", "int16"])
def test_a_kind_can_be_forced_on_any_target(kind):
    for described in machines.ZEN_5, machines.GRAVITON_2:
        for target in jit.targets_of(described).values():
            for is_fast in False, True:
                with jit.use_target(target), machines.forcing(**{kind: is_fast}):
                    assert tuning.is_fast(kind) == is_fast
