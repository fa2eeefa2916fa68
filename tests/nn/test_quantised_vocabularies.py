"""A head that scores a vocabulary stays in 8 bits, whether or not it is tied to the embedding."""

import copy

import pytest
import torch
import transformers as hf
from quantised_models import TOKENS, R, both
from torch import nn

import opforge
from opforge.hf import OpforgeConfig


def language_model(outputs=1100):
    return nn.Sequential(nn.Embedding(1100, 64), nn.Linear(64, 128), nn.Linear(128, outputs))


def bits(layers):
    return [layer.weight.form.format.bits for layer in layers]


def test_only_a_layer_with_an_embedding_of_its_own_is_a_head():
    assert bits(opforge.freeze(language_model(), "int4")) == [8, 4, 8]
    assert bits(opforge.freeze(language_model(1104), "int4")) == [8, 4, 8]
    assert bits(opforge.freeze(language_model(1200), "int4")) == [8, 4, 4]
    positions = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 256), nn.Linear(64, 256))
    assert bits(opforge.freeze(positions, "int4")) == [8, 4, 4]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_state_dict_may_have_the_head_in_either_format(device, is_sharded):
    with torch.device(device):
        model = opforge.freeze(language_model(), "int4")
    narrow = language_model()
    opforge.freeze(narrow[2], "int4")
    for source, head_bits in (narrow, 4), (language_model(), 8):
        state = opforge.freeze(source, "int4").state_dict()
        for shard in [{key: entry} for key, entry in state.items()] if is_sharded else [state]:
            model.load_state_dict(shard, strict=not is_sharded, assign=device == "meta")
        assert bits(model) == [8, 4, head_bits] and torch.equal(model(TOKENS), source(TOKENS))


@both
def test_a_head_whose_rows_share_a_large_part_gives_the_right_logits(weights, tmp_path):
    """The sizes of that part, and of the features along it, are those of Pythia-70M."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    model = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(vocab_size=1100, num_hidden_layers=1, **sizes))
    direction = R(128).sign() / 128**0.5
    model.get_output_embeddings().weight.data = 2.5 * direction + R(1100, 128) * 0.7 / 128**0.5
    model.base_model.final_layer_norm.bias.data = 420 * direction
    model.save_pretrained(tmp_path)
    hidden = model.eval().base_model(TOKENS)[0].detach()
    expected = hidden.double() @ model.get_output_embeddings().weight.double().T
    for quantised in (
        opforge.freeze(copy.deepcopy(model), weights),
        opforge.freeze(copy.deepcopy(model), weights, calibration=[TOKENS]),
        type(model).from_pretrained(tmp_path, quantization_config=OpforgeConfig(weights)),
    ):
        found = quantised.get_output_embeddings()(hidden).double()
        assert torch.allclose(found, expected, rtol=3e-3)
        divergences = expected.softmax(-1) * (expected.log_softmax(-1) - found.log_softmax(-1))
        assert divergences.sum(-1).mean() < 0.02
