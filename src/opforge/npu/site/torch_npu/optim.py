"""The fused optimizers, which compute what their namesakes in `torch.optim` do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from opforge.npu.plugin._missing import lacking

__all__ = ["NpuFusedAdam", "NpuFusedAdamW", "NpuFusedSGD"]
__getattr__ = lacking(__name__)


class _Fused(torch.optim.Optimizer):
    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError(
                "set_to_none must be False, since a fused optimizer keeps its gradients"
            )
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        params = [param for group in self.param_groups for param in group["params"]]
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)


class NpuFusedSGD(_Fused, torch.optim.SGD):
    pass


class NpuFusedAdam(_Fused, torch.optim.Adam):
    """An Adam whose state counts the steps in an int."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for entry in filter(None, self.state.values()):
            entry["step"] = int(entry["step"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            states = [self.state[param] for param in params]
            names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + group["amsgrad"]]
            for param, state in zip(params, states, strict=True):
                if not state:
                    state.update({name: torch.zeros_like(param) for name in names}, step=0)
            moments = [[state[name] for state in states] for name in names]
            options = "amsgrad", "lr", "weight_decay", "eps", "maximize", "decoupled_weight_decay"
            adam(
                params,
                [param.grad for param in params],
                moments[0],
                moments[1],
                moments[2] if group["amsgrad"] else [],
                [torch.tensor(float(state["step"]), device="cpu") for state in states],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in options},
            )
            for state in states:
                state["step"] += 1
        return loss


class NpuFusedAdamW(NpuFusedAdam, torch.optim.AdamW):
    pass
