import unittest
from collections.abc import Callable
from typing import Any

from opforge.npu.plugin._missing import lacking

from ..npu import utils

__all__ = ["skipIfUnsupportMultiNPU"]
__getattr__ = lacking(__name__)


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Any], Any]:
    has_enough = utils.device_count() >= npu_number_needed
    return unittest.skipUnless(has_enough, f"needs {npu_number_needed} npu devices")
