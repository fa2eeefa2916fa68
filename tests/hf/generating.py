"""Small models of many architectures, and the comparison of their generation with stock's."""

import copy

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

import opforge

VOCABULARY = 120
REPLAYED = "its steps are replayed"

# Each architecture takes those of these settings that its configuration has.
_SIZES = {
    64: "hidden_size n_embd d_model word_embed_proj_dim",
    96: "intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim ffn_dim",
    2: "num_hidden_layers n_layer num_layers num_decoder_layers encoder_layers decoder_layers"
    " num_key_value_heads num_experts_per_tok eos_token_id",
    4: "num_attention_heads n_head num_heads attention_heads encoder_attention_heads"
    " decoder_attention_heads num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    9: "sliding_window window_size",
    32: "moe_intermediate_size",
    VOCABULARY: "vocab_size decoder_vocab_size",
    0: "pad_token_id",
    1: "bos_token_id decoder_start_token_id n_group topk_group first_k_dense_replace",
    0.15: "initializer_range init_std",  # so that attention is far from uniform
    None: "forced_eos_token_id",
}
_SETTINGS = {name: value for value, names in _SIZES.items() for name in names.split()}


def small(architecture, **options):
    known = hf.AutoConfig.for_model(architecture).to_dict()
    settings = {name: value for name, value in _SETTINGS.items() if name in known}
    if architecture.endswith("t5"):
        settings["decoder_start_token_id"] = 1
    config = hf.AutoConfig.for_model(architecture, **settings | options)
    is_pair = architecture in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    kind = hf.AutoModelForSeq2SeqLM if is_pair else hf.AutoModelForCausalLM
    return kind.from_config(config).eval()


def twins(architecture="llama", **options):
    """Returns a stock model and a frozen copy of it."""
    stock = small(architecture, **options)
    return stock, opforge.freeze(copy.deepcopy(stock))


def prompt(model, length=7, batch=2):
    """Returns a batch whose first sequence is padded."""
    tokens = torch.randint(3, VOCABULARY, (batch, length))
    mask = torch.ones_like(tokens)
    mask[0, slice(-2, None) if model.config.is_encoder_decoder else slice(2)] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def generate(model, **options):
    """Returns the outputs, and what `explain()` says about the call."""
    usual = {"max_new_tokens": 8, "eos_token_id": None, "do_sample": False}
    usual |= {"return_dict_in_generate": True, "output_scores": True}
    with opforge.explain() as calls:
        outputs = model.generate(**usual | options)
    return outputs, " ".join(dict.fromkeys(call.reason for call in calls if call.op == "generate"))


def assert_alike(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    assert torch.equal(found.sequences, expected.sequences)
    for name in {"scores", "logits", "sequences_scores", "beam_indices"} & found.keys():
        torch.testing.assert_close(found[name], expected[name], atol=tolerance, rtol=tolerance)
    if "cache" in found:
        for layer, stock in zip(found.cache, expected.cache, strict=True):
            torch.testing.assert_close(layer, stock, atol=tolerance, rtol=tolerance)


def compare(stock, frozen, says=REPLAYED, **options):
    """Checks that the frozen model gives stock's outputs, and what `explain()` `says` of it."""
    found, reason = generate(frozen, **options)
    assert_alike(found, generate(stock, **options)[0])
    assert reason == says if says is REPLAYED else says in reason
    return found
