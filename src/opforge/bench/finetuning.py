"""Whole steps of transformers' Trainer, with `accelerate()` and `compile_blocks`, beside stock.

Each side has a process of its own, so that its peak memory is its own. They take turns at every
step, so that a noisy spell hits both. Rows end between three quarters of the length and all of it.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import accelerate, compile_blocks
from ..testing.tolerance import relative_error
from . import footprint, inference, pretrained, vision
from .benchmarks import Case
from .pretrained import SMOLLM
from .report import Measurement

GROUP = "finetune"
_STEPS = 7
_MASKED_SHARE = 0.15
_MASK_TOKEN = 103  # in the vocabulary that BERT and MiniLM share
_LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}
# A quantised base is another model, and ReLUs' kinks magnify any rounding.
_MOST_GRADIENT_ERROR = {None: 0.05, "int8": 0.3, "int4": 1.0}
_SETTLE_SECONDS = 0.05  # for the other side's workers to stop spinning


class Job(NamedTuple):
    name: str
    task: str
    batch: int
    length: int = 0
    has_adapters: bool = False
    weights: str | None = None  # of our base; stock's is always float32
    precision: str = "high"  # ours; stock's products are float32 at either


def _examples(job: Job) -> list[dict[str, Tensor]]:
    if not job.length:
        images = vision.photographs(job.batch)
        return [{"pixel_values": image, "labels": torch.randint(1000, ())} for image in images]
    tokens = pretrained.text(job.name, job.batch, job.length)
    mask = (
        torch.arange(job.length) < torch.linspace(job.length, 0.75 * job.length, job.batch)[:, None]
    )
    is_scored = mask & (torch.rand(mask.shape) < (_MASKED_SHARE if job.task == "MaskedLM" else 1))
    labels = tokens.where(is_scored, -100)
    if job.task == "MaskedLM":
        tokens = tokens.where(~is_scored, _MASK_TOKEN)
    rows = zip(tokens, mask.long(), labels, strict=True)
    return [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows]


def _model(job: Job, is_ours: bool) -> Any:
    options = {}
    if is_ours and job.weights:
        from ..hf import OpforgeConfig

        options["quantization_config"] = OpforgeConfig(job.weights)
    torch.manual_seed(0)  # for a head that the checkpoint lacks
    model = pretrained.load(job.name, job.task, **options)
    torch.manual_seed(0)
    if job.has_adapters:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **_LORA))
    if not job.length:
        model = model.to(memory_format=torch.channels_last)  # which is stock's faster one too
    if is_ours:
        accelerate()
        torch.set_float32_matmul_precision(job.precision)
        compile_blocks(model)
    return model


def _gradient(model: Any, examples: list[dict[str, Tensor]]) -> Any:
    """Returns some elements of each weight's gradient, without dropout."""
    for module in model.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    batch = {key: torch.stack([example[key] for example in examples]) for key in examples[0]}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    grads = torch.autograd.grad(model(**batch).loss, trained, materialize_grads=True)
    return torch.cat([grad.flatten()[:10_000] for grad in grads]).numpy()


def _train(job: Job, is_ours: bool, threads: int, pipe: Any) -> None:
    """Takes a step whenever it is told to, and sends its seconds. A rate of 0 keeps the weights."""
    import transformers

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            pipe.recv()
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            pipe.send(time.perf_counter() - self.start)

    torch.set_num_threads(threads)
    model = _model(job, is_ours)
    examples = _examples(job)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=job.batch,
            max_steps=_STEPS,
            learning_rate=0.0,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[Turns])
        trainer.remove_callback(transformers.PrinterCallback)
        pipe.send(None)
        trainer.train()
    pipe.recv()
    pipe.send((footprint.peak() * 2**20 / 1e6, _gradient(model, examples)))


def measure(case: Case, threads: int) -> Measurement:
    job: Any = case.build()
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for name in "opforge", "stock":
        pipes[name], own = context.Pipe()
        context.Process(
            target=_train, args=(job, name != "stock", threads, own), daemon=True
        ).start()
        own.close()
    for pipe in pipes.values():
        pipe.recv()

    def turn() -> dict[str, Any]:
        answers = {}
        for name, pipe in pipes.items():
            time.sleep(_SETTLE_SECONDS)
            pipe.send(None)
            answers[name] = pipe.recv()
        return answers

    first, *later = [turn() for _ in range(_STEPS)]
    ends = turn()
    best = {name: min(seconds[name] for seconds in later) for name in pipes}
    error = relative_error(*(torch.from_numpy(gradient) for _, gradient in ends.values()))
    return Measurement(
        group=case.group,
        label=case.label,
        threads=threads,
        seconds=best["opforge"],
        peer_seconds={"stock": best["stock"]},
        share_of_peak=None,
        wrong=[] if error <= _MOST_GRADIENT_ERROR[job.weights] else ["opforge"],
        figures={
            "seconds of the first step": first,
            "peak memory, MB": {name: peak for name, (peak, _) in ends.items()},
            "distance from stock's gradient": {"opforge": error, "stock": 0.0},
        },
    )


_ADAPTED = Job(SMOLLM["135M"], "CausalLM", 2, 256, has_adapters=True)
_JOBS = {
    "LoRA on SmolLM2-135M": _ADAPTED,
    "LoRA on it in int8": _ADAPTED._replace(weights="int8"),
    "LoRA on it in int4": _ADAPTED._replace(weights="int4"),
    "LoRA in full float32": _ADAPTED._replace(precision="highest"),
    "MiniLM 16x128": Job(inference.MINILM, "MaskedLM", 16, 128),
    "BERT-base 4x128": Job("google-bert/bert-base-uncased", "MaskedLM", 4, 128),
    "distilgpt2 4x128": Job("distilbert/distilgpt2", "CausalLM", 4, 128),
    "ResNet-50 B8": Job("microsoft/resnet-50", "ImageClassification", 8),
}


def cases() -> Iterator[Case]:
    if all(map(find_spec, ("peft", "skimage"))) and footprint.can_measure():
        for label, job in _JOBS.items():
            yield Case(GROUP, label, partial(Job, *job))  # type: ignore[arg-type]
