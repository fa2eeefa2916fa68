"""PyTorch's own samples of every operator, on the npu and on the CPU, forward and backward."""

import itertools
import zlib
from contextlib import ExitStack

import pytest
import torch
import torch_npu
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import opforge

pytestmark = pytest.mark.filterwarnings("ignore")

MISSES = dict.fromkeys(
    ("to_sparse", "sparse.sampled_addmm", "sparse.mm.reduce"), "the device has no sparse tensors"
)
# The device draws our dropout masks, so for these the CPU has to as well, and rounds otherwise.
DROPOUTS = {
    f"nn.functional.{name}"
    for name in ("dropout", "multi_head_attention_forward", "scaled_dot_product_attention")
}
UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
}


def moved(value, device):
    """With the same strides, offset and storage around it, which some operators look at."""
    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided:
        return value.to(device)
    storage = value.untyped_storage().clone().to(device=device)
    twin = torch.empty(0, dtype=value.dtype, device=device)
    twin.set_(storage, value.storage_offset(), value.shape, value.stride())
    return (twin.conj() if value.is_conj() else twin).requires_grad_(value.requires_grad)


def outcome(run, op, sample, device):
    """The results, and the gradients for cotangents that do not depend on the device."""
    input, args, kwargs = tree_map(
        lambda each: moved(each, device), (sample.input, sample.args, sample.kwargs)
    )
    if op.name == "tensor_split":  # takes its indices on the CPU, whatever the device
        args = sample.args
    if op.name in ("arange", "linspace", "logspace"):  # their samples leave it out
        kwargs["device"] = device
    torch.manual_seed(0)
    results = run(input, *args, **kwargs)
    if not torch.is_grad_enabled():
        return tree_leaves(results)
    leaves = [each for each in tree_leaves((input, args, kwargs)) if is_differentiable(each)]
    outputs = list(filter(is_differentiable, tree_leaves(sample.output_process_fn_grad(results))))
    if not (leaves and outputs):
        return tree_leaves(results)
    source = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(each.shape, generator=source).to(each) for each in outputs]
    return tree_leaves(
        (results, torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True))
    )


def is_differentiable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def agree(op, found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs)
        elif op.name in UNINITIALISED:
            assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
        else:
            assert ours.is_npu or op.name in ("cpu", "to")
            limits = {"rtol": 1e-5, "atol": 1e-4} if op.name in DROPOUTS else {}
            torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True, **limits)


def into_out(op):
    """Writes into empty tensors, which have to grow."""

    def run(*args, **kwargs):
        out = tree_map(lambda each: each.new_empty(0), op(*args, **kwargs))
        op(*args, **kwargs, out=out)
        return out

    return run


def in_place_and_blocked(op):
    def run(input, *args, **kwargs):
        if input.is_npu:
            torch_npu.npu_format_cast_(input, torch_npu.Format.FRACTAL_NZ)
        op.inplace_variant(input, *args, **kwargs)
        return input

    return run


def compare(op, dtype, most):
    needs_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    needs_grad &= dtype.is_floating_point or dtype.is_complex
    samples = op.sample_inputs("cpu", dtype, requires_grad=needs_grad)
    writers = [into_out(op)] * op.supports_out + [in_place_and_blocked(op)] * bool(
        op.inplace_variant and op.name not in DROPOUTS  # in place, the CPU keeps stock's mask
    )
    with ExitStack() as stack:
        if op.name in DROPOUTS:
            stack.enter_context(opforge.accelerate())
            stack.enter_context(opforge.backend("cpu"))
        for sample in itertools.islice(samples, most):
            agree(op, *(outcome(op, op, sample, device) for device in ("npu", "cpu")))
            for writer in writers:
                with torch.no_grad():
                    try:
                        expected = outcome(writer, op, sample, "cpu")
                    except (
                        AttributeError,
                        RuntimeError,
                        TypeError,
                    ):  # this sample does not suit that form
                        continue
                    agree(op, outcome(writer, op, sample, "npu"), expected)


def cases(dtype, share=1):
    for op in op_db:
        name = op.full_name
        is_for_cpu = op.supports_dtype(dtype, "cpu") and not name.startswith("jiterator")
        if is_for_cpu and zlib.crc32(name.encode()) % share == 0:
            marks = [pytest.mark.xfail(reason=MISSES[name], strict=True)] if name in MISSES else []
            yield pytest.param(op, dtype, id=f"{name}-{str(dtype)[6:]}", marks=marks)


@pytest.mark.parametrize(("op", "dtype"), list(cases(torch.float32, share=8)))
def test_a_sample(op, dtype):
    compare(op, dtype, most=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "dtype"), [*cases(torch.float32), *cases(torch.int64), *cases(torch.complex64)]
)
def test_all(op, dtype):
    compare(op, dtype, most=None if dtype is torch.float32 else 5)
