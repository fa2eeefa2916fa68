"""Registers the operators of `torch_npu`, most of whose formulas are in `catalog/`."""
