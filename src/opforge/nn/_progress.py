"""The progress bar of a long job."""

import sys
from collections.abc import Iterable
from typing import Any

_QUIET_SECONDS = 5.0
_SECONDS_BETWEEN_LOGGED = 10.0  # a log keeps every redraw
# tqdm's own turns a slow rate over, into "s/ batches".
_LAYOUT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}]"


def progress(
    description: str,
    total: int,
    unit: str,
    steps: Iterable[Any] | None = None,
    at_once: bool = False,
) -> Any:
    """Returns a bar on stderr, which appears only once the job has run for a while, or `at_once`.

    A `total` of 0 is unknown. With `steps`, iterating over the bar yields those.
    """
    from tqdm import tqdm  # here, so that importing opforge does not pay for it

    delay = 0 if at_once else _QUIET_SECONDS
    units = {"unit": f" {unit}", "unit_scale": total > 1000}
    is_terminal = sys.stderr and sys.stderr.isatty()
    pace = {} if is_terminal else {"mininterval": _SECONDS_BETWEEN_LOGGED}
    return tqdm(steps, description, total or None, delay=delay, bar_format=_LAYOUT, **units, **pace)
