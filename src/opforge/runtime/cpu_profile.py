"""The record of what was measured on a family of CPUs: which kernels pay, and on which shapes.

A profile holds only numbers, strings, tuples and mappings, so that it can be stored as JSON.
Nothing changes one after it is made. Times are in nanoseconds, and work is in multiply-adds.
"""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

# How our kernels stand beside PyTorch's on a class of shapes. Only "faster" takes the call. A class
# is "too small" if our gain on it does not repay the cost of reaching the kernel. Where we are
# "slower", we are so far behind that fusing other work with it would not catch up either.
Standing = Literal["faster", "no faster", "slower", "too small", "unmeasured"]
STANDING_TABLES = "products", "convolutions", "recurrences"


def standing_of(table: Mapping[str, Standing], shape_class: str) -> Standing:
    """Looks up a class such as "linear: a few rows", or if it was not measured apart, "linear"."""
    return table.get(shape_class) or table.get(shape_class.partition(":")[0], "unmeasured")


class Tuning(NamedTuple):
    """The micro-kernels and block sizes for one instruction set."""

    # The kinds of micro-kernel that beat float32's, each with the CPU features that it needs to.
    fast_kinds: Mapping[str, tuple[str, ...]]
    # The instructions that lose to a later row of the micro-kernels' table.
    avoided: tuple[str, ...]
    kc: int  # the depth of a block, so that a strip of the left operand stays in L1
    int16_kc: int  # rounding errs by 9e-6 times its root, which must stay below TF32's 2.9e-4
    l2_eighths: int  # the share of L2 that a packed KC x NC block may fill
    int16_rows: int  # the fewest rows in one thread's part of a product that repay the rounding
    int16_side: int  # the least of its columns and of its depth, likewise
    int16_attention: bool  # whether attention gains by int16 too
    streams: bool  # whether results beyond the caches gain by non-temporal stores
    work_per_thread: int  # the least that repays handing a part of a launch to a thread that waits
    wake_work: int  # the least that repays waking a pool of two threads

    @property
    def traced(self) -> tuple[object, ...]:
        """Returns the fields that kernels may read while they are traced. Planners may read all."""
        return self.avoided, self.int16_kc

    def is_fast(self, kind: str, has: Callable[[str], bool]) -> bool:
        """Says whether a kind of micro-kernel beats float32's on a CPU with these features."""
        needed = self.fast_kinds.get(kind)
        return needed is not None and all(map(has, needed))


class Gain(NamedTuple):
    """The time that a kernel saves over PyTorch's."""

    per_unit: float  # for an element, or for a multiply-add of a product
    fixed: float = 0.0  # for a call, where PyTorch takes far longer to start


class Thresholds(NamedTuple):
    """The sizes at which our kernels and PyTorch's break even."""

    winograd_channels: int  # the least harmonic mean of a layer's inputs and outputs
    training_step_work: int  # the least in a recurrent cell that autograd records
    packed_lstm_steps: int  # a packed LSTM in inference needs this many steps,
    packed_lstm_work: int  # or else this much work
    step_work_beside_faster: int  # the most in a recurrent step, if PyTorch's product is faster
    step_work_beside_unmeasured: int  # the same, if PyTorch's product may be faster


class Profile(NamedTuple):
    """All that routing and tuning know about a family of CPUs, beyond their description."""

    name: str
    measured_on: Mapping[str, str]  # for each field below that was measured, on which CPUs
    tunings: Mapping[str, Tuning]  # by a key such as "avx2", or "avx2 on znver3" for one core
    gains: Mapping[str, Gain]  # by operator
    thresholds: Thresholds
    products: Mapping[str, Standing]  # by the classes of `dispatch/shape_classes.py`
    convolutions: Mapping[str, Standing]  # likewise
    recurrences: Mapping[str, Standing]  # likewise; the thresholds decide on any that is absent

    def tuning_for(self, instruction_set: str, core: str) -> Tuning:
        """Returns the tuning for this core, or for its line of cores, or else the family's."""
        keys = [f"{instruction_set} on {name}" for name in (core, core.partition("-")[0])]
        return next(self.tunings[key] for key in (*keys, instruction_set) if key in self.tunings)
