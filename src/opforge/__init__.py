"""Fused PyTorch training operators as SIMD kernels. Importing this changes nothing in torch."""

# `sources` and `threads` are imported now, since an upgrade or a fork may precede the first kernel.
from . import functional, nn, ops
from .aten import accelerate, restore
from .dispatch.explaining import explain
from .dispatch.routing import backend
from .exported.loading import load
from .nn._blocks import compile_blocks
from .nn._freezing import freeze
from .runtime import sources, threads
from .runtime.memory import empty_cache, memory_stats
from .runtime.release import __version__

__all__ = [
    "accelerate",
    "backend",
    "compile_blocks",
    "empty_cache",
    "explain",
    "freeze",
    "functional",
    "load",
    "memory_stats",
    "nn",
    "ops",
    "restore",
]
