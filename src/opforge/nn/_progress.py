"""The progress bar of a long job."""

from typing import Any

_QUIET_SECONDS = 5.0


def progress(description: str, total: int, unit: str) -> Any:
    """Returns a bar on stderr, which appears only once the job has run for a while."""
    from tqdm import tqdm  # which takes 20 ms to import

    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        unit_scale=total > 1000,
        delay=_QUIET_SECONDS,
    )
