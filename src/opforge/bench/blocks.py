"""`compile_blocks` under sentence-transformers: its wait in a new process, and its speed."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pydoc_data.topics import topics
from typing import Any

import torch

from .. import compile_blocks
from . import inference, starting
from .benchmarks import Benchmark, Case, Contender
from .models import DEEP_ERROR

_PROGRAM = """
import sys, time
from sentence_transformers import SentenceTransformer

start = time.perf_counter()
model = SentenceTransformer(sys.argv[1], device="cpu")
if sys.argv[2] == "opforge":
    import opforge
    opforge.compile_blocks(model)
answer = model.encode(sys.argv[3])
model.encode(sys.argv[3:])
print([time.perf_counter() - start, answer.tolist()])
"""


def _sentences(count: int) -> list[str]:
    return " ".join(topics["types"].split()).split(". ")[:count]


def _model() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(inference.MINILM, device="cpu")


def _start() -> Benchmark:
    texts = _sentences(12)
    ours, stock = (
        starting.contender(
            name, partial(starting.run_program, _PROGRAM, (inference.MINILM, name, *texts))
        )
        for name in ("opforge", "stock")
    )
    return Benchmark(ours, [stock], partial(_model().encode, texts[0]), tolerance=DEEP_ERROR)


def _encoding(count: int) -> Benchmark:
    torch.compiler.reset()
    models = {"opforge": compile_blocks(_model()), "stock": _model(), "compiled whole": _model()}
    models["compiled whole"].compile(backend="opforge", dynamic=True)
    texts = _sentences(count)
    ours, *peers = (Contender(name, partial(model.encode, texts)) for name, model in models.items())
    return Benchmark(ours, peers, peers[0].run, tolerance=DEEP_ERROR)


def cases() -> Iterator[Case]:
    if find_spec("sentence_transformers"):
        yield Case("blocks-start", "MiniLM, a text and a batch", _start)
        for count in 1, 32:
            yield Case("blocks-MiniLM", f"{count} texts", partial(_encoding, count))
