"""Kernels that are generated from formulas, for the graphs of `torch.compile`."""
