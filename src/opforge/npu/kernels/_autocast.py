"""`torch.autocast("npu")`, with CUDA's lists, less the operators that `torch_npu` leaves out."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..bindings import _internals

_LOWERED = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum
    mm mv linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
    scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp norm.Scalar norm.ScalarOpt_dim
"""
_FLOAT32_UNLESS_TOLD = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and value.device.type == "npu"
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _lowered(*_: Any) -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def _float32(*_: Any) -> torch.dtype:
    return torch.float32


def _float32_unless_told(*values: Any) -> torch.dtype | None:
    return None if any(isinstance(value, torch.dtype) for value in values) else torch.float32


def _widest(*values: Any) -> torch.dtype:
    is_narrow = all(value.dtype is _lowered() for value in values if _is_eligible(value))
    return _lowered() if is_narrow else torch.float32


def _run(op: Any, policy: Callable[..., torch.dtype | None], *args: Any, **kwargs: Any) -> Any:
    with _internals.without_autocast():
        dtype = policy(*args, *kwargs.values())
        return op(*(args if dtype is None else _cast(args, dtype)), **kwargs)


def _refuse_binary_cross_entropy(*_: Any) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


def rules() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yields the name of each operator that autocast changes, and its kernel."""
    yield "aten::binary_cross_entropy", _refuse_binary_cross_entropy
    for names, policy in (
        (_LOWERED, _lowered),
        (_FLOAT32, _float32),
        (_FLOAT32_UNLESS_TOLD, _float32_unless_told),
        (_WIDEST, _widest),
    ):
        for name in names.split():
            yield f"aten::{name}", partial(_run, _internals.operator(f"aten::{name}"), policy)


def register(libraries: dict[str, torch.library.Library]) -> None:
    libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, kernel in rules():
        _internals.implement(libraries["aten"], name, kernel, "AutocastPrivateUse1")
