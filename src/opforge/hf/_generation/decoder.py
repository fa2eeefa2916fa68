"""Runs a model through the steps of one `generate()` call, by replays wherever those are safe.

The prompt always runs eagerly. A step that the process has not met runs eagerly first, which shows
whether the model changes itself, and gives the logits that the new program has to match. The loop
gets the replay's logits even then, so that a call's tokens do not depend on earlier calls.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch import explaining
from ...dispatch.planning import Declined
from ...replay.fingerprints import Fingerprint
from ...runtime import internals
from . import caches, forms, prompts
from .caches import parts_of
from .forms import CacheForm, Sizes
from .holding import HeldCache
from .inputs import StepInputs
from .originals import has_general_methods
from .programs import Step, StepFinder
from .replays import Replay
from .rows import capacity_for

# The most by which a new program's first logits may differ from the model's own, by their norm.
# Wherever anything is rounded, two right runs differ by percents.
_TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 0.2
_PREPARERS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


def explain_refusal(reason: str) -> None:
    explaining.record("generate", "torch", f"the model runs eagerly, since {reason}")


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    found, expected = (logits.double().nan_to_num(0.0, 0.0, 0.0) for logits in (found, expected))
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return bool((found - expected).norm() <= tolerance * spread)


class Decoder:
    """Call `prefill` once, then `step` for each token, and `leave_cache` at the end."""

    def __init__(self, model: Any, repeats: int, has_callbacks: bool) -> None:
        """`repeats` is the number of adjacent sequences that begin with the same prompt.

        It `has_callbacks` if the user's code may run between two steps.
        """
        self._has_callbacks = has_callbacks
        self.model = model
        self.cache: Any = None
        self._repeats = repeats
        self._is_encoder_decoder = model.config.is_encoder_decoder
        self._is_eager = False

        self._arguments: dict[str, Any] = {}  # as transformers' loops keep them
        self._steps_behind = 0  # the steps for which those have not been updated
        self._outputs: Any = None  # of the last eager call
        self._shared_cross: Any = None  # a cache that has only one entry for each prompt
        self._held: HeldCache | None = None

        # These are found at the first step.
        self._first_inputs: StepInputs | None = None
        self._state: Fingerprint | None = None
        self._form: CacheForm | None = None
        self._cross: Sequence[Tensor] = ()
        self._step: Step | None = None
        self._replay: Replay | None = None
        self._can_advance = False  # whether a replay can make the next inputs itself

    def prefill(self, input_ids: Tensor, config: Any, arguments: dict[str, Any]) -> Tensor:
        """Reads the prompts, and returns their logits."""
        model = self.model
        name = caches.name_in(arguments)
        own, cross = parts_of(arguments[name])
        shares = not self._is_eager and prompts.are_shareable(model, arguments, name)
        repeats = self._repeats if shares else 1
        if repeats < self._repeats and cross is not None and not self._is_eager:
            self.refuse("its beams may not share their encoding")
        if not self._is_eager and config.num_beams == 1:  # beams would overwrite the user's views
            self._held = HeldCache.resume(own)
        self._arguments = arguments
        self._outputs = prompts.read(model, input_ids, config, arguments, repeats)
        self._note_step(name)
        if repeats == 1:
            return self._outputs.logits
        own, self._shared_cross = parts_of(self.cache)
        own.batch_repeat_interleave(repeats)
        return self._outputs.logits.repeat_interleave(repeats, 0)

    def step(self, input_ids: Tensor) -> Tensor:
        """Reads the last token of each sequence, and returns its logits."""
        arguments = None
        try:
            replay, held = self._replay, self._hold_again()
            if replay and held and self._can_advance and replay.can_advance(held):
                replay.advance(input_ids)
                return self._replayed(replay, held)
            arguments = self._prepared(input_ids)
            if not self._is_eager:
                return self._step_from(arguments)
        except Declined as declined:
            self.refuse(declined.reason)
        return self._run_eagerly(arguments or self._prepared(input_ids))

    def reorder(self, parents: list[int]) -> None:
        """Gives each beam its parent's cache. Those of one prompt have the same cross-attention."""
        if held := self._hold_again():
            held.rows.reorder(parents, held.length, self._repeats)
        else:
            cache = self.cache if self._is_eager else parts_of(self.cache)[0]
            cache.reorder_cache(torch.tensor(parents, device="cpu"))

    def leave_cache(self, expands: bool = True) -> None:
        """Gives the cache its own layers back. If it `expands`, each beam gets its encoding."""
        if self._held:
            self._held.hand_back()
            self._held = None
        if expands:
            self._unshare_cross()

    def _hold_again(self) -> HeldCache | None:
        """Returns our hold on the cache, which it renews if a callback has only read that."""
        if self._held and not self._held.is_held:
            self._held = HeldCache.resume(self._held.cache)
            if self._held is None:
                self.refuse("a callback has changed its cache")
        return self._held

    def _unshare_cross(self) -> None:
        if self._shared_cross is not None:
            self._shared_cross.batch_repeat_interleave(self._repeats)
            self._shared_cross = None

    def refuse(self, reason: str) -> None:
        """Runs all further steps eagerly."""
        explain_refusal(reason)
        self._is_eager = True
        self._replay = None
        self.leave_cache()

    def _note_step(self, cache_name: str) -> None:
        self.cache = self._outputs.get(cache_name, self._arguments[cache_name])
        self._steps_behind += 1

    def _prepared(self, input_ids: Tensor) -> dict[str, Any]:
        """Returns the arguments of the model's next call."""
        model = self.model
        for _ in range(self._steps_behind):
            self._arguments = model._update_model_kwargs_for_generation(
                self._outputs, self._arguments, is_encoder_decoder=self._is_encoder_decoder
            )
        self._steps_behind = 0
        found = model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=1, **self._arguments
        )
        return {**found, "return_dict": True}

    def _run_eagerly(self, arguments: dict[str, Any]) -> Tensor:
        self._unshare_cross()
        self._outputs = self.model(**arguments)
        self._note_step(caches.name_in(self._arguments))
        return self._outputs.logits

    def _replayed(self, replay: Replay, held: HeldCache) -> Tensor:
        if self._has_callbacks:
            replay.check_memory()
        logits = replay()
        held.advance()
        self._steps_behind += 1
        return logits

    def _step_from(self, arguments: dict[str, Any]) -> Tensor:
        """Replays the step that has these arguments, and first finds its program if need be."""
        inputs = StepInputs(arguments, self._is_encoder_decoder)
        self._first_inputs = self._first_inputs or inputs
        if inputs.cache is not self.cache or not inputs.are_like(self._first_inputs):
            raise Declined("its arguments change from step to step")
        own = parts_of(self.cache)[0]
        if self._held:
            self._held.rows.reserve(self._held.length + 1)
        capacity = (
            self._held.rows.capacity if self._held else capacity_for(caches.length_of(own) + 1)
        )
        sizes = Sizes.of(capacity, inputs)
        expected = None
        if not (self._step and self._step.covers(sizes)):
            finder = self._finder(inputs)
            self._step = finder.known(sizes)
            if self._step is None:
                undo = caches.snapshot(own)
                expected = self._run_eagerly(arguments)
                self._step = finder.record(inputs, sizes)
                if self._step.reason:
                    self.refuse(self._step.reason)
                    return expected
                undo()
                self._steps_behind = 0
        if self._step.reason:
            raise Declined(self._step.reason)
        replay, held = self._bound(self._step, inputs)
        replay.load(inputs, held.length)
        if expected is not None and not self._is_proven(self._step, replay(), expected):
            self.leave_cache()
            undo()  # which brings back any rows that were rounded
            raise Declined(self._step.reason)
        self._can_advance = inputs.are_usual and has_general_methods(self.model, _PREPARERS)
        return self._replayed(replay, held)

    def _finder(self, inputs: StepInputs) -> StepFinder:
        state = self._state = self._state or Fingerprint(self.model)
        repeats = self._repeats if self._is_encoder_decoder else 1
        self._form = self._form or forms.form_of(inputs, self._held, repeats, state.is_quantised)
        return StepFinder(self.model, state, inputs, self._form)

    def _bound(self, step: Step, inputs: StepInputs) -> tuple[Replay, HeldCache]:
        """Takes the cache over, and returns a replay for its present rows."""
        assert self._state and self._form
        own, cross = parts_of(self.cache)
        held = self._held = self._held or HeldCache.take(own, self._form.own[0].dtype)
        if held.rows.dtype is not self._form.own[0].dtype:
            raise Declined("its keys or values are out of the range of float16")
        if self._replay is None:
            self._cross = forms.cross_rows(cross, self._form)
            explaining.record("generate", "cpu", "its steps are replayed")
        if self._replay is None or self._replay.bound_rows is not held.rows.tensors:
            self._replay = Replay(step, self._state.tensors, held.rows, self._cross, inputs)
        return self._replay, held

    def _is_proven(self, step: Step, logits: Tensor, expected: Tensor) -> bool:
        """Catches a model that needs a cache of exact length, in a way that no recording shows."""
        assert self._state and self._form
        rounds = self._state.is_quantised or internals.allows_rounding()
        is_exact = self._form.dtype is torch.float32 and not rounds
        step.is_proven = _agree(logits, expected, _TOLERANCE if is_exact else _ROUNDED_TOLERANCE)
        if not step.is_proven:
            step.reason = "it gives other logits on a cache with spare capacity"
        return step.is_proven
