"""The `npu` device and the `torch_npu` names. Importing this changes nothing in torch."""

from ._install import install

__all__ = ["install"]
