"""Fine-tunes a pretrained masked language model on a text. One line here is about opforge.

python examples/finetune.py [TEXT_FILE] [--stock]
"""

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

import opforge


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rate", type=float, default=5e-5, help="the learning rate")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the tuned model")
    parser.add_argument("--stock", action="store_true", help="leave PyTorch as it is")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 2) < 1:
        parser.error("sizes must be positive, and the length at least 3")
    if options.text and not options.text.is_file():
        parser.error(f"no such file: {options.text}")
    return options


def main() -> None:
    options = parse()
    if not options.stock:
        opforge.accelerate()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text("utf-8", "replace") if options.text else "".join(topics.values())
    passages = tokenizer(
        text, max_length=options.length, truncation=True, return_overflowing_tokens=True
    )["input_ids"]
    if len(passages) < 2 * options.batch:
        raise SystemExit(f"the text is too short for two batches: {len(passages)} passages")

    # Batches are drawn first. Dropout uses the generator in its own way with and without opforge.
    torch.manual_seed(0)
    passages = [passages[place] for place in torch.randperm(len(passages))]
    hide_words = DataCollatorForLanguageModeling(tokenizer)
    held_out, passages = hide_words(passages[: options.batch]), passages[options.batch :]
    picks = torch.randint(len(passages), (options.steps, options.batch))
    batches = [hide_words([passages[place] for place in row]) for row in picks]

    model = AutoModelForMaskedLM.from_pretrained(options.model)
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, fused=True)

    @torch.no_grad()
    def held_out_loss() -> float:
        return model.eval()(**held_out).loss.item()

    before, seconds = held_out_loss(), []
    model.train()
    for step in trange(options.steps, disable=None, leave=False):
        start = time.perf_counter()
        model(**batches[step]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(f"held-out loss: {before:.3f} before, {held_out_loss():.3f} after")
    print(f"median step: {statistics.median(seconds):.2f} s")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
