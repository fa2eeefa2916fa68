"""Looks bytes up in a small table that is held in a register."""

from collections.abc import Sequence

from .targets import target
from .values import INT8, Value, call, constant, shuffle, typed, where, zeros

_TABLE_BYTES = 16
_X86_SHUFFLES = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """Returns table[index] for each byte of at most one vector. All must be from 0 to 15."""
    assert len(table) == _TABLE_BYTES
    lanes = indices.lanes
    if target().name == "generic":
        found = zeros(lanes, INT8)
        for index, entry in enumerate(table):
            found = where(indices == index, entry, found)
        return found
    if lanes < _TABLE_BYTES:
        repeated = shuffle([indices], [lane % lanes for lane in range(_TABLE_BYTES)])
        return shuffle([look_up_bytes(table, repeated)], range(lanes))
    name = f"x86.{_X86_SHUFFLES[lanes]}" if target().is_x86 else "aarch64.neon.tbl1.v16i8"
    entries = constant([*table] * (lanes // _TABLE_BYTES), INT8)
    return Value(call(f"llvm.{name}", typed(INT8, lanes), entries.ir, indices.ir))
