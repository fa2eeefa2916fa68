"""Helpers built on the operators. Importing `transfer_to_npu` redirects CUDA programs."""

from opforge.npu.plugin._missing import lacking

from . import function, module

__all__ = ["function", "module"]
__getattr__ = lacking(__name__)
