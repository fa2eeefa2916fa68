"""The progress bar of a long job."""

from collections.abc import Iterable
from typing import Any

_QUIET_SECONDS = 5.0
# tqdm's own turns a slow rate over, into "s/ batches".
_LAYOUT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}]"


def progress(
    description: str,
    total: int,
    unit: str,
    steps: Iterable[Any] | None = None,
    delay: float = _QUIET_SECONDS,
) -> Any:
    """Returns a bar on stderr, which appears only once the job has run for `delay` seconds.

    A `total` of 0 is unknown. With `steps`, iterating over the bar yields those.
    """
    from tqdm import tqdm  # here, so that importing opforge does not pay for it

    units = {"unit": f" {unit}", "unit_scale": total > 1000}
    return tqdm(steps, description, total or None, delay=delay, bar_format=_LAYOUT, **units)
