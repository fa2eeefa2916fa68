"""`accelerate()`: stock aten operators, served by our kernels."""

from ._switch import accelerate, restore
