"""Stands in for a model in one decoding loop, and replays its steps once it can.

The prompt always runs eagerly. A model that the process has not met also runs its first step so,
which shows whether it changes itself. Its second step is recorded, and is then run in both ways.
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
from .caches import HeldCache, parts_of
from .forms import CacheForm, Sizes
from .inputs import StepInputs
from .programs import Step, StepFinder
from .replays import Replay
from .routing import explain_refusal

# The most by which a new program's first logits may differ from the model's own, by their norm.
# Wherever anything is rounded, two right runs differ by percents.
_TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 0.2


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    found, expected = (logits.double().nan_to_num(0.0, 0.0, 0.0) for logits in (found, expected))
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return bool((found - expected).norm() <= tolerance * spread)


class Decoder:
    """Has the model's attributes, and its own forms of the methods that a loop runs it through."""

    def __init__(self, model: Any, repeats: int) -> None:
        """`repeats` is the number of adjacent sequences that begin with the same prompt."""
        self._model = model
        self._repeats = repeats
        self._is_encoder_decoder = model.config.is_encoder_decoder
        self._is_eager = False
        self._outputs: Any = None  # of the last eager call, which a replay gives its logits
        self._shared_cross: Any = None  # a cache that has only one entry for each prompt
        self._held: HeldCache | None = None
        self._first: tuple[StepInputs, Fingerprint] | None = None  # as the first step found them
        self._form: CacheForm | None = None  # once there is a replay
        self._step: Step | None = None
        self._cross: Sequence[Tensor] = ()
        self._replay: Replay | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def leave_cache(self) -> None:
        """Leaves the cache as transformers would have."""
        if self._held:
            self._held.hand_back()
            self._held = None
        self._unshare_cross()

    def _unshare_cross(self) -> None:
        if self._shared_cross is not None:
            self._shared_cross.batch_repeat_interleave(self._repeats)
            self._shared_cross = None

    def _prefill(
        self, input_ids: Tensor, config: Any, arguments: dict[str, Any], **options: Any
    ) -> Any:
        name = caches.name_in(arguments)
        own, cross = parts_of(arguments[name])
        if self._repeats > 1 and prompts.are_shareable(self._model, arguments, name):
            distinct = prompts.distinct(arguments, self._repeats)
            outputs = self._model._prefill(input_ids[:: self._repeats], config, distinct, **options)
            own, self._shared_cross = parts_of(outputs[name])
            own.batch_repeat_interleave(self._repeats)
            outputs.logits = outputs.logits.repeat_interleave(self._repeats, 0)
        else:
            if self._repeats > 1 and cross is not None:
                self._refuse("its beams may not share their encoding")
            else:
                self._held = HeldCache.resume(own)
            outputs = self._model._prefill(input_ids, config, arguments, **options)
        self._outputs = outputs
        return outputs

    def _reorder_cache(self, cache: Any, parents: Tensor) -> Any:
        """Leaves cross-attention alone if a prompt's beams are known to have the same keys."""
        own, _ = parts_of(cache)
        if self._held:
            self._held.rows.reorder(parents.tolist(), self._held.length, self._repeats)
        else:
            (cache if self._is_eager else own).reorder_cache(parents)
        return cache

    def _refuse(self, reason: str) -> None:
        explain_refusal(reason)
        self._is_eager = True
        self.leave_cache()

    def _run_eagerly(self, arguments: dict[str, Any]) -> Any:
        self._unshare_cross()
        self._outputs = self._model(**arguments)
        return self._outputs

    def __call__(self, **arguments: Any) -> Any:
        if self._is_eager:
            return self._run_eagerly(arguments)
        try:
            logits = self._replayed(StepInputs(arguments, self._is_encoder_decoder))
        except Declined as declined:
            self._refuse(declined.reason)
            logits = None
        if logits is None:
            return self._run_eagerly(arguments)
        assert self._step and self._held
        if not self._step.is_proven:
            return self._prove(self._step, logits, arguments)
        self._held.advance()
        self._outputs.logits = logits
        return self._outputs

    def _prove(self, step: Step, logits: Tensor, arguments: dict[str, Any]) -> Any:
        """Runs the step eagerly too. That catches a model which needs a cache of exact length."""
        assert self._first and self._form
        outputs = self._run_eagerly(arguments)
        rounds = self._first[1].is_quantised or internals.allows_rounding()
        is_exact = self._form.dtype is torch.float32 and not rounds
        if _agree(logits, outputs.logits, _TOLERANCE if is_exact else _ROUNDED_TOLERANCE):
            step.is_proven = True
            self._replay = None
        else:
            step.reason = "it gives other logits on a cache with spare capacity"
            self._refuse(step.reason)
        return outputs

    def _replayed(self, inputs: StepInputs) -> Tensor | None:
        """Returns the logits of a replay, or None if this one step has to run eagerly."""
        if self._first is None:
            self._first = inputs, Fingerprint(self._model)
        elif not inputs.are_like(self._first[0]):
            raise Declined("its arguments change their shapes from step to step")
        held = self._held
        if held:
            held.rows.reserve(held.length + 1)
        is_bound = held and self._replay and self._replay.rows is held.rows.tensors
        if not (is_bound or self._bind(inputs)):
            return None
        assert self._replay and self._held
        return self._replay(inputs, self._held.length)

    def _bind(self, inputs: StepInputs) -> bool:
        """Prepares the replay for the cache's present capacity, and says whether there is one."""
        assert self._first
        first_inputs, state = self._first
        own, cross = parts_of(inputs.cache)
        held = self._held
        if held and held.cache is not own:
            raise Declined("it has replaced its cache")
        repeats = self._repeats if self._is_encoder_decoder else 1
        form = self._form or forms.form_of(inputs, held, repeats, may_round=state.is_quantised)
        capacity = held.rows.capacity if held else caches.capacity_for(caches.length_of(own) + 1)
        sizes = Sizes.of(capacity, inputs)
        if not (self._step and self._step.covers(sizes)):
            finder = StepFinder(self._model, state, inputs, form)
            self._step = finder.known(sizes)
            if self._step is None and inputs is not first_inputs:
                self._step = finder.record(inputs, sizes)
        if self._step is None:
            return False
        if self._step.reason:
            raise Declined(self._step.reason)
        self._held = held or HeldCache.take(own, form.own[0].dtype)
        if self._form is None:
            self._form = form
            self._cross = forms.cross_rows(cross, form)
            explaining.record("generate", "cpu", "its steps are replayed")
        self._replay = Replay(self._step, state.tensors, self._held.rows, self._cross, sizes)
        return True
