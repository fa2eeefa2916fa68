"""The executor: one native loop over launches, given an array of addresses.

An eager call's launches are its plan's kernels. A compiled program has one launch for each step,
which enters the same loop for the step's plan.

Launches are encoded as int64 words: their number, and then for each its code's address, the size of
its block of arguments, and a (slot, offset) pair for each word of that block. The word is the sum
of the slot's address and the offset. Slot 0 holds 0, and so gives plain numbers. Slot 1 is the
scratch, and the tensors follow. A block begins with its launch's threads, which are 0 for a step.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..runtime import memory, recording
from ..runtime.plans import CONSTANTS, SCRATCH, SKIP_UNLESS, Argument, Place, Plan, Split
from ..runtime.threads import max_barrier_threads, max_threads
from .control import either, loop, when
from .foreign import at_address, call_address, leave, on_stack, word
from .functions import routine
from .launching import MOST_REGION_THREADS, in_region, run_launch
from .pointers import CACHE_LINE, Pointer
from .values import Int, Value, Variable, where

_MOST_WORDS = 128  # in the block of one launch
_NUMBER_SLOT, _SCRATCH_SLOT, _FIRST_TENSOR_SLOT = range(3)
_ARENA_SLOTS = struct.Struct("@8xQ")
_POOL_FAILED = "PyTorch's thread pool failed to run a kernel"

_Word = tuple[int, int]  # a slot and an offset


@routine
def _run_launches(launches: Pointer, slots: Pointer, region: Pointer) -> Value:
    """Returns 0, or else stops at the first launch that returns another int32, and returns that."""
    block = on_stack(_MOST_WORDS)
    position = Variable(1)
    resumes_at = Variable(0)  # the first launch that is not skipped
    for index in loop(0, launches[0]):
        launch = launches + position
        code = launch[0]
        size = launch[1]
        for at in loop(0, size):
            block[at] = slots[launch[2 + 2 * at]] + launch[3 + 2 * at]
        with when(index >= resumes_at):
            for is_condition in either(code == SKIP_UNLESS.address):
                if is_condition:
                    flag, count = (block[len(Split._fields) + at] for at in range(2))
                    resumes_at.set(where(at_address(flag)[0] == 0, index + 1 + count, 0))
                    continue
                for is_step in either(block[0] == 0):
                    if is_step:
                        error = call_address(code, block + 1, region)
                    else:
                        error = run_launch(block, region, code)
                    with when(error != 0):
                        leave(error)
        position += 2 + 2 * size
    return word(0)


@routine
def _run_step(block: Pointer, region: Pointer) -> Value:
    """Runs a plan. The block has the step's number, its flag, its plan's launches and its slots.

    It returns 0, torch's code if its thread pool fails, or ~number if a kernel has set the flag.
    """
    failed = at_address(block[1])
    failed[0] = word(0)
    error = _run_launches(at_address(block[2]), block + 3, region)
    return where((error == 0) & (failed[0] != 0), ~block[0], error)


@routine
def _run_in_region(launches: Pointer, slots: Pointer, threads: Int) -> Value:
    call = on_stack(3)
    call[0] = word(launches)
    call[1] = word(slots)
    call[2] = word(0)

    def lead(region: Pointer, own_call: Pointer) -> None:
        own_call[2] = _run_launches(at_address(own_call[0]), at_address(own_call[1]), region)

    error = in_region(threads, call, lead)
    return where(error != 0, error, call[2])


@routine
def execute(launches: Pointer, slots: Pointer, region_threads: Int) -> Value:
    """Runs launches in one parallel region, or with 0 threads for it, each by itself."""
    threads = region_threads & 0xFFFFFFFF  # ctypes passes a C int
    with when(threads > 1):
        leave(_run_in_region(launches, slots, threads))
    return _run_launches(launches, slots, at_address(word(0)))


@cache
def _entry() -> Any:
    """Returns `execute` as a function that releases the GIL.

    It declares no argument types, since bytes then pass as their address by the fastest way.
    """
    return ctypes.CFUNCTYPE(ctypes.c_int32)(execute.address(torch.int64, torch.int64))


def may_open_regions() -> bool:
    """Says whether all of torch's threads can wait for launches at once, each on its own core."""
    return 1 < max_threads() <= min(max_barrier_threads(), MOST_REGION_THREADS)


def region_threads(executables: Sequence["Executable"]) -> int:
    """Returns the threads of one region for these plans, or 0 if they enter the pool only once."""
    if sum(len(executable.teams) for executable in executables) < 2 or not may_open_regions():
        return 0
    return max(executable.most_threads for executable in executables)


def _encoded_launch(address: int, block: Sequence[_Word]) -> list[int]:
    assert len(block) <= _MOST_WORDS
    return [address, len(block), *chain.from_iterable(block)]


def _encoded_argument(argument: Argument, constants: int) -> _Word:
    if type(argument) is Place:
        slot, offset = argument
        if slot == CONSTANTS:
            return _NUMBER_SLOT, constants + offset
        return _SCRATCH_SLOT if slot == SCRATCH else slot, offset
    if type(argument) is float:
        return _NUMBER_SLOT, struct.unpack("@q", struct.pack("@f4x", argument))[0]
    return _NUMBER_SLOT, argument or 0  # type: ignore[return-value]


class Executable:
    """A plan, encoded for the executor."""

    needs_python = False  # set once the native path has turned it down

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._constants = array("q", plan.constants)
        constants = self._constants.buffer_info()[0]
        words = [len(plan.launches)]
        for code, (threads, tasks, in_order), arguments in plan.launches:
            values = max(threads, 1), tasks, int(in_order), *arguments
            block = [_encoded_argument(value, constants) for value in values]
            words += _encoded_launch(code.address, block)
        self._words = array("q", words).tobytes()
        self.address = ctypes.cast(ctypes.c_char_p(self._words), ctypes.c_void_p).value or 0
        self._outputs = [(shape, dtype, strides) for shape, strides, dtype in plan.outputs]
        self._absent = [index for index, result in enumerate(plan.results) if result is None]
        self._floats = plan.scratch_bytes // 4
        self._is_single = plan.is_single
        self._pack = _slot_packer(len(plan.inputs) + len(self._outputs))
        self._entry = _entry()
        self.most_threads = max([launch.threads for launch in plan.launches], default=0)
        self.teams = plan.teams
        self.region_threads = region_threads([self])

    def __call__(self, inputs: Sequence[int]) -> Any:
        """Runs the plan on the tensors at these addresses, which lie as its inputs do."""
        results: list[Any] = [memory.empty(*layout) for layout in self._outputs]
        workspace = memory.workspace(self._floats) if self._floats else None
        scratch = 0 if workspace is None else workspace.data_ptr()
        slots = self._pack(scratch, *inputs, *map(Tensor.data_ptr, results))
        if self._entry(self._words, slots, self.region_threads):
            raise RuntimeError(_POOL_FAILED)
        if self._is_single:
            return results[0]
        for index in self._absent:
            results.insert(index, None)
        return tuple(results)


def _slot_packer(tensors: int) -> Callable[..., bytes]:
    """Returns a function from the addresses of the scratch and of so many tensors to the slots."""
    return struct.Struct(f"@8x{1 + tensors}Q").pack


class StepList:
    """Steps that share buffers, encoded for the executor whatever their sizes are.

    Their scratch slot is an *arena*: an int64 that a kernel sets if an index is out of range, then
    the plans' own scratch, and then buffers. The addresses of the plans follow those of the tensors
    among the slots, so a call with other sizes needs only other slots.
    """

    def __init__(self, steps: Sequence[tuple[int, Sequence[int]]], tensors: int) -> None:
        """Takes each step's plan and buffers, by number. Buffer ~n is the arena's nth."""
        self._entry = _entry()
        self._words = array("q", [len(steps)])
        self._starts = [1]  # of each launch, and of the end
        self._in_arena: list[tuple[int, int]] = []  # a word, and the buffer whose offset it is
        run_step = _run_step.address(torch.int64, torch.int64)
        for number, (plan, buffers) in enumerate(steps):
            block = [
                (_NUMBER_SLOT, 0),
                (_NUMBER_SLOT, number),
                (_SCRATCH_SLOT, 0),
                (_FIRST_TENSOR_SLOT + tensors + plan, 0),
                (_NUMBER_SLOT, 0),
                (_SCRATCH_SLOT, CACHE_LINE),
            ]
            for buffer in buffers:
                block.append((_SCRATCH_SLOT if buffer < 0 else _FIRST_TENSOR_SLOT + buffer, 0))
                if buffer < 0:
                    self._in_arena.append((len(self._words) + 1 + 2 * len(block), ~buffer))
            self._words.extend(_encoded_launch(run_step, block))
            self._starts.append(len(self._words))

    @staticmethod
    def slots(arena: int, first_tensors: bytes, other_tensors: list[int], plans: bytes) -> bytes:
        """Returns the slots, given the addresses of these. Some are already in words."""
        return b"".join((_ARENA_SLOTS.pack(arena), first_tensors, array("Q", other_tensors), plans))

    @staticmethod
    def first_free_byte(scratch: int) -> int:
        """Returns where the arena's buffers may begin, if no plan needs more scratch than this."""
        return CACHE_LINE + scratch + -scratch % CACHE_LINE

    def launches(self, offsets: Sequence[int]) -> bytes:
        """Returns the launches of all steps, given the offset of each buffer in the arena."""
        words = self._words[:]
        for position, buffer in self._in_arena:
            words[position] = offsets[buffer]
        return words.tobytes()

    def only(self, step: int, launches: bytes) -> bytes:
        """Returns these launches without those of all other steps."""
        return struct.pack("@q", 1) + launches[8 * self._starts[step] : 8 * self._starts[step + 1]]

    def run(self, launches: bytes, slots: bytes, region_threads: int = 0) -> int | None:
        """Returns the number of the step that met an index out of range, if one did."""
        status = self._entry(launches, slots, region_threads)
        if status > 0:
            raise RuntimeError(_POOL_FAILED)
        return ~status if status else None


def bind(planner: Callable[..., Any], *args: Any, **constants: Any) -> Callable[[], Any]:
    """Returns a function that runs a planner or a kernel on these very CPU tensors, unchecked."""
    executable = Executable(recording.record(partial(planner, **constants), *args))
    tensors = recording.tensors_in(args)
    return lambda: executable([tensor.data_ptr() for tensor in tensors])
