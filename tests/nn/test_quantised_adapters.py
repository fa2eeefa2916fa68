"""Adapters beside quantised weights stay in float and train, and merging them raises."""

import copy

import peft
import pytest
import torch
import transformers
from helpers import ran
from quantised_models import TOKENS, R, assert_near, is_quantised
from torch import nn

import opforge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUERIES = {"target_modules": ["q_proj"]}
MERGEABLE = {
    "LoRA": lambda: peft.LoraConfig(**QUERIES),
    "LoRA on an embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens"]),
    "DoRA": lambda: peft.LoraConfig(**QUERIES, use_dora=True),
    "IA3": lambda: peft.IA3Config(**QUERIES, feedforward_modules=[]),
    "LoHa": lambda: peft.LoHaConfig(**QUERIES),
    "OFT": lambda: peft.OFTConfig(**QUERIES),
}
PROMPTS = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 8}
ADAPTERS = MERGEABLE | {
    "modules_to_save": lambda: peft.LoraConfig(**QUERIES, modules_to_save=["lm_head"]),
    "prompt tuning": lambda: peft.PromptTuningConfig(**PROMPTS),
    "P-tuning": lambda: peft.PromptEncoderConfig(**PROMPTS, encoder_hidden_size=128),
}


def llama():
    config = transformers.LlamaConfig(
        vocab_size=90,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


@torch.no_grad()
def nudge(model):
    for weight in trained(model):
        weight += 0.05 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_freeze_leaves_adapters_in_float(name, is_training):
    base = llama()
    matrices = [weight for weight in base.parameters() if weight.dim() == 2]
    model = nudge(peft.get_peft_model(base, ADAPTERS[name]()))
    adapters = trained(model)
    opforge.freeze(model if is_training else model.requires_grad_(False), "int4")
    assert all(map(is_quantised, matrices)) and not any(map(is_quantised, adapters))
    if is_training:
        model(input_ids=TOKENS).logits.square().sum().backward()
        assert all(weight.grad.any() for weight in adapters)


@torch.no_grad()
def test_a_saved_adapter_fits_the_float_model(tmp_path):
    base = llama()
    model = nudge(peft.get_peft_model(copy.deepcopy(base), MERGEABLE["LoRA"]()))
    expected = model(TOKENS).logits
    opforge.freeze(model, "int8").save_pretrained(tmp_path, save_embedding_layers=False)
    assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path)(TOKENS).logits, expected)


@torch.no_grad()
@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.parametrize("name", MERGEABLE)
def test_merging_raises_and_changes_nothing(name, is_safe):
    model = nudge(peft.get_peft_model(opforge.freeze(llama(), "int4"), MERGEABLE[name]()))
    with opforge.explain() as calls:
        expected = model(TOKENS).logits
    assert "linear_int4" in ran(calls)
    with pytest.raises(RuntimeError, match=r"into the float model,? and then freeze"):
        model.merge_and_unload(safe_merge=is_safe)
    assert torch.equal(model(TOKENS).logits, expected)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(256, 256).requires_grad_(False)
        self.down = nn.Linear(256, 16, bias=False)
        self.up = nn.Linear(16, 256, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_an_adapter_without_peft_stays_in_float():
    with opforge.explain() as layers:
        model = opforge.freeze(opforge.freeze(Adapted(), "int8"), "int8")
    assert "adapter" in layers[-1].reason
    model(R(2, 256)).sum().backward()
    assert is_quantised(model.base.weight) and model.down.weight.grad.any()


def test_fixed_embeddings_do_not_make_adapters_of_the_rest():
    model = nn.Sequential(nn.Embedding.from_pretrained(R(900, 64)), nn.Linear(64, 64))
    assert is_quantised(opforge.freeze(model, "int8")[1].weight)


def test_a_state_dict_with_quantised_adapters_loads():
    source = opforge.freeze(Adapted().requires_grad_(), "int8")
    model, x = opforge.freeze(Adapted(), "int8"), R(2, 256)
    model.load_state_dict(source.state_dict())
    assert is_quantised(source.down.weight) and not is_quantised(model.down.weight)
    assert torch.equal(model.down.weight, source.down.weight)
    assert_near(model(x), source(x))


def test_modules_to_save_of_a_quantised_base_are_floats_that_train_and_load(tmp_path):
    base, tokens = opforge.freeze(llama(), "int8"), torch.arange(12).view(2, 6)
    model = peft.get_peft_model(copy.deepcopy(base), ADAPTERS["modules_to_save"]())
    head = model.lm_head.modules_to_save["default"].weight
    assert type(head) is torch.nn.Parameter and torch.equal(head, base.lm_head.weight.clone())
    model(tokens, labels=tokens).loss.backward()
    assert head.grad.any()
    nudge(model)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
