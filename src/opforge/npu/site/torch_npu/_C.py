"""The part of the extension module that other projects call."""

from opforge.npu.plugin._missing import lacking
from opforge.runtime.internals import use_count_at as _storage_Use_Count

__all__ = ["_storage_Use_Count"]
__getattr__ = lacking(__name__)
