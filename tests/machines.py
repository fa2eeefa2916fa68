"""Descriptions of machines, from what torch and LLVM report on them."""

from dataclasses import replace

from opforge import jit
from opforge.runtime.machine import describe

LINUX = "x86_64-unknown-linux-gnu"
WINDOWS = "x86_64-pc-windows-msvc"
ARM_LINUX = "aarch64-unknown-linux-gnu"
MACOS = "arm64-apple-darwin23.0.0"

_AVX2 = "avx2", "fma3", "f16c"
_AVX512 = *_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"
_ZEN = *_AVX2, "sse4a"
_ZEN_4 = *_AVX512, "sse4a", "avx512_vnni", "avx512_bf16"
_AMX = *_AVX512, "avx512_vnni", "avx_vnni", "avx512_bf16", "avx512_fp16", "amx_bf16"
_ARM_8_2 = "neon", "atomics", "dot", "fp16_arith"
_ARM_8_6 = *_ARM_8_2, "bf16", "i8mm"


def _machine(core, features, l2_kilobytes, triple=LINUX, blas="mkl"):
    capabilities = {
        "architecture": "x86_64" if triple.startswith("x86_64") else "arm64",
        "l2_cache_size": l2_kilobytes << 10,
        "amx_bf16": False,
        **dict.fromkeys(features, True),
    }
    build = f"Build settings: BLAS_INFO={blas}, USE_CUDA=0"
    described = describe(capabilities, build, has_onednn=triple != MACOS)
    return replace(described, triple=triple, core=core)


ZEN_1 = _machine("znver1", _ZEN, 512)
ZEN_2 = _machine("znver2", _ZEN, 512)
ZEN_3 = _machine("znver3", _ZEN, 512)
ZEN_4 = _machine("znver4", _ZEN_4, 1024)
ZEN_5 = _machine("znver5", (*_ZEN_4, "avx_vnni"), 1024)

SANDY_BRIDGE = _machine("sandybridge", ("avx",), 256)
HASWELL = _machine("haswell", _AVX2, 256)
SKYLAKE = _machine("skylake", _AVX2, 256)
ALDER_LAKE = _machine("alderlake", (*_AVX2, "avx_vnni"), 1280)
SKYLAKE_SERVER = _machine("skylake-avx512", _AVX512, 1024)
ICE_LAKE = _machine("icelake-server", (*_AVX512, "avx512_vnni"), 1280)
SAPPHIRE_RAPIDS = _machine("sapphirerapids", _AMX, 2048)
GRANITE_RAPIDS = _machine("graniterapids", (*_AMX, "amx_fp16"), 2048)

APPLE_M2 = _machine("apple-m2", _ARM_8_6, 16 << 10, MACOS, "accelerate")
CORTEX_A72 = _machine("cortex-a72", ("neon",), 1024, ARM_LINUX, "open")
GRAVITON_2 = _machine("neoverse-n1", _ARM_8_2, 1024, ARM_LINUX, "open")
GRAVITON_3 = _machine("neoverse-v1", _ARM_8_6, 1024, ARM_LINUX, "open")
GRAVITON_4 = _machine("neoverse-v2", _ARM_8_6, 2048, ARM_LINUX, "open")

ZEN_3_ON_WINDOWS = _machine("znver3", _ZEN, 512, WINDOWS)
ZEN_3_WITH_OPENBLAS = _machine("znver3", _ZEN, 512, blas="open")
# A hypervisor may hide some features, here the dot products.
MASKED_ZEN_4 = _machine("znver4", (*_AVX512, "sse4a"), 1024)
# As in a forked child, or with a torch whose thread pool we cannot use.
SERIAL_ZEN_3 = replace(ZEN_3, kernel_threads=lambda: 1)


def forcing(**is_fast):
    """Returns a context in which these kinds of micro-kernel count as fast, or as slow.

    `with forcing(bf16=True):` holds for the target in use, whether or not it has the instruction.
    """
    target = jit.target()
    kinds = {kind: needs for kind, needs in target.tuning.fast_kinds.items() if kind not in is_fast}
    kinds |= {kind: () for kind in is_fast if is_fast[kind]}
    return jit.use_target(replace(target, tuning=target.tuning._replace(fast_kinds=kinds)))
