"""Results as a table and as a chart."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

FASTEST = "fastest peer"


@dataclass(frozen=True)
class Result:
    group: str
    label: str
    threads: int
    seconds: float
    peer_seconds: dict[str, float]
    share_of_peak: float | None
    wrong: list[str]  # contenders whose answer was off

    def speedup(self, peer: str) -> float:
        peers = self.peer_seconds
        return (min(peers.values()) if peer == FASTEST else peers[peer]) / self.seconds


def _columns(result: Result) -> list[str]:
    return [*result.peer_seconds, *[FASTEST] * (len(result.peer_seconds) > 1)]


def _line(label: str, milliseconds: str, peak: str, cells: Sequence[str]) -> str:
    return f"{label:44}{milliseconds:>10}{peak:>9}" + "".join(f"{cell:>14}" for cell in cells)


def heading(result: Result) -> str:
    title = f"{result.group}, {result.threads} thread{'s' * (result.threads > 1)}"
    return "\n" + _line(title, "ms", "of peak" if result.share_of_peak else "", _columns(result))


def row(result: Result) -> str:
    peak = f"{result.share_of_peak:.0%}" if result.share_of_peak else ""
    cells = [f"{result.speedup(peer):.2f}x" for peer in _columns(result)]
    warning = f"  WRONG ANSWER from {', '.join(result.wrong)}" if result.wrong else ""
    return _line(f"  {result.label}", f"{1e3 * result.seconds:.3f}", peak, cells) + warning


def summary(results: Sequence[Result]) -> Iterator[str]:
    speedups = [[result.speedup(peer) for result in results] for peer in _columns(results[0])]
    if len(results) > 1:
        yield _line(
            "  geometric mean", "", "", [f"{geometric_mean(each):.2f}x" for each in speedups]
        )
        yield _line("  worst", "", "", [f"{min(each):.2f}x" for each in speedups])


def draw(results: Sequence[Result], title: str, path: str) -> None:
    """One row for each case, with a bar for each thread count. Bars left of 1x are losses."""
    from matplotlib.figure import Figure

    rows = list(dict.fromkeys((result.group, result.label) for result in results))
    counts = sorted({result.threads for result in results})
    figure = Figure(figsize=(9, 1.4 + 0.24 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(counts)
    for place, threads in enumerate(counts):
        own = [result for result in results if result.threads == threads]
        centres = [
            rows.index((each.group, each.label)) - 0.4 + (place + 0.5) * height for each in own
        ]
        widths = [each.speedup(FASTEST) - 1 for each in own]
        axes.barh(centres, widths, height, left=1, label=f"{threads} thread{'s' * (threads > 1)}")
    for place, (above, below) in enumerate(itertools.pairwise(rows)):
        if above[0] != below[0]:
            axes.axhline(place + 0.5, color="0.8", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [" ".join(each) for each in rows], fontsize=8)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="speed-up over the fastest peer", title=title)
    axes.set_xlim(left=min(0.7, axes.get_xlim()[0]))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="lower right")
    figure.savefig(path)
