"""However a quantised weight is written, aliased or moved, the result is right or it raises."""

import copy

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from quantised_models import (
    TOKENS,
    Model,
    R,
    assert_near,
    both,
    is_quantised,
    reloaded,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from transformers.pytorch_utils import Conv1D

import opforge
from opforge.testing.tolerance import WEIGHT_ERROR, relative_error

LAYERS = {
    "Linear": lambda: nn.Linear(128, 48),
    "Conv1D": lambda: Conv1D(48, 128),
    "Conv2d": lambda: nn.Conv2d(64, 16, 2),
}
WRITES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data": lambda layer, new: setattr(layer.weight, "data", new),
    "load": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
}
every_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def frozen_bytes(values, weights):
    layer = nn.Linear(*values.shape[::-1])
    layer.weight.data = values.clone()
    return opforge.freeze(layer, weights).weight.packed


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        "w.requires_grad_()",
        "w.requires_grad = True",
        "w.data += 1",
        "w.mul_(2)",
        "w[3] = 0",
        "w[:16].copy_(torch.ones(16, 64))",
        "w.data.view(-1)[5:9].zero_()",
        "w.T[0].fill_(1)",
        "w.unbind()[0].add_(1)",
        "w.unsafe_chunk(2)[0].zero_()",
        "w.unsafe_split(8, 1)[1].zero_()",
        "w.view(-1).unsafe_split_with_sizes([96, 4000])[0].zero_()",
        "torch.ops.aten._unsafe_view(w, (-1,)).zero_()",
        "w.apply_(abs)",
        "torch.ones(64, 64).map_(w, max)",
        "torch.empty(0).set_(w)",
        "w.data = torch.empty(0)",
        "w.data = w.to(torch.float8_e4m3fn)",
        "w.detach().numpy()[0] = 1",
        "torch._foreach_add_([w], 1)",
        "torch.add(w, 1, out=w)",
        "nn.init.normal_(w)",
        "w.copy_(torch.full((64, 64), torch.nan))",
    ],
)
def test_a_write_that_cannot_be_kept_raises(write, mode):
    w = opforge.freeze(nn.Linear(64, 64), "int8").weight
    before = w.clone()
    with mode(), pytest.raises((RuntimeError, ValueError), match=r"quantised|read-only"):
        exec(write, {"w": w, "torch": torch, "nn": nn})
    assert torch.equal(w, before) and not w.requires_grad


@torch.no_grad()
@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.copy_(new)",
        "layer.weight.data.copy_(new)",
        "layer.weight.data = new",
        "layer.weight = nn.Parameter(new)",
        "layer.load_state_dict({'weight': new}, strict=False)",
        "layer.load_state_dict({'weight': new}, strict=False, assign=True)",
    ],
)
def test_a_whole_new_weight_is_kept(write):
    layer, new, x = opforge.freeze(nn.Linear(64, 64), "int8"), R(64, 64), R(9, 64)
    layer(x)
    exec(write, {"layer": layer, "new": new, "nn": nn})
    assert_near(layer(x), F.linear(x, new, layer.bias))


@both
@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_writing_its_own_values_changes_nothing(build, weights, dtype):
    layer = opforge.freeze(build().to(dtype), weights)
    before = layer.weight.packed.clone()
    for write in WRITES.values():
        for read in torch.clone, lambda w: w.clone().double(), lambda w: w.float() + 0:
            write(layer.to(dtype), read(layer.weight))
            assert torch.equal(layer.weight.packed, before)


@both
@every_write
def test_floats_near_the_original_get_the_bytes_of_freeze(write, weights):
    stock = nn.Linear(128, 48)
    original = stock.weight.data
    for scale in 0, 1e-4, 1e-2, 1:
        layer = opforge.freeze(copy.deepcopy(stock), weights)
        write(layer, trained := original + scale * original.std() * R(48, 128))
        assert torch.equal(layer.weight.packed, frozen_bytes(trained, weights))


@both
@every_write
@pytest.mark.parametrize("size", [0.01, 0.4, 0.9, 1.3, 5])
def test_a_change_to_its_own_values_is_kept_or_raises(write, weights, size):
    """`size` is that of the change, relative to the rounding error."""
    layer = opforge.freeze(nn.Linear(256, 128), weights)
    packed = layer.weight.packed.clone()
    before = layer.weight.double().clone().float()
    change = size * WEIGHT_ERROR[weights] * before.std() * R(128, 256)
    if size < 0.5:
        with pytest.raises(RuntimeError, match=r"would lose the change.*float model"):
            write(layer, before + change)
        assert torch.equal(layer.weight.packed, packed)
    else:
        write(layer, before + change)
        assert ((layer.weight - before) * change).sum() / change.square().sum() > 0.95


@both
def test_rows_that_do_not_change_keep_their_values(weights):
    weight = opforge.freeze(nn.Linear(128, 40), weights).weight
    before, row = weight.clone(), R(1, 128)
    weight.copy_(before.index_copy(0, torch.tensor([39]), row))
    assert torch.equal(weight[:39], before[:39])
    assert relative_error(weight[39:], row) < 1.5 * WEIGHT_ERROR[weights]
    weight.data = torch.cat((before[:39], rows := R(20, 128)))  # as when tokens are added
    assert torch.equal(weight[:39], before[:39])
    assert relative_error(weight[39:], rows) < 1.5 * WEIGHT_ERROR[weights]
    nudged = weight.clone()
    nudged[3, 4] += 1e-4
    with pytest.raises(RuntimeError, match="would lose the change"):
        weight.copy_(nudged)


def test_sparse_floats_are_not_taken_for_an_edit():
    """A row with one term is stored exactly, and so seems to have been copied from the weight."""
    layer = nn.Linear(64, 192)
    sparse = layer.weight.data.mul_(torch.rand(192, 64) < 0.05).bfloat16()
    opforge.freeze(layer, "int8").weight.copy_(sparse)
    assert torch.equal(layer.weight.packed, frozen_bytes(sparse, "int8"))


def test_a_row_may_fill_a_column_that_was_zero():
    layer = nn.Linear(128, 40)
    layer.weight.data[:, 7] = 0
    new = opforge.freeze(layer, "int8").weight.clone()
    new[2, 7] = 0.1
    layer.weight.copy_(new)
    assert abs(layer.weight[2, 7] - 0.1) < 0.005


def test_a_write_between_the_passes_raises():
    layer = opforge.freeze(nn.Linear(64, 64), "int8")
    loss = layer(R(2, 64, requires_grad=True)).sum()
    layer.weight.copy_(R(64, 64))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_layer
@pytest.mark.parametrize(
    "read",
    [
        "w[5]",
        "w[3:9, 2:7]",
        "w[16:]",
        "w[:, 16:].contiguous()",
        "w[3:3]",
        "w.transpose(0, 1)",
        "w.transpose(0, 1)[5:, 3:]",
        "w.transpose(0, 1).contiguous()",
        "w.transpose(0, 1).reshape(-1)",
        "w.view(-1)[70:300:7]",
        "w[None].expand(2, *w.shape)",
        "w.unsafe_chunk(2, 1)[1][4:]",
        "w.view(torch.int16)[3]",
        "w[7:].as_strided((3, 3), (5, 1), 2)",
    ],
)
def test_views_follow_a_write_and_copies_do_not(read, build):
    weight = opforge.freeze(build(), "int8").weight
    plain = weight.clone()
    found, expected = (eval(read, {"w": w, "torch": torch}) for w in (weight, plain))
    assert found.stride() == expected.stride() and torch.equal(found, expected)
    assert torch.equal(copy.deepcopy(found), expected) and torch.equal(reloaded(found), expected)
    plain.copy_(weight.copy_(R(weight.shape)))
    assert torch.equal(found, expected)


def test_nothing_reads_its_missing_memory():
    weight = opforge.freeze(nn.Linear(64, 64), "int8").weight
    with pytest.raises(BufferError, match="holds no floats"):
        torch.from_dlpack(weight)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weight[0])
    assert torch.equal(torch.from_dlpack(weight, copy=True), weight)
    plain = nn.Parameter(R(64, 64))
    plain.data = weight.data
    with pytest.raises(RuntimeError, match=r"assigned to its \.data"):
        plain.sum()
    assert weight.new(2, 3).shape == (2, 3) and weight.new_tensor(1).dtype is weight.dtype


def test_addresses_tell_weights_apart():
    model = opforge.freeze(Model(), "int8")
    assert model.head.weight.data_ptr() == model.embedding.weight.data.data_ptr()
    assert model.head.weight.data_ptr() != model.conv.weight.data_ptr()


def test_a_module_moves_while_a_graph_and_a_view_hold_its_weight():
    layer = opforge.freeze(nn.Conv2d(64, 16, 3, bias=False), "int8")
    x = R(1, 64, 5, 5, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sum(), x)
    result, view = layer(x), layer.weight[0]
    weight = layer.to("cpu").double().float().share_memory().weight
    assert is_quantised(weight) and weight.is_shared() and torch.equal(weight[0], view)
    assert torch.equal(layer(x), result)
    assert torch.equal(*torch.autograd.grad(result.sum(), x), *expected)


@torch.no_grad()
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_to_empty_stays_quantised(device):
    source = opforge.freeze(Model(), "int4")
    model = copy.deepcopy(source).to(device).to_empty(device="cpu")
    model.load_state_dict(source.state_dict())
    assert model.head.weight is model.embedding.weight and is_quantised(model.conv.weight)
    assert torch.equal(model(TOKENS), source(TOKENS))


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@torch.no_grad()
def test_sharding_and_offloading_raise(mesh):
    layer, x = opforge.freeze(nn.Linear(64, 64), "int8"), R(2, 64)
    expected = layer(x)
    with pytest.raises(TypeError, match="as accelerate does to offload"):
        accelerate.cpu_offload(copy.deepcopy(layer))
    with pytest.raises(RuntimeError, match="cannot change a weight"):
        dist.all_reduce(layer.weight)
    for placement in Shard(0), Replicate():
        with pytest.raises(RuntimeError, match="cannot be sharded"):
            distribute_tensor(layer.weight, mesh, [placement])
    with pytest.raises(RuntimeError, match="cannot be sharded"):
        fully_shard(copy.deepcopy(layer), mesh=mesh)
    fully_shard(layer, mesh=mesh, ignored_params={layer.weight})
    assert is_quantised(layer.weight) and torch.equal(layer(x), expected)
