from opforge.npu.plugin._missing import lacking

from .npu_modules import DropoutWithByteMask

__all__ = ["DropoutWithByteMask"]
__getattr__ = lacking(__name__)
