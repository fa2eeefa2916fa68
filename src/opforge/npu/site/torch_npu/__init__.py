"""opforge's `torch_npu`: the names of Huawei's PyTorch plugin, on host memory.

opforge is independent of Huawei. `opforge.npu.install()` puts this package on the path.
"""

from importlib import metadata

import torch

from opforge.npu import _registration
from opforge.npu._install import add_to_childrens_path, metadata_folder, refuse_if_harmful
from opforge.npu._layouts import Format
from opforge.npu.catalog.codes import DTYPE_NUMBERS
from opforge.npu.plugin._missing import lacking

from . import _C, npu, optim, profiler, utils

refuse_if_harmful()  # a child process comes here without `install`
add_to_childrens_path(metadata_folder())
_operators = _registration.register(npu)
_operators["fast_gelu"] = _operators["npu_fast_gelu"]
globals().update(_operators | DTYPE_NUMBERS)


def get_npu_format(self: torch.Tensor) -> Format:
    return Format(torch.ops.npu.get_npu_format(self))


__version__ = metadata.version("torch_npu")
__all__ = ["Format", "npu", "optim", "profiler", "utils", *_operators, *DTYPE_NUMBERS]
__getattr__ = lacking(__name__)
