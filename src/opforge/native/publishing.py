"""Python's side of the table: it adds and evicts entries, and keeps alive what they point to."""

import ctypes
import heapq
import math
import mmap
import threading
from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from .. import jit
from ..runtime import gate, internals, memory
from ..runtime.plans import Plan
from . import POOLED_BYTES, abi, keys, serving, state

_CAPACITY = state.BUCKETS // 2  # calls, so that a search stays short
_WORD = ctypes.c_int64

# Each call that is under way takes a workspace. Only the pages that kernels touch become resident.
# Scratch grows with a launch's threads, but a process with that many has few calls under way.
_USUAL_WORKSPACES = 16
_USUAL_WORKSPACE_BYTES = 4 << 20
_LARGE_WORKSPACES = 2


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]


class _CallEntry(NamedTuple):
    """The entry of a call. Entries sort by their last use."""

    last_use: int  # as Python last saw it; native code may have noted a later one since
    added: int  # the clock at that time, which breaks ties
    words: "array[int]"
    executable: jit.Executable | None  # which the words point to


class _Mapping:
    """Zeros that last for as long as this object does."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))


class _Scratch(_Mapping):
    """Workspaces of one size. `state` has their layout."""

    def __init__(self, size: int) -> None:
        count = _USUAL_WORKSPACES if size == _USUAL_WORKSPACE_BYTES else _LARGE_WORKSPACES
        super().__init__(state.FIRST_WORKSPACE + count * size)
        abi.words(self.address)[state.WORKSPACES] = count
        abi.words(self.address)[state.WORKSPACE_BYTES] = size


def _workspace_bytes(plan: Plan) -> int:
    """Returns the size of the workspaces that a plan would use, which may be too small for it."""
    is_usual = plan.scratch_bytes <= _USUAL_WORKSPACE_BYTES
    return _USUAL_WORKSPACE_BYTES if is_usual else 4 * memory.most_kept_floats()


class _Table(_Mapping):
    """A hash table that native code reads. `state` has its layout."""

    def __init__(self) -> None:
        super().__init__(8 * (state.FIRST_BUCKET + state.BUCKETS))
        self.scratch: dict[int, _Scratch] = {}  # by the size of their workspaces
        self.sites: dict[Any, Any] = {}  # whose entries are never evicted
        self.calls: list[_CallEntry] = []  # a heap

    @property
    def clock(self) -> int:
        return abi.words(self.address)[state.CLOCK]

    def _link_to(self, entry: "array[int]") -> Any:
        key = _address(entry) + 8 * state.KEY
        return abi.words(_find_link()(self.address, key, entry[state.KEY_LENGTH]))

    def insert(self, key: Sequence[int], action: Sequence[int]) -> "array[int] | None":
        """Returns the new entry, which the caller must keep, or None if the key has one."""
        entry = array("q", [0, self.clock, len(key), *key, *action])
        link = self._link_to(entry)
        if link[0]:
            return None
        abi.words(self.address)[state.CLOCK] += 1
        link[0] = _address(entry)  # x86 keeps stores in order, so the entry is visible first
        return entry

    def scratch_for(self, plan: Plan) -> int:
        """Returns the address of the plan's scratch, or 0 if it needs none."""
        if not plan.scratch_bytes:
            return 0
        if (size := _workspace_bytes(plan)) not in self.scratch:
            self.scratch[size] = _Scratch(size)
        return self.scratch[size].address

    def evict(self) -> _CallEntry:
        """Unlinks the least recently used call, and returns its entry."""
        while (last_use := self.calls[0].words[state.LAST_USE]) != self.calls[0].last_use:
            heapq.heapreplace(self.calls, self.calls[0]._replace(last_use=last_use))
        oldest = heapq.heappop(self.calls)
        self._link_to(oldest.words)[0] = oldest.words[state.NEXT]
        return oldest


@cache
def _find_link() -> Any:
    return ctypes.PYFUNCTYPE(*[_WORD] * 4)(keys.find_link.address(torch.int64, torch.int64))


def _suits(plan: Plan, arguments: int) -> bool:
    """Returns whether native code can run a plan for an operator of so many arguments."""
    is_large = any(
        math.prod(shape) * dtype.itemsize >= POOLED_BYTES for shape, _, dtype in plan.outputs
    )
    fits = plan.scratch_bytes <= _workspace_bytes(plan) and len(plan.results) <= arguments
    return fits and not is_large


def _action(table: _Table, executable: jit.Executable) -> list[int]:
    """Returns what follows the key of a call that has a plan, as `serving` describes it."""
    plan = executable.plan
    words = [
        executable.address,
        table.scratch_for(plan),
        len(plan.results),
        executable.region_threads,
    ]
    for result in plan.results:
        if result is None:
            words += -1, 0
        else:
            words += abi.dtype_code(result.dtype), len(result.shape), *result.shape, *result.strides
    return words


class _DispatchSlot:
    """Where a site lies in the dispatcher."""

    def __init__(self, site: Any, findings: abi.Findings, describe: int) -> None:
        self.python = abi.contents(site.own)[:2]  # our kernel's functor and boxed function
        self.operator = abi.operator_words(site.name)
        self.at = findings.table_words[site.key]
        self.arguments = internals.count_arguments(site.name)
        self.is_usable = self.python[1] == findings.python_kernel
        abi.contents(site.own)[1] = describe  # a copy, which is called for nothing else

    def redirect(self, enter: int) -> None:
        """Points the site at native code. Torch undoes that whenever a kernel is registered."""
        if self.operator[self.at : self.at + 2] == self.python:
            self.operator[self.at + 1] = enter


class Server:
    """The native code, its shared state, and the current table."""

    def __init__(self) -> None:
        self._findings = abi.probe()
        self._lock = threading.RLock()
        self._described = array("q", [0] * (1 + state.MOST_KEY_WORDS))
        self.table = _Table()
        self._retired: list[_Table | _CallEntry] = []  # which a thread may still be reading
        fields = {name: abi.address_of(name) for name in abi.SYMBOLS} | {
            "readers": 0,
            "table": self.table.address,
            "gate": ctypes.addressof(gate.closers),
            "python_kernel": self._findings.python_kernel,
            "described": _address(self._described),
        }
        self._state = array("q", [fields[name] for name in state.FIELDS])
        jit.provide(state.NAME, _address(self._state))
        self._enter = serving.enter.address(abi=self._findings.abi)
        self._describe = serving.describe.address(abi=self._findings.abi)
        self._swap = ctypes.PYFUNCTYPE(_WORD, _WORD)(serving.swap_table.address())
        _find_link()  # so that a failure to build it shows now
        memory.scratch_keepers.append(self._free_large_scratch)
        # The dispatcher may call us until the process ends, whatever Python tears down before.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, gate.closers)))

    def _retire(self, unreachable: _Table | _CallEntry) -> None:
        """Frees what no new reader can reach, as soon as no earlier reader is left."""
        self._retired.append(unreachable)
        if not self._swap(self.table.address):
            self._retired.clear()

    def clear(self) -> None:
        with self._lock:
            old, self.table = self.table, _Table()
            self._retire(old)

    def _free_large_scratch(self) -> None:
        if self.table.scratch.keys() - {_USUAL_WORKSPACE_BYTES}:
            self.clear()

    def reset_in_child(self) -> None:
        """Starts afresh after a fork, which ends other threads and the workers that plans need."""
        self._lock = threading.RLock()
        self._state[state.FIELDS.index("readers")] = 0
        self.clear()

    def publish(
        self,
        table: _Table,
        site: Any,
        executable: jit.Executable | None,
        dispatch_keys: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Has calls like this one run the plan, or without one, PyTorch's kernel."""
        if executable and not _suits(executable.plan, internals.count_arguments(site.name)):
            executable.needs_python = True
            return
        with self._lock:
            if table is not self.table or gate.closers.value or internals.is_observed():
                return
            site.slot = slot = site.slot or _DispatchSlot(site, self._findings, self._describe)
            if not slot.is_usable:
                return
            if site not in table.sites:
                table.sites[site] = table.insert(slot.python[:1], [slot.arguments])
            site.own.call_boxed(dispatch_keys, *args, **kwargs)
            if length := self._described[0]:
                if executable:
                    action = _action(table, executable)
                else:
                    action = [0, *abi.contents(site.stock)[:2]]
                now = table.clock
                if words := table.insert(self._described[1 : 1 + length], action):
                    heapq.heappush(table.calls, _CallEntry(now, now, words, executable))
                if len(table.calls) > _CAPACITY:
                    self._retire(table.evict())
                slot.redirect(self._enter)
