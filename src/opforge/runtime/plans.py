"""A plan: the launches of one call, as data that can be printed, compared and joined.

Addresses are a slot and an offset in bytes, so one plan serves all tensors of the same layouts.
The slots are the scratch, the plan's own constants, the inputs and then the results.
"""

from typing import NamedTuple

import torch

SCRATCH, CONSTANTS, FIRST_INPUT = range(3)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} strides {self.strides}"


class Place(NamedTuple):
    slot: int
    offset: int


class Code(NamedTuple):
    """One specialisation of a kernel, loaded in this process."""

    name: str
    address: int


# Takes an int64 and a count. If the int64 is 0, that many launches after it are left out.
SKIP_UNLESS = Code("skip_unless", 0)

Argument = Place | int | float | None  # None is the address 0


class Launch(NamedTuple):
    code: Code
    threads: int
    arguments: tuple[Argument, ...]


class Plan(NamedTuple):
    inputs: tuple[Layout, ...]
    results: tuple[Layout | None, ...]  # an absent result has no slot
    is_single: bool  # whether the call returns its one result bare, and not in a tuple
    scratch_bytes: int
    constants: tuple[int, ...]  # int64
    launches: tuple[Launch, ...]

    @property
    def outputs(self) -> list[Layout]:
        return [each for each in self.results if each]

    def __str__(self) -> str:
        tensors = {f"in{at}": each for at, each in enumerate(self.inputs)}
        tensors |= {f"out{at}": each for at, each in enumerate(self.outputs)}
        names = "scratch", "constants", *tensors

        def show(argument: Argument) -> str:
            if not isinstance(argument, Place):
                return str(argument)
            return names[argument.slot] + (f"+{argument.offset}" if argument.offset else "")

        lines = [f"{name}: {layout}" for name, layout in tensors.items()]
        lines += [f"scratch: {self.scratch_bytes} bytes"] * (self.scratch_bytes > 0)
        lines += [f"constants: {list(self.constants)}"] * bool(self.constants)
        lines += [
            f"{code.name}<{threads}>({', '.join(map(show, arguments))})"
            for code, threads, arguments in self.launches
        ]
        return "\n".join(lines)
