"""Tunes an adapter on a quantised language model, saves it, merges it, and generates.

python examples/finetune.py FOLDER [TEXT_FILE] [--weights int4] [--stock]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import opforge
from opforge.hf import OpforgeConfig

HELD_OUT_PASSAGES = 16


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the adapter and the merged model")
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--weights", choices=["float32", "int8", "int4"], default="int8")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rate", type=float, default=5e-4, help="the learning rate")
    parser.add_argument("--checkpointing", action="store_true", help="save memory, but take longer")
    parser.add_argument("--stock", action="store_true", help="only train, in float32 on PyTorch")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1) < 1:
        parser.error("sizes must be positive, and the length at least 2")
    if options.text and not options.text.is_file():
        parser.error(f"no such file: {options.text}")
    return options


def passages(options: argparse.Namespace, tokenizer: Any) -> list[dict[str, torch.Tensor]]:
    text = options.text.read_text("utf-8", "replace") if options.text else "".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens[: len(tokens) - len(tokens) % options.length].view(-1, options.length)
    if len(rows) < HELD_OUT_PASSAGES + options.batch:
        raise SystemExit(f"the text is too short: it has only {len(rows)} passages")
    return [{"input_ids": row, "labels": row} for row in rows[torch.randperm(len(rows))]]


def train(options: argparse.Namespace, examples: list[Any], quantising: dict[str, Any]) -> bool:
    """Returns whether this is the main process, of those that torchrun may have started."""
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, **quantising)
    torch.manual_seed(0)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(base, adapters)
    if not options.stock:
        opforge.accelerate()
        torch.set_float32_matmul_precision("high")
        opforge.compile_blocks(model)
    arguments = TrainingArguments(
        options.folder,
        per_device_train_batch_size=options.batch,
        per_device_eval_batch_size=options.batch,
        max_steps=options.steps,
        learning_rate=options.rate,
        gradient_checkpointing=options.checkpointing,
        save_strategy="no",
        use_cpu=True,
    )
    held_out, examples = examples[:HELD_OUT_PASSAGES], examples[HELD_OUT_PASSAGES:]
    trainer = Trainer(model, arguments, train_dataset=examples, eval_dataset=held_out)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"held-out loss: {before:.4f} before, {trainer.evaluate()['eval_loss']:.4f} after")
    trainer.save_model(str(options.folder / "adapter"))
    return trainer.is_world_process_zero()


def merged(options: argparse.Namespace, weights: str | None) -> Any:
    """Merges into the float weights and quantises again, since rounding would lose the adapter."""
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, options.folder / "adapter").merge_and_unload()
    return opforge.freeze(model, weights)


def main() -> None:
    options = parse()
    weights = None if options.stock or options.weights == "float32" else options.weights
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    torch.manual_seed(0)
    examples = passages(options, tokenizer)
    quantising = {"quantization_config": OpforgeConfig(weights)} if weights else {}
    if not train(options, examples, quantising) or options.stock:
        return
    model = merged(options, weights)
    for part in model, tokenizer:
        part.save_pretrained(options.folder / "merged")
    prompt = examples[0]["input_ids"][None, :16]
    print(tokenizer.decode(model.generate(prompt, max_new_tokens=40, do_sample=False)[0]))


if __name__ == "__main__":
    main()
