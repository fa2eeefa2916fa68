"""The compiled decoding steps that this process knows, and when each of them still holds."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch import Tag

from ...compile.running import reason_for
from ...dispatch.planning import Declined
from ...program.guarded import GuardedRunner
from ...replay import graphs
from ...replay.fingerprints import Fingerprint
from ...replay.recordings import Recording, generalised
from ...replay.watching import Bindings, CodeLog, undisturbed
from .forms import LEAST_ENCODED, CacheForm, Sizes
from .inputs import StepInputs
from .steps import Transient, record_step

_MOST_STEPS = 32
# The two recordings have these sizes, so a threshold between them shows as a difference.
_SMALLEST = Sizes(capacity=64, encoded=LEAST_ENCODED)
_USUAL_LARGEST = Sizes(capacity=4096, encoded=1531)

_lock = threading.RLock()


@dataclass(eq=False)
class Step:
    """A recording with its program, or else the reason why there is none."""

    largest: Sizes
    reason: str = ""
    recording: Recording | None = None
    runner: GuardedRunner | None = None
    is_proven: bool = False  # whether it has once agreed with the model's own step
    bindings: Bindings | None = None  # of the recorded code; without them, each call records

    def covers(self, sizes: Sizes) -> bool:
        return sizes.capacity <= self.largest.capacity and sizes.encoded <= self.largest.encoded


@lru_cache(_MOST_STEPS)
def _entry_for(key: Hashable) -> list[Step]:
    """Returns the list that holds a key's step, which is empty until the caller adds one."""
    return []


def _check_windows(recording: Recording, runner: GuardedRunner) -> None:
    """Declines a step that leaves it to its cache to hide the keys before a sliding window.

    Our attention hides them. Any other sees zeros there, and needs a mask made from the window.
    """
    windows = {
        work.args[-1] for work in runner.program.work if work.operator == "graph::cache_rows"
    }
    pointwise = [
        call for call in recording.calls if Tag.pointwise in getattr(call.target, "tags", ())
    ]
    operands = {value for call in pointwise for value in call.args if type(value) is int}
    if windows - operands - {0}:
        raise Declined("its cache has a sliding window, but its mask does not")


class StepFinder:
    """Finds the step of a model in its present state, for these forms of inputs and cache."""

    def __init__(self, model: Any, state: Fingerprint, inputs: StepInputs, form: CacheForm) -> None:
        self._state = state
        self._model = model
        self._form = form
        self._entry = _entry_for((state.summary, inputs.form, inputs.is_padded, form))

    def known(self, sizes: Sizes) -> Step | None:
        """Returns the step if it needs no new recording."""
        if not self._entry:
            return None
        step = self._entry[0]
        is_settled = step.reason or (step.is_proven and step.covers(sizes))
        return step if is_settled and step.bindings and step.bindings.are_unchanged() else None

    def record(self, inputs: StepInputs, sizes: Sizes) -> Step:
        """Records the step, and compiles it unless the last one had the same recording."""
        largest = Sizes(
            max(2 * sizes.capacity, _USUAL_LARGEST.capacity),
            max(2 * sizes.encoded + 1, _USUAL_LARGEST.encoded),  # odd, so the two ratios differ
        )
        log = CodeLog(self._state.own_modules)
        with _lock, undisturbed():
            try:
                step = self._compiled(inputs, sizes, largest, log)
            except Transient as transient:
                return Step(largest, transient.reason)
            except Exception as error:  # even a fault of ours must not cost the user their answer
                step = Step(largest, reason_for(error))
            is_covered = log.own_code <= self._state.own_code
            step.bindings = Bindings(log, self._state.classes) if is_covered else None
            self._entry[:] = [step]
        return step

    def _check_state(self) -> None:
        if Fingerprint(self._model).summary != self._state.summary:
            raise Transient("its Python state changes from step to step")

    def _compiled(self, inputs: StepInputs, sizes: Sizes, largest: Sizes, log: CodeLog) -> Step:
        self._check_state()
        small, large = (
            record_step(self._model, self._state.tensors, inputs, self._form, probe, log)
            for probe in (_SMALLEST, largest)
        )
        self._check_state()
        recording = generalised(small, large, (_SMALLEST, largest))
        for last in self._entry:
            if last.recording == recording:
                return replace(last, largest=largest)
        runner = graphs.compiled(recording, sizes)
        _check_windows(recording, runner)
        return Step(largest, "", recording, runner)
