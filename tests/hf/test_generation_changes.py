"""A replayed step follows any change to its model, or else the model runs eagerly."""

import copy
import random
from unittest.mock import Mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from generating import REPLAYED, compare, generate, prompt, small, twins
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import opforge
from opforge.hf._generation import programs


@pytest.fixture
def pair():
    """A stock and a frozen Llama whose step is known, and their inputs."""
    stock, frozen = twins()
    inputs = prompt(stock)
    compare(stock, frozen, **inputs)
    return stock, frozen, inputs


def layer(model):
    return model.model.layers[1]


def doubling_update(self, keys, values, update=hf.DynamicLayer.update, **_):
    return update(self, keys, 2 * values)


def transposed(weight):
    return nn.Parameter(2 * weight.data.t().contiguous().t())


CHANGES = {
    "values": (lambda model: layer(model).mlp.up_proj.weight.data.mul_(2), REPLAYED),
    "a parameter": (
        lambda model: setattr(model.lm_head, "weight", transposed(model.lm_head.weight)),
        REPLAYED,
    ),
    "a number": (lambda model: setattr(layer(model).self_attn, "scaling", 0.6), REPLAYED),
    "a layer": (lambda model: setattr(layer(model).mlp, "act_fn", nn.Tanh()), REPLAYED),
    "a hook": (
        lambda model: layer(model).mlp.register_forward_hook(lambda _, __, y: 2 * y),
        "a LlamaMLP has a forward hook",
    ),
    "a part of the loop": (
        lambda model: vars(model).update(_update_finished_beams=None),
        "decoding loop",
    ),
    "an instance's forward": (
        lambda model: setattr(layer(model).mlp, "forward", torch.sin),
        "is replaced",
    ),
    "an instance's function": (
        lambda model: vars(layer(model).mlp).update(act_fn=lambda x: x * x),
        "<lambda>, which is no part of the model",
    ),
}


@pytest.mark.parametrize(("change", "says"), CHANGES.values(), ids=CHANGES)
def test_changes_to_a_model(pair, change, says):
    stock, frozen, inputs = pair
    change(stock)
    change(frozen)
    compare(stock, frozen, says, **inputs)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "says"),
    [
        (modeling_llama.LlamaMLP, "forward", lambda self, x: x, "no part of the model"),
        (modeling_llama.LlamaMLP, "__call__", torch.sigmoid, REPLAYED),
        (modeling_llama, "rotate_half", torch.neg, REPLAYED),
        (F, "silu", lambda x, **_: x, "no part of the model"),
        (hf.DynamicLayer, "update", doubling_update, "cache is patched"),
        (torch, "rsqrt", torch.sqrt, REPLAYED),
    ],
)
def test_patches_to_libraries(pair, monkeypatch, owner, name, replacement, says):
    stock, frozen, inputs = pair
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement, raising=False)
        compare(stock, frozen, says, **inputs)
    compare(stock, frozen, **inputs)


def test_another_attention_function(pair, monkeypatch):
    stock, frozen, inputs = pair

    def attend(module, query, *args, **kwargs):
        return modeling_llama.eager_attention_forward(module, 2 * query, *args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    compare(stock, frozen, "attend, which is no part of the model", **inputs)


def test_training_mode_draws_stocks_masks():
    stock, frozen = twins("gpt2")
    inputs = prompt(stock)
    compare(stock, frozen, **inputs)
    results = []
    for model in stock, frozen:
        torch.manual_seed(3)
        results.append(generate(model.train(), **inputs))
    assert torch.equal(results[0][0].sequences, results[1][0].sequences)
    assert "random numbers" in results[1][1]


def test_adapters():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    stock = peft.get_peft_model(small("llama"), config).eval()
    frozen = opforge.freeze(copy.deepcopy(stock))
    inputs = prompt(stock)
    adapted = compare(stock, frozen, **inputs)
    with stock.disable_adapter(), frozen.disable_adapter():
        assert not torch.equal(compare(stock, frozen, **inputs).sequences, adapted.sequences)
    stock.merge_adapter()
    frozen.merge_adapter()
    compare(stock, frozen, **inputs)


SETTINGS = {"factor": 2.0}
CALLS = []


class Scaled(nn.Module):
    def forward(self, x):
        return torch.atan(x) * SETTINGS["factor"]


class InPlace(nn.Module):
    def forward(self, x):
        y = x * 1.5
        half = y[..., ::2]
        y[..., :8] += x[..., 8:16]
        y.view(-1).tanh_()
        return y + half.sum(-1, keepdim=True) * torch.tensor([0.5] * y.shape[-1])


class CountingInATensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(0.25)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (self.calls > 5)


class Logging(nn.Module):
    def forward(self, x):
        CALLS.append(1)
        return x


class Skipping(nn.Module):
    def forward(self, x):
        return x * (random.random() < 2)


class Listing(nn.Module):
    def forward(self, x):
        return x * max(x.flatten().tolist())


class Selecting(nn.Module):
    def forward(self, x):
        return x + x[x > 0].sum()


@pytest.mark.parametrize(
    ("kind", "says"),
    [
        (InPlace, REPLAYED),
        (CountingInATensor, "updates one of its own tensors"),
        (Counting, "state changes"),
        (Logging, "state changes"),
        (Skipping, "random"),
        (Listing, "reads a tensor's values"),
        (Selecting, "depends on data"),
    ],
)
def test_the_users_own_layers(kind, says):
    stock, frozen = twins()
    layer(stock).mlp, layer(frozen).mlp = kind(), kind()
    for _ in range(2):
        compare(stock, frozen, says, **prompt(stock))


def test_a_global_of_the_users_own_layer(monkeypatch):
    stock, frozen = twins()
    layer(stock).mlp = layer(frozen).mlp = Scaled()
    compare(stock, frozen, **prompt(stock))
    with monkeypatch.context() as patch:
        patch.setattr(programs, "record_step", Mock(side_effect=AssertionError))
        compare(stock, frozen, **prompt(stock))
    monkeypatch.setattr(torch, "atan", torch.sin)
    compare(stock, frozen, **prompt(stock))
    monkeypatch.setitem(SETTINGS, "factor", -1.0)
    compare(stock, frozen, **prompt(stock))


class AttendingByLength(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, cache, **kwargs):
        output, _ = super().forward(hidden_states, cache=cache, **kwargs)
        return output * cache.get_mask_sizes(0, self.layer_idx)[0] / 9, None


class AttendingWithoutAMask(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, cache, **kwargs):
        values = self.v_proj(hidden_states).unflatten(2, (2, 16)).transpose(1, 2)
        means = cache.update(values, values, self.layer_idx)[1].mean(2).flatten(1)
        return means.repeat(1, 2)[:, None].expand_as(hidden_states), None


@pytest.mark.parametrize(
    ("kind", "says"),
    [(AttendingByLength, "varies with"), (AttendingWithoutAMask, "other logits")],
)
def test_layers_that_take_a_capacity_for_a_length(kind, says):
    stock, frozen = twins()
    layer(stock).self_attn.__class__ = layer(frozen).self_attn.__class__ = kind
    compare(stock, frozen, says, **prompt(stock))


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"output_hidden_states": True}, "hidden states"),
        ({"use_cache": False}, "use_cache"),
        ({"max_new_tokens": 2}, "fewer than"),
        ({"guidance_scale": 1.5}, REPLAYED),
        ({"prefill_chunk_size": 3}, REPLAYED),
    ],
)
def test_options(options, says):
    stock, frozen = twins()
    compare(stock, frozen, says, input_ids=torch.randint(3, 120, (1, 7)), **options)
    compare(stock, frozen, input_ids=torch.randint(3, 120, (1, 7)))


def test_other_caches_and_models_that_are_not_frozen(pair):
    stock, frozen, inputs = pair
    expected, reason = generate(stock, **inputs)
    assert not reason
    found, reason = generate(frozen, **inputs, cache=hf.StaticCache(frozen.config, 20))
    assert torch.equal(found.sequences, expected.sequences)
    assert "StaticCache" in reason
