"""Makes a recomputation take the calls that its first pass took, and no others.

A checkpoint runs its code twice, and in between `accelerate()`, `backend()` or a dispatch mode may
end or begin, or a kernel may fail. The two passes must still draw the same masks, and those of a
non-reentrant checkpoint must save the same tensors. Ours and stock's differ in both.

So a take-over's journal notes who ran each such call. A draw is known by the generator's state,
which every checkpoint restores. A call that saves tensors is known by how many were saved before
it. The notes are kept with the checkpoint and end with it. Where the checkpoint cannot be seen,
as when a hook repeats a pass that ran under `no_grad`, the most recent notes stand in for its own.
A call that has no note ran before the take-over was registered, and so on PyTorch.
"""

import ctypes
import threading
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .. import native
from ..dispatch import routing, takeovers
from ..dispatch.operators import Operator
from ..runtime import internals
from ..runtime.internals import CheckpointPass

_GENERATION = 1 << 14  # between one and two times this many recent notes are kept

# The back end that was forced when we took a call, which may be "auto", or that we did not.
Choice = str
_STOCK: Choice = ""


class _Note(NamedTuple):
    """Who ran a recent call whose checkpoint, if it has one, could not be seen."""

    choice: Choice
    thread: int | None  # None if a function whose context is hidden may be the checkpoint
    nodes_made: int  # by autograd on that thread, before the call


def _generator_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)


def _rewind(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.cuda.set_rng_state(state, device)


def _signature(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if type(value) in routing.PLAIN_TYPES and not value.is_nested:
        return value.shape, value.dtype, value.requires_grad, value.is_contiguous()
    return type(value) if isinstance(value, Tensor) else value


class Journal:
    def __init__(self, operator: Operator) -> None:
        self._take_over = operator
        self._by_owner: WeakKeyDictionary[Any, dict[Hashable, Choice]] = WeakKeyDictionary()
        self._recent: dict[Hashable, _Note] = {}
        self._older: dict[Hashable, _Note] = {}
        self._last_dropped: _Note | None = None  # stands for all the notes that were dropped
        self._took_any = False  # whether any recent note was ever of a call that we took
        self.took_small = False  # once we took a small call, all small calls must come here too

    def is_needed(self) -> bool:
        """Returns whether a call that we took may yet be recomputed."""
        return self._took_any or any(any(notes.values()) for notes in list(self._by_owner.values()))

    def attempt(self, args: Any, kwargs: Any, is_small: bool, is_enabled: bool) -> Any:
        """Does as `takeovers.attempt`, for a call that may draw or that autograd records."""
        first = args[0]
        is_plain = type(first) in routing.PLAIN_TYPES and not first.is_nested
        if is_plain and not routing.is_past_take_overs():
            draws = self._take_over.draws
            if draws and draws(*args):
                return self._draw(args, kwargs, is_small, is_enabled)
            if internals.saving_hooks() and internals.needs_grad(*args):
                return self._save(args, kwargs, is_small, is_enabled)
        return takeovers.attempt(self._take_over, args, kwargs, is_small) if is_enabled else ""

    def _draw(self, args: Any, kwargs: Any, is_small: bool, is_enabled: bool) -> Any:
        """Runs a call that draws random numbers, and notes who ran it."""
        device = args[0].device
        size = args[0].numel()
        nodes_made = internals.nodes_made()
        state = _generator_state(device)
        key = hash((ctypes.string_at(state.data_ptr(), state.numel()), size))
        regions = internals.open_regions()
        functions = internals.open_functions()
        # A selective checkpoint skips the draws that it has cached, which leaves the generator
        # behind. So a draw is also known by its place among the saved tensors.
        place = (regions[0].saved, size) if regions and regions[0] else None

        earlier = self._recall_draw(key, place, regions, is_small)
        result, choice = self._run(earlier, args, kwargs, is_small, is_enabled)
        if type(result) is str and routing.failure:
            _rewind(device, state)  # the seed of a kernel that failed may have been drawn

        first_passes = [region.owner for region in regions if region and not region.is_recomputed]
        for owner in (*first_passes, *filter(None, functions)):
            self._by_owner.setdefault(owner, {})[key] = choice
        if place:
            self._note_in(regions[0], place, choice)
        if earlier is None:
            thread = None if None in functions else threading.get_ident()
            self._note_recent(key, _Note(choice, thread, nodes_made))
        return result

    def _recall_draw(
        self,
        key: Hashable,
        place: Hashable,
        regions: Sequence[CheckpointPass | None],
        is_small: bool,
    ) -> Choice | None:
        """Returns the first pass's choice, or None if this is a first pass."""
        for region in regions:
            if region and region.is_recomputed:
                notes = self._by_owner.get(region.owner, {})
                return notes.get(key, notes.get(place, _STOCK) if region is regions[0] else _STOCK)
        node = internals.running_node()
        if node is None:
            # A program may repeat a pass outside autograd. Only a failure can come between the
            # two without its knowledge.
            note = self._find_recent(key) if routing.failure else None
            return note.choice if note else None
        is_function = isinstance(node, FunctionCtx)
        if is_function and key in (notes := self._by_owner.get(node, {})):
            return notes[key]
        note = self._find_recent(key) or (None if is_small else self._last_dropped)
        if note is None:
            return _STOCK
        # A draw after the node was made, and outside its forward, only shares a seed with this.
        is_comparable = is_function and note.thread == threading.get_ident()
        is_later = is_comparable and note.nodes_made > internals.node_number(node)
        return _STOCK if is_later else note.choice

    def _save(self, args: Any, kwargs: Any, is_small: bool, is_enabled: bool) -> Any:
        """Runs a call whose saved tensors go to hooks, and notes who ran it."""
        if region := internals.open_regions()[0]:  # only the innermost hooks see what is saved
            notes = self._by_owner.get(region.owner, {})
            earlier = notes.get(region.saved, _STOCK) if region.is_recomputed else None
            result, choice = self._run(earlier, args, kwargs, is_small, is_enabled)
            self._note_in(region, region.saved, choice)
            return result
        # Another library's hooks may be a checkpoint's too, but have no count to go by.
        key = hash(_signature(args))
        earlier = None
        if internals.running_node() is not None:
            earlier = note.choice if (note := self._find_recent(key)) else _STOCK
        result, choice = self._run(earlier, args, kwargs, is_small, is_enabled)
        if earlier is None:
            self._note_recent(key, _Note(choice, None, 0))
        return result

    def _run(
        self, earlier: Choice | None, args: Any, kwargs: Any, is_small: bool, is_enabled: bool
    ) -> tuple[Any, Choice]:
        """Follows the `earlier` choice or makes one. Returns `attempt`'s result and the choice."""
        if earlier:
            return self._replay(earlier, args, kwargs), earlier
        is_open = earlier is None and is_enabled
        result = takeovers.attempt(self._take_over, args, kwargs, is_small) if is_open else ""
        if type(result) is str:
            return result, _STOCK
        if is_small and not self.took_small:
            self.took_small = True
            native.clear()
        return result, routing.forced_backend()

    def _replay(self, choice: Choice, args: Any, kwargs: Any) -> Any:
        """Takes a call again. If the kernels no longer can, the reference draws and saves alike."""
        for name in choice, "reference":
            forced = nullcontext() if name == routing.forced_backend() else routing.backend(name)
            with forced, routing.replaying():
                if type(result := takeovers.attempt(self._take_over, args, kwargs)) is not str:
                    return result
        raise RuntimeError(
            f"opforge ran {self._take_over.short_name} in a checkpoint's first pass, but cannot "
            "take the arguments that it has in the recomputation, so the gradients would be wrong"
        )

    def _note_in(self, region: CheckpointPass | None, key: Hashable, choice: Choice) -> None:
        if region and not region.is_recomputed:
            self._by_owner.setdefault(region.owner, {})[key] = choice

    def _find_recent(self, key: Hashable) -> _Note | None:
        return self._recent.get(key) or self._older.get(key)

    def _note_recent(self, key: Hashable, note: _Note) -> None:
        if len(self._recent) >= _GENERATION:
            self._last_dropped = next(reversed(self._older.values()), self._last_dropped)
            self._older, self._recent = self._recent, {}
        self._recent[key] = note
        self._took_any |= bool(note.choice)
