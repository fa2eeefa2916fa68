"""Runs a plan: one native loop over its launches, given an array of addresses."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import memory, recording
from ..runtime.plans import CONSTANTS, SKIP_UNLESS, Argument, Place, Plan
from .control import either, loop, when
from .foreign import at_address, call_address, leave, on_stack, word
from .functions import routine
from .pointers import Pointer
from .values import INT32, Value, Variable, where

_MOST_WORDS = 128  # in the block of one launch
_NUMBER = 0  # the slot of a word that is no address, whose own address is therefore 0


@routine
def run_launches(program: Pointer, slots: Pointer) -> Value:
    """`program` has the number of launches. Each is its code, its size, and that many words.

    A word comes as (slot, offset). Returns 0, or torch's code if its thread pool fails.
    """
    block, position, resumes_at = on_stack(_MOST_WORDS), Variable(1), Variable(0)
    for index in loop(0, program[0]):
        launch = program + position
        size = launch[1]
        for at in loop(0, size):
            block[at] = slots[launch[2 + 2 * at]] + launch[3 + 2 * at]
        with when(index >= resumes_at):
            for is_condition in either(launch[0] == SKIP_UNLESS.address):
                if is_condition:
                    resumes_at.set(where(at_address(block[1])[0] == 0, index + 1 + block[2], 0))
                    continue
                error = call_address(launch[0], block).to(INT32)
                with when(error != 0):
                    leave(error)
        position += 2 + 2 * size
    return word(0)


@cache
def _entry() -> Any:
    """It releases the GIL. Bytes pass as their address, and faster if no type is declared."""
    return ctypes.CFUNCTYPE(ctypes.c_int32)(run_launches.address(torch.int64, torch.int64))


def _encoded(argument: Argument, constants: int) -> tuple[int, int]:
    """At run time the slots are 0, the scratch, the inputs and the outputs."""
    if type(argument) is Place:
        slot, offset = argument
        return (_NUMBER, constants + offset) if slot == CONSTANTS else (slot or 1, offset)
    if type(argument) is float:
        return _NUMBER, struct.unpack("@q", struct.pack("@f4x", argument))[0]
    return _NUMBER, argument or 0  # type: ignore[return-value]


class Executable:
    """A plan in the form that `run_launches` reads."""

    needs_python = False  # set once the native path has turned it down

    def __init__(self, plan: Plan) -> None:
        self.plan, self._constants = plan, array("q", plan.constants)
        constants, words = self._constants.buffer_info()[0], [len(plan.launches)]
        for code, threads, arguments in plan.launches:
            assert len(arguments) < _MOST_WORDS
            words += code.address, 1 + len(arguments), _NUMBER, threads
            for argument in arguments:
                words += _encoded(argument, constants)
        self._words = array("q", words).tobytes()
        self._outputs = [(shape, dtype, strides) for shape, strides, dtype in plan.outputs]
        self._absent = [at for at, each in enumerate(plan.results) if each is None]
        self._floats, self._is_single = plan.scratch_bytes // 4, plan.is_single
        self._pack = struct.Struct(f"@8x{1 + len(plan.inputs) + len(plan.outputs)}Q").pack
        self._entry = _entry()
        self.address = ctypes.cast(ctypes.c_char_p(self._words), ctypes.c_void_p).value or 0

    def __call__(self, inputs: Sequence[int]) -> Any:
        """Takes the addresses of tensors that lie as the plan's inputs do, and that outlive it."""
        results: list[Any] = [memory.empty(*each) for each in self._outputs]
        workspace = memory.workspace(self._floats) if self._floats else None
        scratch = 0 if workspace is None else workspace.data_ptr()
        if self._entry(self._words, self._pack(scratch, *inputs, *map(Tensor.data_ptr, results))):
            raise RuntimeError("PyTorch's thread pool failed to run a kernel")
        if self._is_single:
            return results[0]
        for at in self._absent:
            results.insert(at, None)
        return tuple(results)


def bind(planner: Callable[..., Any], *args: Any, **constants: Any) -> Callable[[], Any]:
    """Runs a planner or a kernel on these very CPU tensors, with no cache and no checks."""
    program = Executable(recording.record(partial(planner, **constants), *args))
    tensors = recording.tensors_in(args)
    return lambda: program([each.data_ptr() for each in tensors])
