"""Bad arguments are named in the error, before any launch."""

import math
import re

import helpers
import pytest
import torch
from samples import PARAMS, TENSORS, VALID, Z, filled

import opforge
from opforge import ops

OPTIONAL = {"bias", "grady", "gradh", "out", "pse", "sink"}
ANY_FLOAT = {"mean", "rstd", "pse", "sink"}


def assert_refused(op, message, **changes):
    helpers.assert_refused(getattr(ops, op), message, **VALID[op] | changes)


def test_every_operator_has_valid_arguments():
    assert set(VALID) == set(ops.__all__)


@pytest.mark.parametrize(("op", "name"), TENSORS)
def test_each_tensor_is_checked(op, name):
    getattr(ops, op)(**filled(op))  # so that a remembered call is in the way
    tensor, word = VALID[op][name], rf"\b{name}\b"
    others = [each for each in VALID[op].values() if torch.is_tensor(each) and each is not tensor]
    if op != "npu_confusion_transpose":
        assert_refused(op, word, **{name: tensor.int()})
    if others:
        devices = "Expected all tensors to be on the same device, but found at least two devices,"
        assert_refused(op, devices, **{name: tensor.to("meta")})
    mixes = name in ANY_FLOAT or op == "npu_add_layer_norm"
    if any(each.is_floating_point() for each in others) and not mixes:
        assert_refused(op, "dtype|of torch", **{name: tensor.double()})
    if name not in OPTIONAL and not (name == "weight" and re.search("norm|loss", op)):
        assert_refused(op, word, **{name: None})


def is_tied(op, name):
    """Whether its last size has to fit something."""
    is_free = op in ("npu_gelu", "npu_fast_gelu", "_npu_dropout") or name in ("out", "value")
    return not is_free and (op, name) != ("npu_dropout_do_mask", "self")


@pytest.mark.parametrize(("op", "name"), [each for each in TENSORS if is_tied(*each)])
def test_a_short_tensor_is_refused(op, name):
    tensor = VALID[op][name]
    short = tensor[:-1] if name in ("mean", "rstd") else tensor[..., :-1]
    # One argument may decide the sizes that another is then blamed for.
    assert_refused(op, rf"\b{name}\b|shape|params|output_sizes", **{name: short})


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        *(
            (op, {"prob": prob}, "prob must be in [0, 1)")
            for op in ("npu_dropout_with_add_softmax", "npu_dropout_with_add_softmax_backward")
            for prob in (-0.1, 1, math.nan)
        ),
        ("npu_dropout_with_add_softmax", {"dim": 2}, "dim must be in [-2, 1]"),
        ("npu_dropout_with_add_softmax", {"alpha": 1j}, "alpha must be real"),
        ("_log_softmax_backward_data", {"output": Z(2, 1)}, "output must have shape (2, 8)"),
        (
            "npu_layernorm_grad",
            {"normalized_shape": [2, 3, 3]},
            "Given normalized_shape=[2, 3, 3], expected input with shape [*, 2, 3, 3], "
            "but got input of size[10, 5]",
        ),
        ("npu_layernorm_grad", {"normalized_shape": []}, "normalized_shape"),
        ("npu_linear", {"input": Z(4)}, "input must be at least two-dimensional"),
        ("npu_linear", {"weight": Z(4)}, "weight must be at least two-dimensional"),
        ("npu_linear", {"weight": Z(1, 5, 4)}, "weight must have 2 dimensions"),
        ("npu_linear_backward", {"grad": Z(5)}, "grad must be at least two-dimensional"),
        ("npu_gru", {"bias_input": Z(1, 18)}, "bias_input must have shape (18,)"),
        ("npu_gru", {"input": Z(0, 3, 5)}, "input must have at least one step"),
        ("npu_gru", {"seq_length": torch.tensor([1, 5, 2])}, "seq_length must be in [0, 4]"),
        ("npu_gru", {"seq_length": torch.tensor([1, -1, 2])}, "seq_length must be in [0, 4]"),
        ("gru", {"input": Z(4, 5)}, "input must have 3 dimensions"),
        ("gru", {"input": Z(0, 3, 5)}, "sequence length to be larger than 0"),
        ("gru", {"params": PARAMS[:3]}, "params must have 4 tensors"),
        ("gru", {"params": [*PARAMS[:3], Z(17)]}, "params[3] (bias_hh) must have shape (18,)"),
        ("gru", {"hx": Z(3, 3, 6)}, "hx must have shape (1, 3, 6)"),
        ("gru", {"hx": Z(1, 1, 6)}, "hx must have shape (1, 3, 6)"),
        ("gru", {"bidirectional": True}, "hx must have shape (2, 3, 6)"),
        ("gru", {"dropout": 1.5}, "dropout must be in [0, 1]"),
        ("gru", {"num_layers": 0}, "num_layers must be positive"),
    ],
)
def test_messages(op, changes, message):
    assert_refused(op, re.escape(message), **changes)


@pytest.mark.parametrize("sizes", [[3, 2], [3, 1, 2], [3, 4, -1], [2, 2, 2], []])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_batch_sizes_are_checked(sizes, requires_grad):
    data, sizes = Z(6, 5, requires_grad=requires_grad), torch.tensor(sizes, dtype=torch.int64)
    with pytest.raises(RuntimeError, match=r"batch_sizes|hx"):
        ops.gru(data, sizes, Z(1, 3, 6), PARAMS, True, 1, 0.0, False, False)


def test_a_refused_out_is_left_as_it_was():
    out = torch.ones(3)
    assert_refused("_log_softmax_backward_data", "dim", dim=5, out=out)
    assert out.tolist() == [1, 1, 1]


def test_freed_storage_is_an_error_and_not_a_crash():
    weight = Z(6, 4)[1:]
    weight.untyped_storage().resize_(0)
    assert_refused("npu_linear", "storage was freed", weight=weight)


def test_a_forced_back_end_that_cannot_run_raises():
    doubles = {name: tensor.double() for name, tensor in VALID["npu_linear"].items()}
    with opforge.backend("cpu"):
        assert_refused("npu_linear", "cpu back end: no kernel for torch.float64", **doubles)
    with opforge.backend("triton"):
        assert_refused("npu_linear", "triton back end: .*(TRITON_INTERPRET|not installed)")
    with pytest.raises(ValueError, match="name must be one of"):
        opforge.backend("gpu")


def test_a_mask_with_freed_storage_is_an_error():
    mask = Z(16).byte()
    mask.untyped_storage().resize_(0)
    assert_refused("npu_dropout_with_add_softmax_backward", "mask was freed", mask=mask)
