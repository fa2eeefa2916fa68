"""Python's side of the table: it adds entries, and keeps alive what they point to."""

import ctypes
import math
import mmap
import threading
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import jit
from ..runtime import gate, internals
from ..runtime.plans import Plan
from . import POOLED_BYTES, abi, keys, serving, state

_CAPACITY = state.SLOTS // 2  # so that a search stays short
_WORD = ctypes.c_int64


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]


class _Table:
    def __init__(self) -> None:
        size = state.FIRST_WORKSPACE + state.WORKSPACES * state.WORKSPACE_BYTES
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.kept: list[Any] = []  # for each entry
        self.sites: set[Any] = set()


def _suits(plan: Plan, arguments: int) -> bool:
    is_large = any(
        math.prod(each.shape) * each.dtype.itemsize >= POOLED_BYTES for each in plan.outputs
    )
    fits = plan.scratch_bytes <= state.WORKSPACE_BYTES and len(plan.results) <= arguments
    return fits and not is_large


def _action(program: jit.Program) -> list[int]:
    plan = program.plan
    words = [program.address, plan.scratch_bytes > 0, len(plan.results)]
    for each in plan.results:
        layout = each and (abi.dtype_code(each.dtype), len(each.shape), *each.shape, *each.strides)
        words += layout or (-1, 0)
    return words


class _Binding:
    """Where a site lies in the dispatcher."""

    def __init__(self, site: Any, findings: abi.Findings, describe: int) -> None:
        self.python = abi.contents(site.own)[:2]
        self.operator, self.at = abi.operator_words(site.name), findings.table_words[site.key]
        self.arguments = internals.count_arguments(site.name)
        self.is_usable = self.python[1] == findings.python_kernel
        abi.contents(site.own)[1] = describe  # a copy, which is called for nothing else

    def redirect(self, enter: int) -> None:
        """Torch writes its table anew whenever a kernel is registered, and may have undone this."""
        if self.operator[self.at : self.at + 2] == self.python:
            self.operator[self.at + 1] = enter


class Server:
    def __init__(self) -> None:
        self._findings, self._lock = abi.probe(), threading.RLock()
        self._described = array("q", [0] * (1 + state.MOST_KEY_WORDS))
        self.table, self._retired = _Table(), list[_Table]()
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
        finds = keys.find_slot.address(torch.int64, torch.int64)
        self._find_slot = ctypes.PYFUNCTYPE(*[_WORD] * 4)(finds)
        # The dispatcher may call us until the process ends, whatever Python tears down before.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, gate.closers)))

    def clear(self) -> None:
        with self._lock:
            self._retired.append(self.table)
            self.table = _Table()
            if not self._swap(self.table.address):
                self._retired.clear()

    def reset_in_child(self) -> None:
        """The parent's other threads are gone, and so are the workers that its plans count on."""
        self._lock, self._state[state.FIELDS.index("readers")] = threading.RLock(), 0
        self.clear()

    def _insert(self, key: Sequence[int], action: Sequence[int], *kept: Any) -> None:
        entry = array("q", [len(key), *key, *action])
        slot = abi.words(self._find_slot(self.table.address, _address(entry) + 8, len(key)))
        if not slot[0]:
            self.table.kept.append((entry, *kept))
            slot[0] = _address(entry)  # x86 keeps stores in order, so the entry is visible first

    def publish(
        self,
        table: _Table,
        site: Any,
        program: jit.Program | None,
        dispatch_keys: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Has calls like this one run the program, or without one, PyTorch's kernel."""
        if program and not _suits(program.plan, internals.count_arguments(site.name)):
            program.needs_python = True
            return
        with self._lock:
            if len(table.kept) >= _CAPACITY and table is self.table:
                self.clear()
            if table is not self.table or gate.closers.value or internals.is_observed():
                return
            site.binding = binding = site.binding or _Binding(site, self._findings, self._describe)
            if not binding.is_usable:
                return
            if site not in table.sites:
                table.sites.add(site)
                self._insert(binding.python[:1], [binding.arguments])
            site.own.call_boxed(dispatch_keys, *args, **kwargs)
            if length := self._described[0]:
                action = _action(program) if program else [0, *abi.contents(site.stock)[:2]]
                self._insert(self._described[1 : 1 + length], action, program)
                binding.redirect(self._enter)
