"""Loads and stores. Nothing outside a span is touched, so a tensor may end at a page's end."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from llvmlite import ir

from .control import Span, when
from .formats import STORED, narrow, widen
from .targets import target
from .values import (
    INT32,
    INT64,
    VOID,
    Operand,
    Value,
    Variable,
    builder,
    call,
    shuffle,
    type_suffix,
    typed,
    unify,
    zeros,
)

CACHE_LINE = 64  # bytes


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. `+` counts in elements; `[]` takes an index or a `Span`."""

    ir: ir.Value
    dtype: torch.dtype
    is_streamed: bool = False  # see `streamed_ranges`

    def __add__(self, offset: Operand) -> Pointer:
        index = unify(offset)[0].ir
        address = builder().gep(self.ir, [index], source_etype=STORED[self.dtype])
        return Pointer(address, self.dtype, self.is_streamed)

    def view(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.ir, dtype, self.is_streamed)

    @property
    def streamed(self) -> Pointer:
        return Pointer(self.ir, self.dtype, is_streamed=True)

    @property
    def exists(self) -> Value:
        """Says whether the address is other than 0. That makes a tensor optional at run time."""
        return Value(builder().ptrtoint(self.ir, INT64)) != 0

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """Returns this pointer, or `other` where `condition` holds."""
        assert self.dtype is other.dtype
        return Pointer(builder().select(condition.ir, other.ir, self.ir), self.dtype)

    def prefetch(self, *, write: bool = False, level: int = 1) -> None:
        """Asks for this cache line. It never faults, so the address may lie outside the tensor."""
        call("llvm.prefetch.p0", VOID, self.ir, INT32(int(write)), INT32(4 - level), INT32(1))

    def __getitem__(self, at: Span | Operand) -> Value:
        """Loads and widens elements. Lanes that do not exist read as zero."""
        at = at if isinstance(at, Span) else Span(at, 1)
        first = self + at.offset
        if at.count is None:
            stored = first._load(at.lanes)
        elif target().name == "avx512" or (target().name == "avx2" and self.dtype.itemsize >= 4):
            blank = zeros(at.lanes, STORED[self.dtype]).ir
            name = f"llvm.masked.load.{type_suffix(STORED[self.dtype], at.lanes)}.p0"
            stored = Value(call(name, blank.type, first.ir, INT32(1), at.mask().ir, blank))
        else:
            stored = first._load_pieces(at.lanes, at.count)
        return widen(stored, self.dtype)

    def __setitem__(self, at: Span | Operand, value: Value) -> None:
        at = at if isinstance(at, Span) else Span(at, 1)
        first = self + at.offset
        stored = narrow(value.broadcast(at.lanes), self.dtype)
        if at.count is None:
            first._store(stored)
        elif target().name == "avx512":  # AVX2 has masked stores too, but AMD microcodes them
            name = f"llvm.masked.store.{type_suffix(stored.element, at.lanes)}.p0"
            call(name, VOID, stored.ir, first.ir, INT32(1), at.mask().ir)
        else:
            first._store_pieces(stored, at.count)

    def _load(self, lanes: int) -> Value:
        return Value(builder().load(self.ir, typ=typed(STORED[self.dtype], lanes), align=1))

    def _store(self, stored: Value) -> None:
        size = min(stored.lanes * self.dtype.itemsize, CACHE_LINE)
        store = builder().store(stored.ir, self.ir, align=size if self.is_streamed else 1)
        if self.is_streamed:
            store.set_metadata("nontemporal", builder().module.add_metadata([INT32(1)]))

    # Without masks a tail moves in pieces, one for each set bit of its length, largest first in
    # memory: 7 = 4 + 2 + 1. That takes log2(lanes) branches, where LLVM's own takes one a lane.

    def _load_pieces(self, lanes: int, count: Value) -> Value:
        gathered = Variable(zeros(lanes, STORED[self.dtype]))
        for size in _piece_sizes(lanes):
            with when(count & size != 0):
                piece = (self + (count & -2 * size))._load(size)
                piece = shuffle([piece], [lane % size for lane in range(lanes)])
                order = [*range(size), *range(lanes, 2 * lanes - size)]
                gathered.set(shuffle([piece, gathered], order))
        return gathered.get()

    def _store_pieces(self, stored: Value, count: Value) -> None:
        lanes = stored.lanes
        rest = Variable(stored)
        for size in reversed(_piece_sizes(lanes)):
            with when(count & size != 0):
                (self + (count & -2 * size))._store(shuffle([rest], range(size)))
                rest.set(shuffle([rest], [(lane + size) % lanes for lane in range(lanes)]))


def _piece_sizes(lanes: int) -> list[int]:
    return [1 << bit for bit in range(lanes.bit_length())]
