"""Real architectures, at their real widths and layouts, with few layers and small vocabularies."""

import copy

import pytest
import safetensors.torch
import torch
import transformers as hf
from helpers import ran
from quantised_models import TOKENS, R, exact_twin, is_quantised, reloaded

import opforge
from opforge.testing.tolerance import INT8_INPUT_ERROR, relative_error

VOCABULARY = {"vocab_size": 257, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEXT = {"input_ids": TOKENS}


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**VOCABULARY, num_hidden_layers=1)), TEXT


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**VOCABULARY, n_layer=1)), TEXT


def t5():
    sizes = {"d_ff": 1024, "num_heads": 6, "num_layers": 1}
    config = hf.T5Config(**VOCABULARY, **sizes, feed_forward_proj="gated-gelu")
    return hf.T5ForConditionalGeneration(config), TEXT | {"decoder_input_ids": TOKENS}


def llama():
    widths = {"hidden_size": 576, "intermediate_size": 1536}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = hf.LlamaConfig(
        **VOCABULARY, **widths, **heads, num_hidden_layers=1, tie_word_embeddings=True
    )
    return hf.LlamaForCausalLM(config), TEXT


def whisper():
    config = hf.WhisperConfig(
        **VOCABULARY, encoder_layers=1, decoder_layers=1, max_source_positions=20
    )
    inputs = {"input_features": R(3, 80, 40), "decoder_input_ids": TOKENS}
    return hf.WhisperForConditionalGeneration(config), inputs


def vit():
    config = hf.ViTConfig(num_hidden_layers=1, image_size=32, num_labels=1000)
    return hf.ViTForImageClassification(config), {"pixel_values": R(2, 3, 32, 32)}


def resnet():
    config = hf.ResNetConfig(depths=[1, 1, 1], hidden_sizes=[256, 512, 1024], num_labels=1000)
    model = hf.ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    return model, {"pixel_values": R(2, 3, 32, 32)}


@torch.no_grad()
@pytest.mark.parametrize(
    ("build", "weights", "dtype"),
    [
        (bert, "int8", torch.float32),
        (gpt2, "int8", torch.bfloat16),
        (gpt2, "int4", torch.float32),
        (t5, "int8", torch.float32),
        (llama, "int4", torch.bfloat16),
        (whisper, "int4", torch.float32),
        (vit, "int8", torch.float32),
        (resnet, "int8", torch.float32),
    ],
)
def test_a_model_is_quantised_runs_and_is_stored(build, weights, dtype):
    stock, inputs = build()
    model = opforge.freeze(copy.deepcopy(stock.to(dtype)), weights)
    with opforge.explain() as calls:
        found = model(**inputs).logits
    assert f"linear_{weights}" in ran(calls) and not ran(calls) & {"rows_int8", "rows_int4"}
    assert ("convolution_int8" in ran(calls)) == (build in (whisper, resnet))

    quantised = sum(weight.numel() for weight in model.parameters() if is_quantised(weight))
    assert quantised > 0.9 * stock.num_parameters()
    for weight, original in zip(model.parameters(), stock.parameters(), strict=True):
        assert relative_error(weight, original) < {"int8": 0.01, "int4": 0.09}[weights]
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    assert relative_error(found, exact_twin(stock, model)(**wide).logits) < 2 * INT8_INPUT_ERROR

    state = safetensors.torch.load(safetensors.torch.save(dense(model.state_dict())))
    loaded = copy.deepcopy(model)
    for weight in loaded.parameters():
        weight.copy_(torch.zeros(weight.shape))
    loaded.load_state_dict(state)
    for twin in loaded, reloaded(model):
        assert relative_error(twin(**inputs).logits, found) < INT8_INPUT_ERROR


def dense(state):
    """safetensors takes no floats that are tied or channels-last."""
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}
