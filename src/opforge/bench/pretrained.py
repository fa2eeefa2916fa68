"""Unmodified models from Hugging Face: a training step, and greedy decoding."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F

from .. import freeze
from ..aten import accelerate
from ..dispatch import planning
from .benchmarks import Benchmark, Case, Contender, Loss
from .building import through_backend
from .models import DEEP_ERROR, ROUNDED_ERROR, at_high_precision, training_benchmark, training_steps

_PROMPT_TOKENS = _NEW_TOKENS = 32


def _divergence(found: torch.Tensor, expected: torch.Tensor) -> float:
    logarithms = found.log_softmax(-1), expected.log_softmax(-1)
    return float(F.kl_div(*logarithms, reduction="batchmean", log_target=True))


DIVERGENCE = Loss("KL divergence", _divergence, 1.5)


def missing() -> list[str]:
    return [] if find_spec("transformers") else ["transformers"]


def load(name: str, task: str, dtype: Any = torch.float32, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = f"AutoModelFor{task}" if task else "AutoModel"
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype, **options)


def kept(name: str, file_name: str, write: Callable[[Path], object]) -> Path:
    """Returns a file that is made from a model once, and then kept in the user's cache folder."""
    import platformdirs

    path = platformdirs.user_cache_path("opforge-bench") / name.replace("/", "--") / file_name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            write(draft := Path(drafts, file_name))
            draft.replace(path)
    return path


def tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def text(name: str, batch: int, length: int) -> torch.Tensor:
    """Returns a model's tokens for some real English, which is a page of Python's own reference."""

    words = " ".join(topics["types"].split())
    tokens = tokenizer(name)(words, return_tensors="pt").input_ids
    return tokens[0, : batch * length].view(batch, length).clone()


def training(name: str, task: str, batch: int, length: int, is_compiled: bool = False) -> Benchmark:
    model = load(name, task)
    tokens = torch.randint(1000, model.config.vocab_size, (batch, length))
    # Rows end at different places, as in a padded batch.
    mask = torch.arange(length) < torch.linspace(length, 0.75 * length, batch)[:, None]
    labels = torch.randint(2, (batch,))
    if task.endswith("LM"):
        scored = torch.rand(mask.shape) < (0.15 if task == "MaskedLM" else 1)
        labels = tokens.where(mask & scored, -100)

    def loss(run: Any) -> torch.Tensor:
        return run(tokens, attention_mask=mask.long(), labels=labels).loss

    eager = training_benchmark(model, partial(loss, model))
    if not is_compiled:
        return eager
    ours = Contender("opforge", **training_steps(model, partial(loss, through_backend(model))))
    return replace(
        eager,
        ours=ours,
        peers=[replace(eager.ours, name="our eager path"), *eager.peers],
        splits_gain=False,
    )


def _training_at_high_precision(*settings: Any) -> Benchmark:
    """Builds a step at "high" precision. Stock keeps float32, all that it has without AMX."""
    plain = training(*settings)
    return replace(
        plain,
        ours=replace(plain.ours, context=at_high_precision),
        peers=[*plain.peers, replace(plain.ours, name="our float32")],
        weighs_memory=False,
        splits_gain=False,
        tolerance=ROUNDED_ERROR,
    )


def _decoding(name: str, batch: int) -> Benchmark:
    """Builds greedy decoding. It is checked by the logits, since a near tie may fall either way."""
    stock = load(name, "CausalLM").eval()
    frozen = freeze(copy.deepcopy(stock))
    prompt = torch.randint(1000, stock.config.vocab_size, (batch, _PROMPT_TOKENS))

    @torch.inference_mode()
    def decode(model: Any) -> torch.Tensor:
        planning.forget()  # or every length would be one that the process has met
        found = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(found.logits)

    return Benchmark(
        Contender("opforge", partial(decode, frozen), accelerate),
        [Contender("stock", partial(decode, stock))],
        partial(decode, stock),
        tolerance=DEEP_ERROR,
    )


_DISTILBERT = "distilbert/distilbert-base-uncased"
_BERT = "google-bert/bert-base-uncased"
_DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B")}
TRAINED = {
    "DistilBERT masked words 8x128": (_DISTILBERT, "MaskedLM", 8, 128),
    "DistilBERT classifier 8x128": (_DISTILBERT, "SequenceClassification", 8, 128),
    "BERT-base masked words 4x128": (_BERT, "MaskedLM", 4, 128),
    "BERT-base classifier 1x512": (_BERT, "SequenceClassification", 1, 512),
    "distilgpt2 4x128": (_DISTILGPT2, "CausalLM", 4, 128),
    "distilgpt2 1x1024": (_DISTILGPT2, "CausalLM", 1, 1024),
}
_AT_HIGH_PRECISION = {
    "MiniLM 16x128": ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification", 16, 128),
    **{label: TRAINED[label] for label in ("BERT-base classifier 1x512", "distilgpt2 4x128")},
}
_DECODED = {"distilgpt2": _DISTILGPT2, "SmolLM2-135M": SMOLLM["135M"]}


def cases() -> Iterator[Case]:
    if missing():
        return
    for label, settings in TRAINED.items():
        yield Case("pretrained-model", label, partial(training, *settings))
    for label, settings in _AT_HIGH_PRECISION.items():
        yield Case("pretrained-high", label, partial(_training_at_high_precision, *settings))
    for label in "MiniLM 16x128", "distilgpt2 4x128":
        yield Case(
            "compiled-training",
            label,
            partial(training, *_AT_HIGH_PRECISION[label], is_compiled=True),
        )
    for (label, name), batch in itertools.product(_DECODED.items(), (1, 8)):
        yield Case("greedy-decoding", f"{label} B{batch}", partial(_decoding, name, batch))
