"""PyTorch's own samples for all that we override, accelerated against stock.

Importing them changes global settings, so `test_process.py` runs this file in a process of its own.
"""

import copy
from contextlib import contextmanager

import pytest
import torch
from helpers import ran, sampled, slow
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import opforge
from opforge.dispatch.routing import KERNEL_DTYPES
from opforge.testing.tolerance import LIMITS, relative_error

pytestmark = pytest.mark.filterwarnings("ignore")
HALF_DTYPES = [dtype for dtype in KERNEL_DTYPES if dtype is not torch.float32]
DROPOUTS = "nn.functional.dropout", "native_dropout_backward"
OPERATORS = {
    *("mm", "bmm", "addmm", "matmul", "nn.functional.linear"),
    *("softmax", "log_softmax", "_softmax_backward_data", "nn.functional.cross_entropy"),
    *("native_layer_norm", "nn.functional.layer_norm", *DROPOUTS),
    *("nn.functional.scaled_dot_product_attention", "nn.functional.multi_head_attention_forward"),
    *("nn.functional.nll_loss", "nn.functional.embedding"),
    *("nn.functional.rms_norm", "nn.functional.gelu", "nn.functional.silu", "tanh"),
    *(f"nn.functional.conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2)),
    "nn.functional.batch_norm",
}
MODULES = {
    *("GRU", "GRUCell", "Linear", "LayerNorm", "Softmax", "LogSoftmax", "CrossEntropyLoss"),
    *("MultiheadAttention", "TransformerEncoderLayer", "RMSNorm", "GELU", "LSTM", "LSTMCell"),
}
operators = [
    op for op in op_db if op.name in OPERATORS and op.variant_test_name != "with_dtype"
]  # that is float64
modules = [each for each in module_db if each.module_cls.__name__ in MODULES]
every_operator = pytest.mark.parametrize("op", operators, ids=lambda op: op.full_name)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, *map(slow, HALF_DTYPES)], ids=str)


@contextmanager
def accelerated():
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        yield calls


def widened(tree):
    def widen(tensor):
        if not tensor.is_floating_point():
            return tensor
        return tensor.detach().double().requires_grad_(tensor.requires_grad)

    tree = tree_map_only(torch.dtype, lambda d: torch.float64 if d.is_floating_point else d, tree)
    return tree_map_only(torch.Tensor, widen, tree)


def outcome(function, args, kwargs, parameters=()):
    """The results and all gradients, for the same cotangents each time."""
    inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    results = [each for each in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(each)]
    live = [each for each in results if each.requires_grad]
    leaves = [each for each in (*inputs, *parameters) if each.requires_grad]
    if not live or not leaves:
        return results
    waves = [torch.arange(each.numel()).sin().bfloat16().view(each.shape) for each in live]
    cotangents = tree_map(lambda wave, result: wave.to(result.dtype), waves, live)
    return [*results, *torch.autograd.grad(live, leaves, cotangents, materialize_grads=True)]


def assert_like_stock(ours, stock, exact, dtype, *, compares_values=True):
    """Samples may be ill-conditioned, so beyond the policy we may be about as far off as stock."""
    for found, theirs, wanted in zip(ours, stock, exact, strict=True):
        assert (found.dtype, found.shape) == (theirs.dtype, theirs.shape)
        if compares_values and relative_error(found, wanted) > LIMITS[dtype]:
            scale = max(float(each.detach().nan_to_num().norm()) for each in exact)
            is_noise = (found.double() - wanted).norm() <= LIMITS[dtype] * scale * 0.1
            assert is_noise or relative_error(found, wanted) <= 4 * relative_error(theirs, wanted)


def test_every_name_was_found():
    assert {op.name for op in operators} == OPERATORS
    assert {info.module_cls.__name__ for info in modules} == MODULES


def drops(op, sample):
    if op.name.endswith("attention_forward"):
        return sample.args[9] > 0 and sample.kwargs.get("training", True)
    return op.name == DROPOUTS[0] or sample.kwargs.get("dropout_p", 0) > 0


@pytest.mark.parametrize(
    ("op", "dtype", "strided"),
    [
        *sampled(operators, [torch.float32], [False, True]),
        *(slow(op, dtype, False) for op in operators for dtype in HALF_DTYPES),
    ],
    ids=lambda value: getattr(value, "full_name", str(value)),
)
def test_operator_samples(op, dtype, strided):
    if dtype not in op.supported_dtypes("cpu"):
        pytest.skip("stock lacks this dtype")
    with_grad, kernels = dtype in op.supported_backward_dtypes("cpu"), set()
    for sample in op.sample_inputs("cpu", dtype, requires_grad=with_grad):
        sample = sample.noncontiguous() if strided else sample
        arguments = (sample.input, *sample.args), sample.kwargs
        stock, exact = outcome(op, *arguments), outcome(op, *widened(arguments))
        with accelerated() as calls:
            ours = outcome(op, *arguments)
        kernels |= ran(calls)
        assert_like_stock(ours, stock, exact, dtype, compares_values=not drops(op, sample))
        assert ours[0].stride() == stock[0].stride() or 1 in ours[0].shape or not ours[0].numel()
    is_stocks = "nll_loss", *["embedding"] * (dtype is not torch.float32)
    is_stocks += ("batch_norm",) * (strided or dtype is not torch.float32)
    assert kernels or op.name.endswith(is_stocks)


@every_operator
def test_operator_out_samples(op):
    for sample in op.sample_inputs("cpu", torch.float32) if op.supports_out else ():
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        if isinstance(expected := op(*args, **kwargs), torch.Tensor):
            for out in torch.empty_like(expected), expected.new_empty(0):
                with accelerated():
                    assert op(*args, **kwargs, out=out) is out
                assert relative_error(out, expected) <= LIMITS[torch.float32]


def assert_same_error(call):
    with pytest.raises(Exception) as stock:
        call()
    with accelerated(), pytest.raises(stock.type) as ours:
        call()
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("op", [op for op in operators if op.error_inputs_func], ids=str)
def test_operator_errors(op):
    for error in op.error_inputs("cpu"):
        sample = error.sample_input
        assert_same_error(lambda sample=sample: op(sample.input, *sample.args, **sample.kwargs))


def built(cls, sample, dtype):
    torch.manual_seed(0)
    module = cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(dtype)
    for each in module.modules():  # masks differ from stock's
        for name in "p", "dropout":
            if isinstance(getattr(each, name, None), float):
                setattr(each, name, 0.0)
    return module


@every_dtype
@pytest.mark.parametrize(
    ("info", "training"),
    sampled(modules, [True, False]),
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_module_samples(info, dtype, training):
    kernels, our_class = set(), getattr(opforge.nn, info.module_cls.__name__, None)
    for sample in info.module_inputs_func(info, "cpu", dtype, True, training):
        arguments = sample.forward_input.args, sample.forward_input.kwargs

        def run(module, arguments=arguments):
            return outcome(module.train(training), *arguments, list(module.parameters()))

        module = built(info.module_cls, sample, dtype)
        stock, exact = run(module), run(copy.deepcopy(module).double(), widened(arguments))
        with accelerated() as calls:
            assert_like_stock(run(module), stock, exact, dtype)
        kernels |= ran(calls)
        if our_class:
            assert_like_stock(run(built(our_class, sample, dtype)), stock, exact, dtype)
    assert kernels


@pytest.mark.parametrize(
    "info", [each for each in modules if each.module_error_inputs_func], ids=lambda info: info.name
)
def test_module_errors(info):
    our_class = getattr(opforge.nn, info.module_cls.__name__, None)
    for error in info.module_error_inputs_func(info, "cpu", torch.float32, False, False):
        made, given = (
            error.module_error_input.constructor_input,
            error.module_error_input.forward_input,
        )

        def call(cls=info.module_cls, made=made, given=given):
            cls(*made.args, **made.kwargs)(*given.args, **given.kwargs)

        assert_same_error(call)
        if our_class:
            with pytest.raises(error.error_type, match=error.error_regex):
                call(our_class)
