"""Operators that belong to no family."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ...ops.gemm._grouped import multiply
from ...ops.pointwise._adam import check_state
from .declaring import FLOAT, INDEX, device_operator, require
from .products import even_ends


@device_operator("npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def top_k_top_p(
    logits: Annotated[Tensor, FLOAT, "B V"],
    p: Annotated[Tensor | None, FLOAT, "B"],
    k: Annotated[Tensor | None, INDEX, "B"],
) -> Tensor:
    """Sets to `-inf` what is below each row's `k` largest, and then the smallest values whose
    probabilities add up to at most `1 - p`.
    """
    rising, order = widened(logits).sort(stable=True)
    if k is not None:
        check.within("k", k, 1, logits.shape[1] + 1)
        least = rising.gather(1, logits.shape[1] - k.long()[:, None])
        rising = rising.masked_fill(rising < least, -torch.inf)
    if p is not None:
        is_cut = rising.softmax(1).cumsum(1) <= 1 - widened(p)[:, None]
        is_cut[:, -1:] = False
        rising = rising.masked_fill(is_cut, -torch.inf)
    return rising.scatter(1, order, rising).to(logits.dtype)


@device_operator("""npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1,
    float alpha=1.702, float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor""")
def clipped_swiglu(
    x: Annotated[Tensor, FLOAT, "... H"],
    dim: int,
    alpha: float,
    limit: float,
    bias: float,
    interleaved: bool,
) -> Tensor:
    """Returns `a * sigmoid(alpha * a) * (b + bias)`, where `a` is at most `limit` and `b` is within
    it. They are the even and odd entries of `dim`, or its halves.
    """
    axis = check.axis(dim, x)
    require(x.shape[axis] % 2 == 0, "x", f"have an even size at dim {dim}", x)
    half = x.shape[axis] // 2
    a, b = (
        widened(x)
        .unflatten(axis, (half, 2) if interleaved else (2, half))
        .unbind(axis + interleaved)
    )
    a = a.clamp(max=limit)
    return (a * (alpha * a).sigmoid() * (b.clamp(-limit, limit) + bias)).to(x.dtype)


@device_operator("npu_silu(Tensor self) -> Tensor", is_composite=True)
def silu(self: Annotated[Tensor, FLOAT]) -> Tensor:
    """Applies `F.silu`, and is differentiable."""
    return F.silu(self)


@device_operator("npu_silu_(Tensor(a!) self) -> Tensor(a!)", is_composite=True)
def silu_(self: Annotated[Tensor, FLOAT]) -> Tensor:
    """Applies `F.silu` in place."""
    return F.silu(self, inplace=True)


@device_operator(
    "npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()",
    is_composite=True,
    ignored="self dependency max_size offset",
)
def prefetch() -> None:
    """Does nothing, since it is a hint to the chip's cache."""


def _in_rows(flat: Tensor, size: int) -> Tensor:
    require(size > 0 and len(flat) % size == 0, "size", f"divide {len(flat)}", size)
    return flat.view(size, len(flat) // size)


@device_operator("npu_sign_bits_pack(Tensor self, int size) -> Tensor")
def sign_bits_pack(self: Annotated[Tensor, FLOAT, "N"], size: int) -> Tensor:
    """Returns `self >= 0` as bits, the lowest first, in `size` rows of bytes."""
    bits = F.pad((self >= 0).long(), (0, -len(self) % 8)).view((len(self) + 7) // 8, 8)
    return _in_rows((bits << torch.arange(8, device=self.device)).sum(1).to(torch.uint8), size)


@device_operator("npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor")
def sign_bits_unpack(
    input: Annotated[Tensor, (torch.uint8,), "N"], size: int, dtype: torch.dtype
) -> Tensor:
    """Returns the bits of `npu_sign_bits_pack` as 1 and -1, in `size` rows."""
    require(dtype in FLOAT, "dtype", "be a float", dtype)
    bits = input[:, None] >> torch.arange(8, device=input.device) & 1
    return _in_rows((2 * bits - 1).flatten().to(dtype), size)


@device_operator("""npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None,
    Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None,
    int? batch_split_factor=1) -> Tensor""")
def transpose_batchmatmul(
    input: Annotated[Tensor, FLOAT, "A B C"],
    weight: Annotated[Tensor, FLOAT, "D E F"],
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
) -> Tensor:
    """Returns a batch of products of the permuted operands, as (rows, batch, columns)."""
    for name, order in ("perm_x1", perm_x1), ("perm_x2", perm_x2):
        require(not order or sorted(order) == [0, 1, 2], name, "order the three axes", order)
    require(not perm_y or perm_y == [1, 0, 2], "perm_y", "be [1, 0, 2]", perm_y)
    left, right = input.permute(perm_x1 or (0, 1, 2)), weight.permute(perm_x2 or (0, 1, 2))
    check.alike(input=left, weight=right)
    check.shape((len(left), left.shape[2], right.shape[2]), weight=right)
    sums = multiply(rows := left.flatten(0, 1), right, even_ends(rows, len(left)))
    return sums.view(*left.shape[:2], right.shape[2]).transpose(0, 1)


_ADAM = """(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar beta2,
    Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov"""


@device_operator(f"npu_apply_adam{_ADAM}) -> (Tensor, Tensor, Tensor)", is_composite=True)
def apply_adam(**others: Any) -> None:
    """Raises, since the step works in place."""
    raise check.ArgumentError("npu_apply_adam works in place, and needs out=(var, m, v)")


@device_operator(
    f"""npu_apply_adam.out{_ADAM}, *, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v)
    -> (Tensor(a!), Tensor(b!), Tensor(c!))""",
    is_composite=True,
    ignored="use_locking",
)
def apply_adam_out(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_nesterov: bool | None,
    var: Tensor,
    m: Tensor,
    v: Tensor,
) -> tuple[Tensor, ...]:
    """Takes a step of Adam on `out=(var, m, v)`, at the rate `lr * sqrt(1 - beta2_power) / (1 -
    beta1_power)`. Powers of 1 make that infinite or NaN.
    """
    check_state({"var": var, "m": m, "v": v}, {"grad": grad})
    first, second = torch.tensor([beta1_power, beta2_power], dtype=torch.float64, device="cpu")
    rate = lr * (1 - second).sqrt() / (1 - first)
    grad = widened(grad)
    mean = beta1 * widened(m) + (1 - beta1) * grad
    square = beta2 * widened(v) + (1 - beta2) * grad * grad
    direction = beta1 * mean + (1 - beta1) * grad if use_nesterov else mean
    return (
        var.copy_(var - rate * direction / (square.sqrt() + epsilon)),
        m.copy_(mean),
        v.copy_(square),
    )
