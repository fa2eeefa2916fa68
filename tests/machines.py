"""Descriptions of machines, from what torch reports on them."""

from opforge.runtime.machine import describe

_AVX2 = "avx2", "fma3", "f16c"
_AVX512 = *_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"
_ARM = "neon", "fp16_arith", "bf16"


def _machine(name, architecture, features, l2_kilobytes, blas, has_onednn=True):
    capabilities = {"cpu_name": name, "architecture": architecture, "amx_bf16": False}
    capabilities |= dict.fromkeys(features, True) | {"l2_cache_size": l2_kilobytes << 10}
    return describe(capabilities, f"Build settings: BLAS_INFO={blas}, USE_CUDA=0", has_onednn)


ZEN_3 = _machine("AMD EPYC", "x86_64", (*_AVX2, "sse4a"), 512, "mkl")
ZEN_4 = _machine("AMD EPYC", "x86_64", (*_AVX512, "sse4a", "avx512_bf16"), 1024, "mkl")
ALDER_LAKE = _machine("Intel Core i7-12700", "x86_64", _AVX2, 1280, "mkl")
ICE_LAKE = _machine("Intel Xeon Platinum 8375C", "x86_64", _AVX512, 1280, "mkl")
_AMX = *_AVX512, "avx512_bf16", "avx512_fp16", "amx_bf16"
SAPPHIRE_RAPIDS = _machine("Intel Xeon Platinum 8488C", "x86_64", _AMX, 2048, "mkl")
GRANITE_RAPIDS = _machine("Intel Xeon 6975P-C", "x86_64", (*_AMX, "amx_fp16"), 2048, "mkl")
APPLE_M2 = _machine("Apple M2", "arm64", _ARM, 16 << 10, "accelerate", has_onednn=False)
GRAVITON_3 = _machine("Neoverse V1", "arm64", _ARM, 1024, "open")
# As in a forked child, or with a torch whose thread pool we cannot use.
SERIAL_ZEN_3 = ZEN_3._replace(kernel_threads=lambda: 1)
