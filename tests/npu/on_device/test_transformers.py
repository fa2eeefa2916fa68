"""Hugging Face's libraries, unmodified, beside their own runs on the CPU."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import assert_close, sampled, slow
from transformers.integrations.npu_flash_attention import (
    npu_flash_attn_func,
    npu_flash_attn_varlen_func,
)

SIZES = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
WIDE = SIZES | {"intermediate_size": 64}


def bert(p):
    config = hf.BertConfig(**WIDE, hidden_dropout_prob=p, attention_probs_dropout_prob=p)
    return hf.BertForMaskedLM(config)


def gpt2(p):
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, resid_pdrop=p, embd_pdrop=p, attn_pdrop=p))


def llama(p):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**WIDE, num_key_value_heads=2, attention_dropout=p))


def qwen3_moe(p):
    config = hf.Qwen3MoeConfig(
        **WIDE,
        num_key_value_heads=2,
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    )
    return hf.Qwen3MoeForCausalLM(config)


def mixtral(p):
    return hf.MixtralForCausalLM(
        hf.MixtralConfig(**WIDE, num_key_value_heads=2, num_local_experts=4)
    )


def train(build, folder, p=0.0, resume=None, **options):
    torch.manual_seed(0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(3, 50, (16, 12))]
    arguments = hf.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        disable_tqdm=True,
        **options,
    )
    trainer = hf.Trainer(build(p), arguments, train_dataset=data)
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return trainer.model, torch.tensor(losses)


@pytest.mark.parametrize("build", [bert, gpt2, llama, qwen3_moe, slow(mixtral)])
def test_trainer_picks_the_device_and_has_the_cpus_loss(build, tmp_path):
    on_cpu, expected = train(build, tmp_path, use_cpu=True)
    model, losses = train(build, tmp_path)
    assert (on_cpu.device.type, model.device.type, len(losses)) == ("cpu", "npu", 4)
    assert_close(losses, expected)


@pytest.mark.parametrize(
    ("build", "options"),
    [(bert, {}), (gpt2, {"fp16": True}), (llama, {"bf16": True, "gradient_checkpointing": True})],
)
def test_trainer_resumes_where_it_saved(build, options, tmp_path):
    whole, losses = train(build, tmp_path, 0.1, **options)
    resumed, again = train(build, tmp_path, 0.1, str(tmp_path / "checkpoint-2"), **options)
    assert torch.equal(losses, again) and losses.isfinite().all()
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


@pytest.mark.parametrize(
    ("build", "options"),
    sampled([gpt2, llama, qwen3_moe, mixtral], [{}, {"num_beams": 3}, {"do_sample": True}]),
)
def test_generate_gives_the_cpus_tokens(build, options):
    model, prompt, found = build(0).eval(), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]]), []
    for device in "cpu", "npu":
        torch.manual_seed(0)
        ids = prompt.to(device)
        found += [
            model.to(device).generate(ids, attention_mask=ids != 0, max_new_tokens=8, **options)
        ]
    assert found[1].is_npu and found[0].tolist() == found[1].tolist()


def test_flash_attention_goes_through_our_operator():
    q, k, v = torch.randn(3, 2, 5, 4, 8)
    heads = (each.transpose(1, 2).double() for each in (q, k, v))
    expected = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
    assert_close(npu_flash_attn_func(q.npu(), k.npu(), v.npu(), causal=True), expected)
    tokens, ends = (each.flatten(0, 1).npu() for each in (q, k, v)), torch.tensor([0, 5, 10])
    assert_close(
        npu_flash_attn_varlen_func(*tokens, ends, ends, causal=True), expected.flatten(0, 1)
    )
