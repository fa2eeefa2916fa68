"""`torch.nn`'s modules on our kernels, with the same arguments and state dicts."""

from ._modules import GRU, GRUCell, LayerNorm, Linear

__all__ = ["GRU", "GRUCell", "LayerNorm", "Linear"]

for _module in GRU, GRUCell, LayerNorm, Linear:
    _module.__module__ = __name__  # pickles name the public place, which will not move
