"""Chats with a small language model, whose weights are int8 and whose forward pass is compiled."""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import opforge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help="by default, each line that you type")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", choices=["int8", "int4"], default="int8")
    parser.add_argument("--tokens", type=int, default=100, help="the most in an answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    opforge.freeze(model, weights=options.weights)
    model.forward = torch.compile(model.forward, backend="opforge", dynamic=True)

    print("The first answer waits for PyTorch to trace the model, which can take minutes.")
    streamer, messages = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), []
    for question in options.questions or sys.stdin:
        messages.append({"role": "user", "content": question.strip()})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        start = time.perf_counter()
        tokens = model.generate(
            prompt.input_ids,
            attention_mask=prompt.attention_mask,
            max_new_tokens=options.tokens,
            do_sample=False,
            streamer=streamer,
        )
        seconds, answer = time.perf_counter() - start, tokens[0, prompt.input_ids.shape[1] :]
        print(f"[{len(answer)} tokens at {len(answer) / seconds:.1f} a second]")
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    main()
