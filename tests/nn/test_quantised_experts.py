"""The stacked weights of a mixture of experts are quantised, run on their bytes, and are stored."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import ran
from quantised_models import (
    TOKENS,
    R,
    assert_near,
    both,
    exact_twin,
    is_quantised,
    reloaded,
)
from torch.utils._python_dispatch import TorchDispatchMode

import opforge
from opforge.hf import OpforgeConfig
from opforge.testing.tolerance import WEIGHT_ERROR, relative_error

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 72,
        "shared_expert_intermediate_size": 64,
    },
    "gpt_oss": {"num_local_experts": 6, "head_dim": 32},
    "llama4_text": {"num_local_experts": 6, "head_dim": 32},
    "jetmoe": {"num_local_experts": 6, "kv_channels": 32},
}


def build(family="mixtral", **options):
    config = hf.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = hf.AutoModelForCausalLM.from_config(config, **options).eval()
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):
            weight.data.normal_(std=0.02)
    return model


def stacks(model):
    return [weight for weight in model.parameters() if weight.dim() == 3]


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(tokens=5):
    """Returns the arguments of a layer of experts."""
    shares, indices = torch.rand(tokens, 6).topk(2)
    return R(tokens, 64), indices, shares


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_is_quantised_as_it_loads_and_is_saved(family, tmp_path):
    """transformers saves Mixtral and Qwen with a matrix for each expert, and merges them again."""
    (stock := build(family)).save_pretrained(tmp_path / "float")
    load = hf.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path / "float", quantization_config=OpforgeConfig("int4"))
    assert stacks(model) and all(map(is_quantised, stacks(model)))
    for weight, original in zip(stacks(model), stacks(stock), strict=True):
        assert relative_error(weight, original) < WEIGHT_ERROR["int4"]
    routers = [weight for weight in model.parameters() if weight.shape == (6, 64)]
    assert routers and not any(map(is_quantised, routers))
    with opforge.explain() as calls:
        found = model(TOKENS).logits
    assert "rows_int4" not in ran(calls)
    assert ("experts_int4" in ran(calls)) == (family != "jetmoe")  # which loops over its experts

    frozen = opforge.freeze(stock, "int4")
    frozen.save_pretrained(tmp_path / "quantised")
    for twin in frozen, load(tmp_path / "quantised"), reloaded(model), copy.deepcopy(model):
        assert torch.equal(twin(TOKENS).logits, found)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_each_projection_is_one_call_and_has_gradients(family, implementation):
    stock = experts_of(build(family, experts_implementation=implementation))
    layer = opforge.freeze(copy.deepcopy(stock), "int8")
    exact = exact_twin(stock, layer)
    exact.config._experts_implementation = "eager"
    x, indices, shares = routed()
    leaves = x.requires_grad_(), shares.requires_grad_()
    with opforge.explain() as calls:
        found = layer(x, indices, shares)
    gate = ["npu_swiglu"] * (family == "mixtral")
    assert [(call.op, call.backend) for call in calls] == [
        (op, "cpu") for op in ("experts_int8", *gate, "experts_int8")
    ]
    expected = exact(x.double(), indices, shares.double())
    grad = R(5, 64)
    assert_near(found, expected, layers=2)
    assert_near(*(torch.autograd.grad(y, leaves, grad) for y in (found, expected)), layers=2)
    # The class's own forward still works, and only batched_mm decodes the weights for it.
    with opforge.explain() as calls:
        assert_near(type(layer).forward(layer, x, indices, shares), expected, layers=2)
    assert ("rows_int8" in ran(calls)) == (implementation == "batched_mm")


@torch.no_grad()
def test_a_recorded_call_serves_other_routes():
    layer = opforge.freeze(experts_of(build()), "int8")
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    first, second = routed(), routed()
    with Recording():
        layer(*first)
    assert seen.count(torch.ops.opforge._quantised_experts.default) == 2
    program = torch.export.export(layer, first)
    assert torch.equal(program.module()(*second), layer(*second))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_compiled_layer_runs_its_products_as_steps(family):
    layer = opforge.freeze(experts_of(build(family)), "int4")
    compiled = torch.compile(layer, backend="opforge", fullgraph=True)
    x, *routes = routed()
    with opforge.explain() as calls:
        found = compiled(x.requires_grad_(), *routes)
    assert "experts_int4" in str(calls) and all(call.backend == "cpu" for call in calls)
    expected = layer(x, *routes)
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_indices_out_of_range_read_nothing(backend):
    stack = opforge.freeze(experts_of(build()), "int8").down_proj
    product = torch.ops.opforge._quantised_experts
    x, indices = R(1, 1, 80), torch.tensor([[5, 6, 7, -1, 1 << 40]])
    with opforge.backend(backend):
        found = product(x, stack.packed, None, indices, 6, 64, 80, 8)[0]
    assert_near(found[0], stack[5].double() @ x[0, 0].double())
    assert not found[1].any() and found[2:].isnan().all()
    with pytest.raises(RuntimeError, match="packed must have at least"):
        product(x, stack.packed, None, indices, 7, 64, 80, 8)


def test_stock_products_read_the_bytes():
    stack = opforge.freeze(experts_of(build()), "int8").down_proj.mT
    values, x = stack.double(), R(6, 3, 80)
    x[2, 1] = 0
    ends = torch.tensor([3, 6, 9, 12, 15, 18], dtype=torch.int32)
    with opforge.explain() as calls:
        grouped = F.grouped_mm(x.flatten(0, 1), stack, offs=ends).view(6, 3, 64)
        products = [grouped, torch.bmm(x, stack), x @ stack]
    assert [call.op for call in calls] == ["experts_int8"] * 3
    assert_near(products, [x.double() @ values.clone()] * 3)
    with pytest.raises(RuntimeError, match="negative"):
        F.grouped_mm(x.flatten(0, 1), stack, offs=ends.flip(0))
    (grad,) = torch.autograd.grad(torch.bmm(x.requires_grad_(), stack).sum(), x)
    assert_near(grad, values.sum(2)[:, None].expand(6, 3, 80))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_views_have_the_values_and_strides_of_floats(family):
    stack = opforge.freeze(experts_of(build(family)), "int8").down_proj
    values = stack.clone()
    views = (
        lambda w: w[-1],
        lambda w: w.mT[2].T,
        lambda w: w[1:3],
        lambda w: w[:, 5:20],
        lambda w: w.mT[:, 5:20],
        lambda w: w[torch.tensor([4, 0])],
        lambda w: w.transpose(0, 1),
        lambda w: w.flatten(0, 1),
        lambda w: w.chunk(2, 2)[1],
    )
    for view in views:
        assert torch.equal(view(stack), view(values))
        assert view(stack).stride() == view(values).stride()
    with pytest.raises(IndexError):
        stack[6]
    with pytest.raises(RuntimeError, match="cannot change"):
        stack[1:3].zero_()


@both
@torch.no_grad()
def test_state_dicts_and_writes(weights):
    stock = experts_of(build("gpt_oss"))
    source = opforge.freeze(copy.deepcopy(stock), weights)
    state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    assert state["down_proj_format"].tolist() == [
        2,
        source.down_proj.form.format.number,
        64,
        80,
        1,
        6,
    ]
    for given, device in (state, "cpu"), (stock.state_dict(), "cpu"), (state, "meta"):
        target = opforge.freeze(experts_of(build("gpt_oss")).to(device), weights)
        target.load_state_dict(given, assign=device == "meta")
        assert torch.equal(target.down_proj.packed, source.down_proj.packed)

    before = target.down_proj.clone()
    target.down_proj.data = torch.cat([before[:5], new := R(1, 80, 64)])
    assert torch.equal(target.down_proj[:5], before[:5])
    assert relative_error(target.down_proj[5:], new) < WEIGHT_ERROR[weights]
    with pytest.raises(RuntimeError, match="would lose"):
        target.down_proj.copy_(target.down_proj + 1e-6 * R(6, 80, 64))
    assert target.bfloat16().down_proj.stack_size == 6

    state["down_proj"].view(6, -1).view(torch.float32)[5, 0] = torch.nan
    with pytest.raises(RuntimeError, match="damaged"):
        source.load_state_dict(state)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("targets", [[], ["experts.down_proj"]])
def test_lora_trains_beside_the_experts_and_on_them(targets):
    model = opforge.freeze(build(), "int8")
    config = peft.LoraConfig(
        target_modules=["v_proj"], target_parameters=targets, init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    model(TOKENS).logits.square().sum().backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert len(trained) == 2 + 2 * len(targets) and all(weight.grad.any() for weight in trained)
    assert all(map(is_quantised, stacks(model)))
