"""Serves a small Llama as code for Ascend chips does: with int8 weights, and a paged cache.

Run it with `opforge run --npu examples/serve.py`. Prompts of any lengths share each step.
"""

import argparse
import copy
import itertools
from typing import Any

import torch
import torch_npu
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

PAGE = 128  # tokens
PROMPTS = ["The capital of France is", "To make a cup of tea, first"]


class Int8Linear:
    """Several layers side by side. Each output has a scale, and so has each token."""

    def __init__(self, *layers: nn.Linear) -> None:
        weight, self.scale = torch_npu.npu_dynamic_quant(torch.cat([it.weight for it in layers]))
        self.weight = weight.T

    def __call__(self, x: Tensor) -> Tensor:
        return torch_npu.npu_weight_quant_batchmatmul(x, self.weight, self.scale)


class Layer:
    def __init__(self, block: Any, config: Any, pages: int) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.gains = block.input_layernorm.weight, block.post_attention_layernorm.weight
        self.heads = Int8Linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self.merge, self.down = Int8Linear(attention.o_proj), Int8Linear(mlp.down_proj)
        self.up, self.config = Int8Linear(mlp.gate_proj, mlp.up_proj), config
        self.cache = torch.empty(
            2, pages, PAGE, config.num_key_value_heads, config.head_dim, device="npu"
        )

    def __call__(
        self, x: Tensor, positions: Tensor, slots: Tensor, angles: Tensor, batch: dict[str, Any]
    ) -> Tensor:
        """`x` is (tokens, width), with the new tokens of all the sequences end to end."""
        config = self.config
        width, counts = (
            config.head_dim,
            (config.num_attention_heads, *[config.num_key_value_heads] * 2),
        )
        normal, _ = torch_npu.npu_rms_norm(x, self.gains[0], config.rms_norm_eps)
        query, key, value = self.heads(normal).unflatten(1, (-1, width)).split(counts, 1)
        torch_npu._npu_rotary_embedding(positions, query, key, width, angles, True)
        torch_npu._npu_reshape_and_cache(key, value, *self.cache, slots)
        attended, _ = torch_npu.npu_fused_infer_attention_score(
            query,
            *self.cache.flatten(3),
            num_heads=counts[0],
            num_key_value_heads=counts[1],
            scale=width**-0.5,
            **batch,
        )
        normal, _, x = torch_npu.npu_add_rms_norm(
            x, self.merge(attended.flatten(1)), self.gains[1], config.rms_norm_eps
        )
        return x + self.down(torch_npu.npu_swiglu(self.up(normal)))


@torch.inference_mode()
def generate(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    longest, body = max(map(len, prompts)) + count, model.model
    pages = -(-longest // PAGE)
    table = torch.randperm(len(prompts) * pages).view(-1, pages).int().npu()  # any pages will do
    layers, head = (
        [Layer(it, model.config, table.numel()) for it in body.layers],
        Int8Linear(model.lm_head),
    )
    angles = torch.arange(longest, device="npu")[:, None] * body.rotary_emb.inv_freq
    angles = torch.cat([angles.cos(), angles.sin()], 1)
    batch = {"input_layout": "TND", "block_table": table, "block_size": PAGE, "sparse_mode": 3}
    batch["atten_mask"] = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)

    texts, cached = [list(each) for each in prompts], [0] * len(prompts)
    for _ in range(count):
        new = [
            (at, row, text[row])
            for at, text in enumerate(texts)
            for row in range(cached[at], len(text))
        ]
        owners, positions, tokens = torch.tensor(new).npu().unbind(1)
        slots = table[owners, positions // PAGE] * PAGE + positions % PAGE
        ends = [
            *itertools.accumulate(len(text) - old for text, old in zip(texts, cached, strict=True))
        ]
        cached = [len(each) for each in texts]
        batch |= {"actual_seq_lengths": ends, "actual_seq_lengths_kv": cached}
        x = body.embed_tokens(tokens)
        for layer in layers:
            x = layer(x, positions, slots, angles, batch)
        logits = head(body.norm(x[[end - 1 for end in ends]]))
        for text, token in zip(texts, logits.argmax(1).tolist(), strict=True):
            text.append(token)
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompts, agreed = tokenizer(options.prompts).input_ids, 0
    texts = generate(copy.deepcopy(model).npu(), prompts, options.tokens)
    for prompt, text in zip(prompts, texts, strict=True):
        print(repr(tokenizer.decode(text)))
        choices = model(torch.tensor([text[:-1]])).logits[0, len(prompt) - 1 :].argmax(1)
        agreed += int((choices == torch.tensor(text[len(prompt) :])).sum())
    print(f"In float32, transformers chooses {agreed} of these {len(texts) * options.tokens} too.")


if __name__ == "__main__":
    main()
