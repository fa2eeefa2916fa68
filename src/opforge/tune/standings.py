"""Measures how our kernels stand beside PyTorch's on each class of shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Any

import torch

from .. import native
from ..aten._switch import switch
from ..dispatch import planning
from ..runtime import machine
from ..runtime.cpu_profile import STANDING_TABLES, Profile, Standing, standing_of
from ..testing.rounding import precision
from ..testing.tolerance import LIMITS, TF32_ERROR
from .probes import Probe
from .timing import ROUNDS, Estimate, TooNoisy, check_answer, is_loaded, least_seconds

_TOGETHER = 8  # probes that share each switch between the rivals
_MOST_LOST_TURNS = 4  # of those, by which the ones lost to other programs may lead the rest
RETRY_STEPS = 15  # on the progress bar, for the probes that are timed again

# A class stays ours if no probe loses. To become ours, it must also gain a margin in the mean,
# which is for its other shapes: a share for the class, and one that its probes divide among them.
_LEAST_LEVEL = 0.98
_CLASS_MARGIN = 0.05
_PROBES_MARGIN = 0.3
_LEAST_MEAN_TO_FUSE = 0.8  # below this, a class is "slower"


@dataclass(eq=False)
class Outcome:
    """A probe's timings."""

    probe: Probe
    shape_class: str = ""  # stays empty if routing decides before it looks at the profile
    ratios: list[float] = field(default_factory=list)  # of our speed over PyTorch's

    @property
    def estimate(self) -> Estimate:
        return Estimate.of(self.ratios)

    @property
    def is_doubtful(self) -> bool:
        """Says whether the timings are both noisy and low enough to hide a loss."""
        estimate = self.estimate
        return not estimate.is_tight and estimate.low < _LEAST_LEVEL


Groups = dict[tuple[str, str], list[Outcome]]  # by table and class


class _Agreeing(dict[str, Standing]):
    """A table in which every class is ours, and which notes the last that it was asked about."""

    asked = ""

    def get(self, shape_class: str, default: Any = None) -> Any:
        self.asked = shape_class
        return "faster"


@contextmanager
def _taking_everything() -> Iterator[Profile]:
    """Routes by such tables. Unlike `machine.use`, it lets repeated calls stay in native code."""
    before = machine.current
    tables: Any = {table: _Agreeing() for table in STANDING_TABLES}
    machine.current = replace(before, profile=before.profile._replace(**tables), tuned={})
    planning.forget()
    native.load()
    try:
        yield machine.current.profile
    finally:
        switch(False, others_are_idle=True)
        machine.current = before
        planning.forget()


def _classified(outcome: Outcome, profile: Profile) -> Callable[[], Any] | None:
    """Builds a probe, finds its class and checks its answer. Returns the call, if it is ours."""
    probe = outcome.probe
    table: Any = getattr(profile, probe.table)
    torch.manual_seed(0)
    switch(False, others_are_idle=True)
    run = probe.build()
    expected = run()
    planning.forget()
    table.asked = ""
    switch(True)
    with precision(probe.precision):
        found = run()
    # Whether a small call repays its planning is not something that repeating it can show.
    is_unrounded = probe.precision != "highest" and not table.asked.startswith("int16")
    if not table.asked or table.asked.startswith("small") or is_unrounded:
        return None
    outcome.shape_class = table.asked
    limit = LIMITS[probe.dtype] if probe.precision == "highest" else TF32_ERROR
    check_answer(probe.name, found, expected, 2 * limit)  # since PyTorch has its own error
    return run


def _time_together(outcomes: Sequence[Outcome], profile: Profile) -> None:
    """Adds rounds to each outcome, unless the machine is loaded before or after them."""
    runs = {outcome: run for outcome in outcomes if (run := _classified(outcome, profile))}
    if not runs or is_loaded():
        return

    def turn(is_ours: bool) -> Iterator[float]:
        switch(is_ours, others_are_idle=True)
        for outcome, run in runs.items():
            with precision(outcome.probe.precision):
                yield least_seconds(run)

    rounds = [zip([*turn(False)], [*turn(True)], strict=True) for _ in range(ROUNDS)]
    if not is_loaded():
        for times in rounds:
            for outcome, (stock, ours) in zip(runs, times, strict=True):
                outcome.ratios.append(stock / ours)


def _standing(shape_class: str, ratios: Sequence[float], was_ours: bool) -> Standing:
    mean = geometric_mean(ratios)
    if mean < _LEAST_MEAN_TO_FUSE:
        return "slower"
    least_mean = 1 if was_ours else 1 + _CLASS_MARGIN + _PROBES_MARGIN / len(ratios)
    is_ours = shape_class == "fused" or (min(ratios) >= _LEAST_LEVEL and mean >= least_mean)
    return "faster" if is_ours else "no faster"


def verdict(shape_class: str, outcomes: Sequence[Outcome], was_ours: bool) -> Standing | None:
    """Returns a class's standing, or None if noise leaves it open whether the class is ours."""
    estimates = [outcome.estimate for outcome in outcomes]
    low, middle, high = (
        _standing(shape_class, ratios, was_ours) for ratios in zip(*estimates, strict=True)
    )
    if (low == "faster") == (high == "faster"):
        return middle
    # A close call is no noise. PyTorch keeps it, unless we win in the typical round.
    return None if any(outcome.is_doubtful for outcome in outcomes) else middle


def takes(profile: Profile, table: str, shape_class: str) -> bool:
    """Says whether a profile takes a class. It takes recurrent layers unless it knows better."""
    standing = standing_of(getattr(profile, table), shape_class)
    return standing == "faster" or (table, standing) == ("recurrences", "unmeasured")


def by_class(outcomes: Sequence[Outcome]) -> Groups:
    """Groups outcomes by table and class. Each also counts for the class that its own divides.

    A compiled graph's convolutions are of the class "fused". There they also save the passes of
    their epilogues, so they need not win on their own.
    """
    groups = defaultdict(list)
    for outcome in outcomes:
        whole = outcome.shape_class.partition(":")[0]
        names = {outcome.shape_class}
        if outcome.probe.table != "recurrences":  # where the thresholds decide on the rest
            names.add(whole)
        if outcome.probe.is_like_fused and whole not in ("", "narrow groups", "many phases"):
            names.add("fused")
        for name in names - {""}:
            groups[outcome.probe.table, name].append(outcome)
    return dict(sorted(groups.items()))


def measure(probes: Sequence[Probe], start: Profile, bar: Any) -> list[Outcome]:
    """Times all the probes, and then once more those that leave their class's verdict open."""
    outcomes = list(map(Outcome, probes))

    def time_all(some: Sequence[Outcome]) -> Iterator[Sequence[Outcome]]:
        for first in range(0, len(some), _TOGETHER):
            _time_together(together := some[first : first + _TOGETHER], profile)
            yield together

    with _taking_everything() as profile:
        lost = 0
        for together in time_all(outcomes):
            bar.update(len(together))
            is_lost = any(outcome.shape_class and not outcome.ratios for outcome in together)
            lost = lost + 1 if is_lost else max(lost - 1, 0)
            if lost > _MOST_LOST_TURNS:
                raise TooNoisy
        doubtful = {
            outcome
            for (table, shape_class), own in by_class(outcomes).items()
            if not verdict(shape_class, own, takes(start, table, shape_class))
            for outcome in own
            if outcome.is_doubtful
        }
        for _ in time_all([outcome for outcome in outcomes if outcome in doubtful]):
            bar.refresh()
        bar.update(RETRY_STEPS)
    return outcomes
