"""Fused PyTorch training operators as SIMD kernels. Importing this changes nothing in torch."""

from . import functional, nn, ops
from .nn._frozen import freeze
from .overrides import accelerate, restore
from .routing import backend, explain

__all__ = ["accelerate", "backend", "explain", "freeze", "functional", "nn", "ops", "restore"]
