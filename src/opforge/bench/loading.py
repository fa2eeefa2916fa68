"""How soon a quantised SmolLM2 is ready, in how much memory and how accurately, beside llama.cpp.

Each contender starts in a new process, with its files in the page cache and our kernels compiled.
From floats, llama.cpp is timed on a GGUF file of them, so the conversion to that is not counted.
"""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checkpoints, footprint, llama, pretrained
from .benchmarks import Benchmark, Case, Contender
from .report import Measurement

GROUP = "loading"
_PEER_KINDS = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}
_PROMPT_TOKENS = 8
_SCORED_TOKENS = 384
_MEGABYTE = 1e6


class _Loaded(NamedTuple):
    logits: Callable[[list[int]], Tensor]
    stored_bytes: Callable[[], int]


class _Start(NamedTuple):
    seconds: float
    figures: dict[str, float]
    logits: Any  # an array, since a tensor would have to outlive its process in shared memory


def _import_ours() -> None:
    """Imports the model's class too, which `from_pretrained` would otherwise do."""
    from transformers import LlamaForCausalLM  # noqa: F401

    from .. import hf  # noqa: F401


@torch.inference_mode()
def _logits(model: Any, tokens: list[int]) -> Tensor:
    return model(torch.tensor([tokens])).logits[0]


def _load_ours(name: str, weights: str, saved: str | None) -> _Loaded:
    if saved:
        model = pretrained.load(saved, "CausalLM")
    else:
        model = checkpoints.quantised(name, "CausalLM", weights, local_files_only=True)
    return _Loaded(partial(_logits, model), model.get_memory_footprint)


def _load_llama(path: Path, quantising: tuple[Path, str] | None = None) -> _Loaded:
    if quantising:
        llama.quantise(*quantising, path)
    model = llama.Llama(path, context=_SCORED_TOKENS)
    return _Loaded(
        lambda tokens: model.logits(tokens, rows=len(tokens)), lambda: path.stat().st_size
    )


def _start(
    imports: Callable[[], Any], load: Callable[[], _Loaded], text: list[int], threads: int
) -> _Start:
    torch.set_num_threads(threads)
    began = time.perf_counter()
    imports()
    import_seconds = time.perf_counter() - began
    before = footprint.reset_peak()
    began = time.perf_counter()
    model = load()
    seconds = time.perf_counter() - began
    model.logits(text[:_PROMPT_TOKENS])
    figures = {
        "seconds to the first token": time.perf_counter() - began,
        "seconds of imports after torch": import_seconds,
        "growth to the peak, MB": (footprint.peak() - before) * 2**20 / _MEGABYTE,
        "weights, MB": model.stored_bytes() / _MEGABYTE,
    }
    return _Start(seconds, figures, model.logits(text).numpy().copy())


def _prepare(name: str, weights: str, folder: str, text: list[int], threads: int) -> None:
    """Saves the model, which also downloads it and compiles the kernels."""
    torch.set_num_threads(threads)
    model = checkpoints.quantised(name, "CausalLM", weights)
    _logits(model, text[:_PROMPT_TOKENS])
    model.save_pretrained(folder)


def _start_ours(name: str, weights: str, is_saved: bool, text: list[int]) -> _Start:
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        footprint.in_a_new_process(_prepare, name, weights, folder, text, threads)
        load = partial(_load_ours, name, weights, folder if is_saved else None)
        return footprint.in_a_new_process(_start, _import_ours, load, text, threads)


def _cached(path: Path) -> Path:
    """Reads a file into the page cache."""
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    return path


def _start_llama(name: str, kind: str, is_saved: bool, text: list[int]) -> _Start:
    with tempfile.TemporaryDirectory() as folder:
        if is_saved:
            load = partial(_load_llama, _cached(llama.quantised_file(name, kind)))
        else:
            quantising = _cached(llama.float_file(name)), kind
            load = partial(_load_llama, Path(folder, "model.gguf"), quantising)
        threads = torch.get_num_threads()
        return footprint.in_a_new_process(_start, llama.library, load, text, threads)


def _write_expected(name: str, text: list[int], path: Path) -> None:
    torch.save(_logits(pretrained.load(name, "CausalLM"), text), path)


def _expected(name: str, text: list[int]) -> Tensor:
    """Returns the float32 logits. They are kept under a name that changes with the text."""
    write = partial(footprint.in_a_new_process, _write_expected, name, text)
    return torch.load(pretrained.kept(name, f"logits-{hash(tuple(text)):x}.pt", write))


def _benchmark(name: str, weights: str, is_saved: bool) -> Benchmark:
    text = pretrained.text(name, 1, _SCORED_TOKENS)[0].tolist()
    peers = [
        Contender(f"llama.cpp {kind}", partial(_start_llama, name, kind, is_saved, text))
        for kind in _PEER_KINDS[weights]
    ]
    ours = Contender("opforge", partial(_start_ours, name, weights, is_saved, text))
    return Benchmark(ours, peers, partial(_expected, name, text), losses=[pretrained.DIVERGENCE])


def measure(case: Case, threads: int) -> Measurement:
    """Starts each contender of one of this module's cases once."""
    torch.set_num_threads(threads)
    benchmark = case.build()
    expected = benchmark.expected()
    [loss] = benchmark.losses
    starts = {contender.name: contender.run() for contender in (benchmark.ours, *benchmark.peers)}
    figures: dict[str, dict[str, float]] = {}
    for name, start in starts.items():
        lost = loss.between(torch.from_numpy(start.logits), expected)
        for figure, value in (start.figures | {loss.name: lost}).items():
            figures.setdefault(figure, {})[name] = value
    return Measurement(
        group=case.group,
        label=case.label,
        threads=threads,
        seconds=starts.pop(benchmark.ours.name).seconds,
        peer_seconds={name: start.seconds for name, start in starts.items()},
        share_of_peak=None,
        wrong=[name for name, lost in figures[loss.name].items() if not lost <= loss.limit],
        figures=figures,
    )


def cases() -> Iterator[Case]:
    if pretrained.missing() or not (llama.is_installed() and footprint.can_measure()):
        return
    for weights, size, is_saved in itertools.product(_PEER_KINDS, pretrained.SMOLLM, (False, True)):
        label = f"SmolLM2-{size} {'saved' if is_saved else 'from floats'}"
        build = partial(_benchmark, pretrained.SMOLLM[size], weights, is_saved)
        yield Case(f"{GROUP}-{weights}", label, build)
