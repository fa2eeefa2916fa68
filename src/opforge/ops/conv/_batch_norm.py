"""Stock's batch norm, and its gradients in training."""

from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs
from ...dispatch.declaring import declare
from ...dispatch.planning import Declined, decline_if

_IS_SMALL = costs.by_size("batch_norm")


def _check(x: Tensor, trains: bool, **vectors: Tensor | None) -> None:
    """Checks a call, and declines one that the kernels do not take.

    Beside a 16-bit input, stock's statistics are float32 only if its parameters are.
    """
    given = check.present(**vectors)
    check.floats(input=x, **given)
    check.shape(x.shape[1:2], **given)
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    if x.dim() < 2 or not is_dense or not 0 < 2 * x.shape[1] <= x.numel():
        raise Declined("the input is strided, or has fewer than two values in a channel")
    wide = torch.promote_types(x.dtype, torch.float32)
    dtypes = {vector.dtype for vector in given.values()} or {x.dtype}
    if dtypes != {wide} or not all(vector.is_contiguous() for vector in given.values()):
        raise Declined("the parameters are strided, or are not float32")
    decline_if(costs.batch_norm_loses, x, trains)


@declare("aten::native_batch_norm", is_small=_IS_SMALL, cpu_only=True)
def forward(
    backend: Backend,
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    trains: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if (mean is None) != (variance is None) or (mean is None and not trains):
        raise check.ArgumentError("running_mean and running_var must both be given")
    _check(x, trains, weight=gain, bias=shift, running_mean=mean, running_var=variance)
    if eps <= 0:
        raise Declined("eps is not positive")
    return backend.batch_norm_forward(
        x, gain, shift, (mean, variance), momentum if trains else None, eps
    )


@declare("aten::native_batch_norm_backward", is_small=_IS_SMALL, cpu_only=True)
def backward(backend: Backend, grad: Tensor, x: Tensor, gain: Tensor | None, *others: Any) -> Any:
    _, _, mean, inverse_deviation, trains, _, needs = others
    if not trains or mean is None or inverse_deviation is None:
        raise Declined("it uses running statistics")
    check.alike(grad_out=grad, input=x)
    check.shape(x.shape, grad_out=grad)
    _check(x, trains, weight=gain, save_mean=mean, save_invstd=inverse_deviation)
    decline_if(costs.batch_norm_backward_loses, x)
    return backend.batch_norm_backward(grad, x, gain, mean, inverse_deviation, needs)
