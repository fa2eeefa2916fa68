"""What programs ask about Huawei's toolkit, CANN, which is not here."""

from opforge.npu.device._settings import CANN_VERSION
from opforge.npu.plugin._missing import lacking

__all__ = ["get_cann_version"]
__getattr__ = lacking(__name__)


def get_cann_version(module: str = "CANN") -> str:
    return CANN_VERSION
