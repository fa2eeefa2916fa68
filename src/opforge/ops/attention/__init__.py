"""Attention: the two primitives, and the operators with `torch_npu`'s layouts on top of them."""
