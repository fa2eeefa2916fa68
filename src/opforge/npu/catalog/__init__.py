"""The `torch_npu` operators that exist only on the device. `declaring` says how to add one."""

from . import (
    attention,
    attention_gradient,
    caches,
    collectives,
    experts,
    grouped,
    quantisation,
    rotary,
    small,
)
