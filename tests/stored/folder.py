"""Writes `folder-v1`, a quantised transformers model as `save_pretrained` left it in version 1."""

from pathlib import Path

import torch
import transformers as hf

import opforge

FOLDER = Path(__file__).parent / "folder-v1"
TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])

if __name__ == "__main__":
    torch.manual_seed(0)
    config = hf.GPT2Config(
        vocab_size=48, n_positions=8, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = opforge.freeze(hf.GPT2LMHeadModel(config), "int4", skip=["attn.c_proj"])
    model.save_pretrained(FOLDER)
    with opforge.backend("reference"):
        torch.save(model(TOKENS).logits.detach(), FOLDER / "logits.pt")
