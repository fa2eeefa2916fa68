"""A plan: the launches of one call, as data that can be printed and compared.

Addresses are a slot and an offset in bytes, so one plan serves all tensors of the same layouts.
The slots are the scratch, the plan's own constants, the inputs and then the results.
"""

from typing import NamedTuple, cast

import torch

SCRATCH, CONSTANTS, FIRST_INPUT = range(3)


class Layout(NamedTuple):
    """How a tensor lies in memory, from its first element on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} strides {self.strides}"


class Place(NamedTuple):
    """An address, as an offset in bytes from the start of a slot."""

    slot: int
    offset: int


class Code(NamedTuple):
    """One specialisation of a kernel, loaded in this process."""

    name: str
    address: int


# This takes an int64 and a count. If the int64 is 0, that many launches after it are left out.
SKIP_UNLESS = Code("skip_unless", 0)

Argument = Place | int | float | None  # None is the address 0


class Split(NamedTuple):
    """How threads share a launch. Without `tasks`, each does one even part.

    With them, each claims one task at a time, so a slow core simply does fewer. It begins with its
    even share, whose data its caches may hold from the last call, and then helps the others. The
    bounds of the tasks are fixed, so the result has the same bits in every run.
    """

    threads: int
    tasks: int = 0
    in_order: bool = False  # whether all threads claim from one queue instead

    def within(self, units: int) -> "Split":
        """Returns this split for work that has only so many parts."""
        threads = min(self.threads, units)
        tasks = min(self.tasks, units)
        return Split(threads, tasks if 1 < threads < tasks else 0, self.in_order)

    def __str__(self) -> str:
        return f"{self.threads}, {self.tasks} tasks" if self.tasks else str(self.threads)


class Launch(NamedTuple):
    """One call of a kernel on a team of threads."""

    code: Code
    split: Split
    arguments: tuple[Argument, ...]

    @property
    def threads(self) -> int:
        return self.split.threads


class Plan(NamedTuple):
    """The launches that compute results of these layouts from inputs of those."""

    inputs: tuple[Layout, ...]
    results: tuple[Layout | None, ...]  # an absent result has no slot
    is_single: bool  # whether the call returns its one result bare, and not in a tuple
    scratch_bytes: int
    constants: tuple[int, ...]  # int64
    launches: tuple[Launch, ...]

    @property
    def outputs(self) -> list[Layout]:
        """Returns the results that are present, in the order of their slots."""
        return [layout for layout in self.results if layout]

    @property
    def teams(self) -> list[int]:
        """Returns the threads of each parallel launch that runs whatever the data is."""
        teams = []
        resumes_at = 0
        for index, (code, split, arguments) in enumerate(self.launches):
            if index >= resumes_at and code is SKIP_UNLESS:
                resumes_at = index + 1 + cast(int, arguments[1])
            elif index >= resumes_at and split.threads > 1:
                teams.append(split.threads)
        return teams

    def __str__(self) -> str:
        tensors = {f"in{index}": layout for index, layout in enumerate(self.inputs)}
        tensors |= {f"out{index}": layout for index, layout in enumerate(self.outputs)}
        names = "scratch", "constants", *tensors

        def show(argument: Argument) -> str:
            if not isinstance(argument, Place):
                return str(argument)
            return names[argument.slot] + (f"+{argument.offset}" if argument.offset else "")

        lines = [f"{name}: {layout}" for name, layout in tensors.items()]
        if self.scratch_bytes:
            lines.append(f"scratch: {self.scratch_bytes} bytes")
        if self.constants:
            lines.append(f"constants: {list(self.constants)}")
        lines += [
            f"{code.name}<{split}>({', '.join(map(show, arguments))})"
            for code, split, arguments in self.launches
        ]
        return "\n".join(lines)
