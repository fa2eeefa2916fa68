"""The helpers that Huawei's operator tests are written with."""

from opforge.npu.plugin._missing import lacking

__getattr__ = lacking(__name__)
