"""Checks a quantised generate() against float32. `scripts/emulate-arm` runs this under QEMU."""

import copy

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import opforge

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_DIVERGENCE = {"int8": 0.02, "int4": 0.3}

tokenizer = AutoTokenizer.from_pretrained(NAME)
stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
prompt = tokenizer("The seven days of the week are Monday, Tuesday,", return_tensors="pt")
for weights, limit in MOST_DIVERGENCE.items():
    model = opforge.freeze(copy.deepcopy(stock), weights)
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(**prompt, **options)
    with opforge.explain() as calls:
        assert torch.equal(model.generate(**prompt, **options).sequences, found.sequences)
    assert ("cpu", "compiled") in {(call.backend, call.reason) for call in calls}
    with torch.no_grad():
        expected = stock(found.sequences[:, :-1], logits_to_keep=8).logits[0].log_softmax(1)
    logarithms = torch.cat(found.logits).log_softmax(1)
    divergence = F.kl_div(logarithms, expected, reduction="batchmean", log_target=True)
    print(f"{weights}: {tokenizer.decode(found.sequences[0])!r}, KL divergence {divergence:.4f}")
    assert divergence < limit
