"""Real architectures with tiny random weights, in both passes and over changing sizes."""

import pytest
import torch
import transformers as hf
from compiled import assert_same, compiled, explained
from torch import nn

import opforge

DEEP = 10  # the error of many layers, over that of one operator
VOCABULARY = 60
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}
TEXT = SIZES | {"vocab_size": VOCABULARY, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 32, "use_cache": False, "decoder_start_token_id": 1}
SEQ2SEQ |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
for side in "encoder", "decoder":
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 40}


def words(batch, length):
    tokens, mask = torch.randint(1, VOCABULARY, (batch, length)), torch.ones(batch, length).long()
    mask[1:, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 16, 16), "labels": torch.randint(2, (batch,))}


def speech(batch, length):
    return {"input_features": torch.randn(batch, 8, 20), "labels": words(batch, length)["labels"]}


def built(task, kind, eager=False, **settings):
    attention = {"attn_implementation": "eager"} if eager else {}
    config = hf.AutoConfig.for_model(kind, **settings)
    return lambda: getattr(hf, f"AutoModelFor{task}").from_config(config, **attention)


class Own(nn.Module):
    """Of `torch.nn` alone."""

    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer, self.head = (
            nn.Embedding(VOCABULARY, 32),
            layer(),
            nn.Linear(32, VOCABULARY),
        )

    def forward(self, input_ids, attention_mask, labels):
        x = self.embedding(input_ids)
        x = (
            self.layer(x)[0]
            if isinstance(self.layer, nn.GRU)
            else self.layer(x, src_key_padding_mask=attention_mask == 0)
        )
        logits = self.head(x)
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits.mT, labels)}


GPT2 = {
    "vocab_size": VOCABULARY,
    "n_embd": 32,
    "n_layer": 1,
    "n_head": 2,
    "use_cache": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
MODELS = {
    "BERT": (built("MaskedLM", "bert", **TEXT), words),
    "GPT-2": (built("CausalLM", "gpt2", **GPT2), words),
    "Llama, eager attention": (built("CausalLM", "llama", eager=True, **DECODER), words),
    "T5": (
        built(
            "Seq2SeqLM",
            "t5",
            vocab_size=VOCABULARY,
            d_model=32,
            d_kv=8,
            d_ff=40,
            num_layers=1,
            num_heads=4,
            use_cache=False,
            decoder_start_token_id=0,
            feed_forward_proj="gated-gelu",
        ),
        words,
    ),
    "ViT": (built("ImageClassification", "vit", image_size=16, patch_size=4, **SIZES), images),
    "Whisper": (
        built("SpeechSeq2Seq", "whisper", num_mel_bins=8, max_source_positions=10, **SEQ2SEQ),
        speech,
    ),
    "Gemma 2": (built("CausalLM", "gemma2", eager=True, sliding_window=4, **DECODER), words),
    "Qwen3": (built("CausalLM", "qwen3", **DECODER), words),
    "GPT-NeoX": (built("CausalLM", "gpt_neox", use_cache=False, **TEXT), words),
    "ResNet": (
        built(
            "ImageClassification", "resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
        ),
        images,
    ),
    "an encoder layer": (
        lambda: Own(lambda: nn.TransformerEncoderLayer(32, 2, 40, batch_first=True)),
        words,
    ),
    "a frozen GRU": (lambda: Own(lambda: opforge.freeze(nn.GRU(32, 32, batch_first=True))), words),
}
MORE = {
    "RoBERTa": (built("MaskedLM", "roberta", **TEXT), words),
    "DistilBERT": (
        built(
            "MaskedLM",
            "distilbert",
            eager=True,
            vocab_size=VOCABULARY,
            dim=32,
            n_layers=1,
            n_heads=2,
            hidden_dim=40,
        ),
        words,
    ),
    "MPNet": (built("MaskedLM", "mpnet", **TEXT), words),
    "DeBERTa": (
        built(
            "MaskedLM", "deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], **TEXT
        ),
        words,
    ),
    "BART": (built("Seq2SeqLM", "bart", **SEQ2SEQ), words),
    "Phi-3": (built("CausalLM", "phi3", **DECODER), words),
    "BLOOM": (built("CausalLM", "bloom", **GPT2, hidden_size=32), words),
    "Mixtral": (built("CausalLM", "mixtral", num_local_experts=4, **DECODER), words),
    "ConvNeXt": (
        built("ImageClassification", "convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
        images,
    ),
    "Swin": (
        built(
            "ImageClassification",
            "swin",
            image_size=16,
            patch_size=2,
            embed_dim=8,
            depths=[2],
            num_heads=[2],
            window_size=4,
        ),
        images,
    ),
}


def both_passes(model, run, inputs):
    found = run(**inputs)
    trained = [each for each in model.parameters() if each.requires_grad]
    grads = torch.autograd.grad(found["loss"], trained, materialize_grads=True)
    return found["loss"], found["logits"], torch.cat([each.flatten() for each in grads])


def slow_except(names):
    return [it if it in names else pytest.param(it, marks=pytest.mark.slow) for it in MODELS | MORE]


SIZES_TRIED = (3, 7), (5, 19)


@torch.no_grad()
@pytest.mark.parametrize("name", slow_except(MODELS.keys() - {"T5", "GPT-2", "ResNet", "Gemma 2"}))
def test_inference(name):
    build, make_inputs = (MODELS | MORE)[name]
    run = compiled(model := build().eval(), dynamic=True)
    for size in SIZES_TRIED:
        found, steps, others = explained(run, **(inputs := make_inputs(*size)))
        assert_same(found["logits"], model(**inputs)["logits"], DEEP)
        assert steps and "a whole graph" not in others


@pytest.mark.parametrize("name", slow_except(["BERT", "GPT-2", "Llama, eager attention", "ResNet"]))
def test_training(name):
    """Tracing a backward pass with symbolic sizes takes PyTorch three times as long."""
    (build, make_inputs), is_dynamic = (MODELS | MORE)[name], name in ("BERT", "Qwen3")
    run = compiled(model := build().eval(), dynamic=is_dynamic)
    for size in SIZES_TRIED[: 1 + is_dynamic]:
        found, steps, others = explained(both_passes, model, run, inputs := make_inputs(*size))
        assert_same(found, both_passes(model, model, inputs), DEEP)
        assert steps and "a whole graph" not in others


@pytest.mark.parametrize("weights", [None, "int8"])
def test_generate(weights):
    settings = DECODER | {
        "use_cache": True,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "initializer_range": 0.3,
    }
    model = opforge.freeze(built("CausalLM", "llama", **settings)(), weights)
    inputs = {
        "input_ids": torch.tensor([[5, 6, 7, 8, 9]]),
        "min_new_tokens": 12,
        "max_new_tokens": 12,
    }
    expected = model.generate(**inputs)
    model.forward = compiled(model.forward)
    found, steps, others = explained(model.generate, **inputs)
    assert torch.equal(found, expected) and set(others) == {"cos", "sin"}
    linear = "linear_int8" if weights else "linear"
    assert {"rms_norm", "rotary", f"{linear}+silu", f"{linear}+gate", f"{linear}+residual"} <= set(
        steps
    )
