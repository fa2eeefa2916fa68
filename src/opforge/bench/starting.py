"""The wait from the end of the imports to the first ten tokens of a saved model, in a new process.

Our time includes loading the tokenizer. llama.cpp is given the prompt's tokens.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import checkpoints, footprint, llama, pretrained
from .benchmarks import Benchmark, Case, Contender, Loss

_NAME = pretrained.SMOLLM["135M"]
_PROMPT = "1, 2, 3, 4, 5, 6, 7, 8,"  # whose continuation has no near ties
_TOKENS = 10
_MISMATCH = Loss("wrong tokens", lambda found, expected: float((found != expected).sum()), 0)

# This is a program of its own, since importing the benchmarks would load much of opforge early.
_PROGRAM = """
import sys, time
import opforge.hf
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, prompt, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
start = time.perf_counter()
inputs = AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=count)
print([time.perf_counter() - start, tokens[0, -count:].tolist()])
"""

_Start = tuple[float, list[int]]  # the seconds and the tokens


def run_program(program: str, arguments: Sequence[Any], has_kernels: bool = True) -> Any:
    """Runs Python code in a new process, and returns the seconds and the answer that it prints."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    variables = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with tempfile.TemporaryDirectory() as empty:
        if not has_kernels:
            variables["OPFORGE_CACHE_DIR"] = empty
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the new process failed:\n{done.stderr}")
    return json.loads(done.stdout)


def _start_llama(path: Path, prompt: list[int], threads: int) -> _Start:
    torch.set_num_threads(threads)
    llama.library()
    start = time.perf_counter()
    model = llama.Llama(path, context=len(prompt) + _TOKENS)
    tokens = [int(model.logits(prompt).numpy().argmax())]
    while len(tokens) < _TOKENS:
        tokens.append(int(model.step(tokens[-1:]).numpy().argmax()))
    return time.perf_counter() - start, tokens


def contender(name: str, start: Callable[[], _Start]) -> Contender:
    return Contender(
        name, lambda: start()[0], answer=lambda: torch.tensor(start()[1]), times_itself=True
    )


def _benchmark(has_kernels: bool) -> Benchmark:
    prompt = pretrained.tokenizer(_NAME)(_PROMPT).input_ids
    folder = checkpoints.folder(_NAME, "CausalLM", "int8")
    ours = partial(run_program, _PROGRAM, (folder, _PROMPT, _TOKENS), has_kernels)
    arguments = llama.quantised_file(_NAME, llama.KINDS["int8"]), prompt, torch.get_num_threads()
    peer = partial(footprint.in_a_new_process, _start_llama, *arguments)

    def continuation(model: Any) -> torch.Tensor:
        return model.generate(torch.tensor([prompt]), max_new_tokens=_TOKENS)[0, -_TOKENS:]

    return Benchmark(
        contender("opforge", ours),
        [contender("llama.cpp", peer)],
        partial(checkpoints.float_answer, _NAME, "CausalLM", (prompt, _TOKENS), continuation),
        losses=[_MISMATCH],
    )


def cases() -> Iterator[Case]:
    if pretrained.missing() or not llama.is_installed():
        return
    for has_kernels, state in (True, "warm"), (False, "empty"):
        label = f"SmolLM2-135M int8, {state} kernel cache"
        yield Case("generate-start", label, partial(_benchmark, has_kernels))
