"""The old tensor types, such as `torch.npu.FloatTensor`."""

from typing import Any

import torch


class _TensorType(type):
    dtype: torch.dtype
    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        hosts = (arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args)
        return cls.on_cpu(*hosts).npu(device)

    def __instancecheck__(cls, value: Any) -> bool:
        is_here = isinstance(value, torch.Tensor) and value.device.type == "npu"
        return is_here and value.dtype is cls.dtype


_KINDS = "BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"
__all__ = [f"{kind}Tensor" for kind in _KINDS]

for _name in __all__:
    _on_cpu = getattr(torch, _name)
    # `Tensor.type` goes by the name of the class.
    globals()[_name] = _TensorType(
        f"torch.npu.{_name}", (), {"dtype": _on_cpu.dtype, "on_cpu": _on_cpu, "is_npu": True}
    )
