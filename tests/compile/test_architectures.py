"""Real architectures with tiny random weights, in both passes and over changing sizes."""

import pytest
import torch
import transformers as hf
from compiled import assert_same, compiled, explained, watched
from torch import nn

import opforge
from opforge.testing.tolerance import LIMITS, relative_error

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


def sounds(batch, length):
    return {"input_values": torch.randn(batch, 40 * length), "labels": torch.randint(2, (batch,))}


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
SOUND = {"conv_dim": [32, 32], "conv_stride": [5, 2], "conv_kernel": [10, 3], "mask_time_prob": 0}
SOUND |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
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
    "DINOv2": (
        built("ImageClassification", "dinov2", image_size=20, patch_size=4, **SIZES),
        images,
    ),
    "wav2vec2": (built("AudioClassification", "wav2vec2", **SIZES, **SOUND), sounds),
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


SDPA = "scaled_dot_product_attention"
ENCODER = {SDPA: 1, "linear+gelu": 1, "linear+residual": 2}
GATED = {"linear+silu": 1, "linear+gate": 1, "linear+residual": 2, "rotary": 2}
# In inference: how many native calls a model takes, and how often each fused kernel runs in them.
FUSED = {
    "BERT": (1, ENCODER | {"linear+gelu": 2, "native_layer_norm": 4}),
    # Dynamo breaks the graph of GPT-2 where transformers logs a warning about its loss.
    "GPT-2": (2, {SDPA: 1, "linear+gelu_tanh": 1, "linear+residual": 2}),
    "Llama, eager attention": (1, GATED | {"attention": 1, "rms_norm": 3}),
    "ViT": (1, ENCODER | {"convolution": 1}),
    "Whisper": (None, {SDPA: 3, "convolution+gelu": 2, "linear+gelu": 2, "linear+residual": 3}),
    "T5": (None, {SDPA: 3, "rms_norm": 7, "linear+gate": 2, "linear+gelu_tanh": 2}),
    "Gemma 2": (1, {"linear+gate": 1, "linear+gelu_tanh": 1, "rms_norm": 5, "rotary": 2}),
    "Qwen3": (1, GATED | {SDPA: 1, "rms_norm": 5}),
    "GPT-NeoX": (1, ENCODER | {"linear+residual": 1, "rotary": 2}),
    "ResNet": (1, {"convolution+batch_norm+relu": 5, "convolution+batch_norm+residual+relu": 2}),
    "a frozen GRU": (None, {"linear": 1}),
    "RoBERTa": (None, ENCODER | {"linear+gelu": 2}),
    "DistilBERT": (1, {"attention": 1, "linear+gelu": 2, "linear+residual": 2}),
    "MPNet": (2, {"attention": 1, "linear+gelu": 2, "linear+residual": 2}),
    "DeBERTa": (None, {"linear+gelu": 2, "linear+residual": 2}),
    "BART": (None, {SDPA: 3, "linear+gelu": 2, "linear+residual": 5}),
    "Phi-3": (1, {SDPA: 1, "rotary": 2, "rms_norm": 3}),
    "BLOOM": (None, {"linear+residual": 2, "native_layer_norm": 4}),
    "Mixtral": (None, {SDPA: 1, "rotary": 2, "rms_norm": 3}),
    "ConvNeXt": (None, {"convolution": 4, "native_layer_norm": 5}),
    "DINOv2": (None, {SDPA: 1, "linear+gelu": 1, "convolution": 1}),
    "wav2vec2": (None, {SDPA: 1, "group_norm+gelu": 1, "linear+gelu": 1}),
    "Swin": (None, {SDPA: 2, "linear+gelu": 2, "roll": 8}),
    "an encoder layer": (1, {"attention": 1, "linear+relu": 1, "linear+residual": 2}),
}
# Some of the kernels of a training step.
TRAINED = {
    "BERT": {f"{SDPA}_backward", "native_layer_norm_backward", "gelu_backward"},
    "GPT-2": {
        f"{SDPA}_backward",
        "native_layer_norm_backward",
        "embedding_dense_backward+residual",
    },
    "Llama, eager attention": {"_softmax_backward_data", "linear+residual"},
    "ViT": {f"{SDPA}_backward", "native_layer_norm_backward", "convolution_backward"},
    "ResNet": {"convolution", "convolution_backward"},
}


@torch.no_grad()
@pytest.mark.parametrize(
    "name",
    slow_except(
        ["MPNet", "Llama, eager attention", "Whisper", "Qwen3", "an encoder layer", "a frozen GRU"]
    ),
)
def test_inference(name):
    build, make_inputs = (MODELS | MORE)[name]
    native_calls, fused = FUSED[name]
    run = compiled(model := build().eval(), dynamic=True)
    for size in SIZES_TRIED:
        inputs = make_inputs(*size)
        with watched() as ran:
            assert_same(run(**inputs)["logits"], model(**inputs)["logits"], DEEP)
        assert ran.steps and not ran.refusals
        assert {step: ran.steps.count(step) for step in fused} == fused
        assert native_calls in (None, ran.native_calls)


@pytest.mark.parametrize("name", slow_except(["GPT-2", "Llama, eager attention", "ResNet"]))
def test_training(name):
    """Tracing a backward pass with symbolic sizes takes PyTorch three times as long."""
    build, make_inputs = (MODELS | MORE)[name]
    is_dynamic = name in ("BERT", "Qwen3")
    run = compiled(model := build().eval(), dynamic=is_dynamic)
    for size in SIZES_TRIED[: 1 + is_dynamic]:
        inputs = make_inputs(*size)
        with watched() as ran:
            assert_same(both_passes(model, run, inputs), both_passes(model, model, inputs), DEEP)
        assert ran.steps and not ran.refusals
        assert TRAINED.get(name, set()) <= {*ran.steps}


@pytest.mark.parametrize(
    "name", ["BERT", *(pytest.param(it, marks=pytest.mark.slow) for it in ("GPT-2", "ViT"))]
)
def test_training_with_autocast_checkpoints_and_dropout(name):
    def step(run):
        with torch.autocast("cpu"):
            loss = run(**inputs)["loss"]
        grads = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        return torch.cat([each.flatten() for each in grads])

    build, make_inputs = MODELS[name]
    model = build().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 1e-9  # which draws a seed, and drops nothing
    inputs = make_inputs(*SIZES_TRIED[0])
    with watched() as ran:
        found = step(compiled(model))
    assert relative_error(found, step(model)) < 2 * LIMITS[torch.bfloat16]
    assert TRAINED[name] | {"_npu_dropout"} <= {*ran.steps} and not ran.refusals


@pytest.mark.parametrize("weights", [pytest.param(None, marks=pytest.mark.slow), "int8"])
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
    assert torch.equal(found, expected) and others == ["generate"]  # whose loop is eager
    linear = "linear_int8" if weights else "linear"
    assert {"rms_norm", "rotary", f"{linear}+silu", f"{linear}+gate", f"{linear}+residual"} <= set(
        steps
    )
