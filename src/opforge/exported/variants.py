"""The programs that an exported graph has been compiled to, and their place in the kernel cache.

Tracing treats the sizes 0 and 1 apart, and may assume more. So a graph has a *variant* for each
kind of sizes that it meets. A variant holds no weights, and so serves any file with the same graph.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from ..dispatch import routing
from ..program import files
from ..program.expressions import evaluate
from ..program.programs import Preparation, Program
from ..program.records import Measure
from ..runtime import machine, sources

MOST_VARIANTS = 8  # for the same sizes of 0 and 1


class Variant(NamedTuple):
    """A program that takes the symbols, the tensors among the arguments, and then its `weights`.

    Each of those is the name of an exported one, or says how to compute it from such.
    """

    program: Program
    weights: Sequence[str | Preparation]

    def serves(self, symbols: Sequence[int]) -> bool:
        own = [symbol.source.of(symbols) for symbol in self.program.symbols]  # without 0 and 1
        return all(
            (subject.of(symbols) if type(subject) is Measure else evaluate(subject, own))
            == evaluate(expected, own)
            for subject, expected in self.program.guards
        )


def size_classes(symbols: Sequence[int]) -> tuple[int, ...]:
    return tuple(min(value, 2) for value in symbols)


def _entry_name(digest: str, symbols: Sequence[int], index: int) -> str | None:
    """Returns a name that changes with anything that the variant rests on, if that is known."""
    if not (source := sources.digest_of_package()):
        return None
    host = machine.current.profile_in_use(), routing.jit().target().name
    key = digest, size_classes(symbols), index, source, torch.__version__, host
    return f"program.{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


def _encoded(variant: Variant) -> bytes:
    """Returns a variant as JSON. Repeated layers share the programs that prepare their weights."""
    numbers = {variant.program: 0}
    weights: list[Any] = [
        weight
        if isinstance(weight, str)
        else [numbers.setdefault(weight.program, len(numbers)), *weight[1:]]
        for weight in variant.weights
    ]
    return json.dumps([list(map(files.encoded, numbers)), weights]).encode()


def _decoded(data: bytes) -> Variant:
    contents, weights = json.loads(data)
    programs = list(map(files.decoded, contents))

    def preparation(number: int, names: list[str], packed: list[Any]) -> Preparation:
        return Preparation(programs[number], tuple(names), tuple(map(tuple, packed)))

    return Variant(programs[0], [own if type(own) is str else preparation(*own) for own in weights])


def cached(digest: str, symbols: Sequence[int]) -> tuple[Variant | None, int]:
    """Returns the cached variant that serves these sizes, or else the index of a free entry."""
    free = MOST_VARIANTS - 1
    for index in range(MOST_VARIANTS):
        name = _entry_name(digest, symbols, index)
        if not (entry := name and routing.jit().cache.read(name)):
            free = min(free, index)
        elif (variant := _decoded(entry.code)).serves(symbols):
            return variant, index
    return None, free


def store(variant: Variant, digest: str, symbols: Sequence[int], index: int) -> None:
    cache = routing.jit().cache
    if name := _entry_name(digest, symbols, index):
        with suppress(files.ProgramFileError):  # such a variant is compiled in each process
            cache.write(name, cache.CachedObject(_encoded(variant), []))
