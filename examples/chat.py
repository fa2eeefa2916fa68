"""Chats with a small language model in int8. Ctrl-C interrupts an answer, and Ctrl-D ends."""

import argparse
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from opforge.hf import OpforgeConfig


def typed_lines() -> Iterator[str]:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")


@contextmanager
def stopping_at_ctrl_c() -> Iterator[list]:
    """Gives stopping criteria that end an answer between two tokens, so its cache stays whole."""
    pressed = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield [lambda tokens, scores: torch.tensor([pressed.is_set()])]
    finally:
        signal.signal(signal.SIGINT, previous)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help="by default, each line that you type")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", choices=["int8", "int4"], default="int8")
    parser.add_argument("--tokens", type=int, default=300, help="the most in an answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, quantization_config=OpforgeConfig(options.weights)
    )

    messages = []
    cache = None
    cached_tokens = []
    for question in options.questions or typed_lines():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        tokens = prompt.input_ids[0].tolist()
        if tokens[:-1][: len(cached_tokens)] != cached_tokens:  # the template rewrote a turn
            cache = None
            cached_tokens = []

        start = time.perf_counter()
        with stopping_at_ctrl_c() as criteria:
            result = model.generate(
                prompt.input_ids,
                attention_mask=prompt.attention_mask,
                cache=cache,
                max_new_tokens=options.tokens,
                do_sample=True,
                temperature=0.3,
                top_p=0.9,
                repetition_penalty=1.1,
                streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
                stopping_criteria=criteria,
                return_dict_in_generate=True,
            )
        answer = result.sequences[0, len(tokens) :]
        rate = len(answer) / (time.perf_counter() - start)
        print(f"[{len(answer)} tokens at {rate:.1f} a second, after {len(cached_tokens)} cached]")

        cache = result.cache
        cached_tokens = result.sequences[0, :-1].tolist()  # the model has not read the last one
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    main()
