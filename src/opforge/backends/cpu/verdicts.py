"""Where PyTorch's product is the faster. Each verdict is the reason, or None if ours should run.

Settings can change between any two calls. Whatever remembers a verdict must compare `conditions()`.
"""

from collections.abc import Hashable

import torch

from ...runtime import machine
from ...spec.recurrent import LSTM, Cell
from .tuning import in_pairs

NATIVE = "PyTorch multiplies this dtype natively on this CPU"
LOWERED = "the precision setting lets PyTorch multiply in fewer bits"
ACCELERATE = "PyTorch multiplies on Apple's matrix unit"
FEWER_THREADS = "PyTorch has more threads than our kernels can use"
UNMEASURED = "our product is not known to match PyTorch's on this CPU"
EVEN = "PyTorch multiplies this shape as fast as we do"

# Our products widen 16-bit values to float32. With these instructions, oneDNN's need not.
_NATIVE = {
    torch.bfloat16: frozenset(["avx512_bf16", "amx_bf16", "bf16"]),
    torch.float16: frozenset(["avx512_fp16", "amx_fp16", "fp16_arith"]),
}
# With these, oneDNN multiplies float32 operands in a format that the precision setting may allow.
_LOWERING = {"bf16": frozenset(["amx_bf16", "bf16"]), "tf32": frozenset(["amx_fp16"])}
_ANY_LOWERING = frozenset().union(*_LOWERING.values())

_FEW_ROWS, _SHALLOW, _MANY = 16, 48, 48  # bounds of the classes in `shape_loses_to_torch`

# A recurrent layer gains by its fused steps, until their products outweigh that. A step of stock's
# costs 12 us and more beside them, which is our time for 2^19 multiply-adds, and up to 2^24 we are
# 1.25 times as fast or more when the two products are equally fast (Zen 3).
_LARGEST_STEP_BESIDE_FASTER, _LARGEST_STEP_BESIDE_UNMEASURED = 1 << 19, 1 << 24


def _onednn_has(features: frozenset[str]) -> bool:
    host = machine.current
    is_present = host.has_onednn and not features.isdisjoint(host.features)
    return is_present and bool(torch.backends.mkldnn.enabled)


def _is_native(dtype: torch.dtype) -> bool:
    return dtype in _NATIVE and _onednn_has(_NATIVE[dtype])


def _is_lowered(operation: str) -> bool:
    """`set_float32_matmul_precision` and every `fp32_precision` above this one show in it."""
    if not _onednn_has(_ANY_LOWERING):
        return False
    precision = getattr(torch.backends.mkldnn, operation).fp32_precision
    return _onednn_has(_LOWERING.get(precision, frozenset()))


def _has_fewer_threads() -> bool:
    return machine.current.kernel_threads() < torch.get_num_threads()


def conditions() -> Hashable:
    """All that the verdicts go by, other than their arguments and torch's number of threads."""
    host = machine.current
    if host.features.isdisjoint(_ANY_LOWERING):
        return host, host.kernel_threads()
    settings = torch.backends.mkldnn.enabled, _is_lowered("matmul"), _is_lowered("rnn")
    return host, host.kernel_threads(), settings


def loses_to_torch(dtype: torch.dtype, depth: int, is_steady: bool = False) -> str | None:
    """Why PyTorch's product is so far ahead that fusing other work with ours cannot make up for it.

    A steady verdict leaves out the threads and the precision, which may differ in a recomputation.
    """
    if dtype is torch.float32:
        if machine.current.blas == "accelerate":
            return ACCELERATE
        if not is_steady and _is_lowered("matmul"):
            return LOWERED
    elif _is_native(dtype) and not in_pairs(dtype, depth):
        return NATIVE
    return FEWER_THREADS if not is_steady and _has_fewer_threads() else None


def _is_unmeasured(dtype: torch.dtype) -> bool:
    """Whether PyTorch has the instructions that we have, on a CPU that we are not tuned for.

    We are tuned on AMD's AVX2 cores, beside MKL. On Ice Lake our float32 products have 0.87 to 0.98
    times the speed of PyTorch's, and nothing else has been timed.
    """
    if dtype is not torch.float32:
        return _is_native(dtype)
    host = machine.current
    is_avx2 = "avx2" in host.features and "avx512_f" not in host.features
    return not (host.vendor == "AMD" and is_avx2 and host.blas == "mkl")


def product_loses_to_torch(dtype: torch.dtype) -> str | None:
    """For a product with nothing fused to it."""
    return loses_to_torch(dtype, 0) or (UNMEASURED if _is_unmeasured(dtype) else None)


def shape_loses_to_torch(
    batches: int, rows: int, columns: int, depth: int, is_turned: bool
) -> str | None:
    """For a float32 product, whose left operand `is_turned` if its rows are the adjacent axis.

    In these classes we have 0.7 to 1.1 times the speed of MKL, and cannot count on more (Zen 3).
    """
    if rows <= _FEW_ROWS and depth < _SHALLOW and columns > rows:
        return EVEN  # all stores, with too few terms to pay for setting up a tile
    if rows == 1 or (columns == 1 and not is_turned):
        # Bound by memory. We gain by using more threads on one matrix than MKL does.
        return EVEN if batches > 1 or torch.get_num_threads() == 1 else None
    # Both are near the peak, and we transpose the left operand again for each block of columns.
    return EVEN if is_turned and min(rows, columns) > _MANY and depth > 2 * _MANY else None


def recurrence_loses_to_torch(
    cell: Cell, dtype: torch.dtype, rows: int, weights: int, is_steady: bool
) -> str | None:
    """For a layer with this many rows in a mean step, and elements in a direction's two matrices.

    It does not depend on grad mode, and if steady, on nothing else that a recomputation may change.
    """
    # Stock's LSTM is oneDNN's in both passes, and our backward pass never takes terms in pairs.
    reason = loses_to_torch(dtype, 1 if cell is LSTM else 0, is_steady)
    if reason in (NATIVE, LOWERED):
        return reason
    if cell is LSTM and dtype is torch.float32 and not is_steady and _is_lowered("rnn"):
        return LOWERED
    work = (rows + 4) * weights  # fetching a weight takes as long as four rows' arithmetic on it
    if reason and work > _LARGEST_STEP_BESIDE_FASTER:
        return reason
    return UNMEASURED if work > _LARGEST_STEP_BESIDE_UNMEASURED and _is_unmeasured(dtype) else None
