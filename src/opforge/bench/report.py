"""Results as a table and as a chart."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

FASTEST = "fastest peer"
_TINY_SECONDS = 50e-6  # for such a call, the difference says more than the ratio


@dataclass(frozen=True)
class Measurement:
    """The outcome of one case on one number of threads. `--json` writes these fields."""

    group: str
    label: str
    threads: int
    seconds: float
    peer_seconds: dict[str, float]
    share_of_peak: float | None
    wrong: list[str]  # contenders whose answer was off
    share_of_bandwidth: float | None = None
    pool_gain: float | None = None  # our time without the pool over our time with it
    memory_ratio: float | None = None  # our peak memory over the first peer's
    losses: dict[str, dict[str, float]] = field(default_factory=dict)  # by measure and contender
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # likewise, such as sizes
    is_declined: bool = False  # whether we left it all to PyTorch

    def speedup(self, peer: str) -> float:
        peers = self.peer_seconds
        return (min(peers.values()) if peer == FASTEST else peers[peer]) / self.seconds


def _ratios(result: Measurement) -> dict[str, float]:
    """Returns the speed-ups, and then the last of them as the product of its two causes."""
    peers = [*result.peer_seconds, *[FASTEST] * (len(result.peer_seconds) > 1)]
    ratios = {peer: result.speedup(peer) for peer in peers}
    if result.pool_gain:
        ratios["= kernel"] = result.speedup(FASTEST) / result.pool_gain
        ratios["x pool"] = result.pool_gain
    return ratios


def _share(result: Measurement) -> tuple[str, str]:
    """Returns the heading and the cell of whichever share applies."""
    if result.share_of_peak and result.share_of_bandwidth:  # the nearer limit is the one that binds
        return "of limit", f"{max(result.share_of_peak, result.share_of_bandwidth):.0%}"
    shares = {
        "of peak": result.share_of_peak,
        "of bandwidth": result.share_of_bandwidth,
        "peak memory": result.memory_ratio,
    }
    return next(((name, f"{share:.0%}") for name, share in shares.items() if share), ("", ""))


def _line(label: str, milliseconds: str, share: str, cells: Iterable[str]) -> str:
    return f"{label:44}{milliseconds:>10}{share:>14}" + "".join(f"{cell:>18}" for cell in cells)


def _cells(ratios: Iterable[float]) -> list[str]:
    return [f"{ratio:.2f}x" for ratio in ratios]


def heading(result: Measurement) -> str:
    title = f"{result.group}, {result.threads} thread{'s' * (result.threads > 1)}"
    return "\n" + _line(title, "ms", _share(result)[0], _ratios(result))


def row(result: Measurement) -> str:
    cells = _cells(_ratios(result).values())
    milliseconds = f"{1e3 * result.seconds:.4f}"
    line = _line(f"  {result.label}", milliseconds, _share(result)[1], cells)
    if result.seconds < _TINY_SECONDS:
        line += f"  ({1e6 * (result.seconds - min(result.peer_seconds.values())):+.1f} us)"
    line += "  (left to PyTorch)" * result.is_declined
    line += f"  WRONG ANSWER from {', '.join(result.wrong)}" if result.wrong else ""
    for measures, style in (result.losses, ".1e"), (result.figures, ".4g"):
        for measure, values in measures.items():
            ours, *peers = (format(value, style) for value in values.values())
            line += "\n" + _line(f"    {measure}", ours, "", peers)
    return line


def summary(results: Sequence[Measurement]) -> Iterator[str]:
    rows = [_ratios(result) for result in results]
    columns = [[ratios[name] for ratios in rows if name in ratios] for name in rows[0]]
    if len(results) > 1:
        yield _line("  geometric mean", "", "", _cells(map(geometric_mean, columns)))
        yield _line("  worst", "", "", _cells(map(min, columns)))


def _bars(result: Measurement) -> Iterator[tuple[str, str]]:
    """Yields the series and the peer of each bar: the first peer, and the fastest other."""
    first, *others = [name for name in result.peer_seconds if not name.startswith("our ")]
    threads = f"{result.threads} thread{'s' * (result.threads > 1)}"
    yield f"over the first peer, {threads}", first
    if others:
        yield f"over the fastest other, {threads}", min(others, key=result.speedup)


def draw(results: Sequence[Measurement], title: str, path: str) -> None:
    """Draws a row for each case, with bars for each thread count. Those left of 1x are losses."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = list(dict.fromkeys((result.group, result.label) for result in results))
    bars = [(series, peer, result) for result in results for series, peer in _bars(result)]
    kinds = list(dict.fromkeys(series for series, *_ in bars))
    figure = Figure(figsize=(9, 1.4 + 0.17 * len(kinds) * len(rows)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(kinds)
    for index, kind in enumerate(kinds):
        own = [
            (rows.index((result.group, result.label)), result.speedup(peer), peer)
            for series, peer, result in bars
            if series == kind
        ]
        centres = [row - 0.4 + (index + 0.5) * height for row, *_ in own]
        axes.barh(centres, [ratio - 1 for _, ratio, _ in own], height, left=1, label=kind)
        for centre, (_, ratio, peer) in zip(centres, own, strict=True):
            axes.text(max(ratio, 1), centre, f" {ratio:.2f}x {peer}", va="center", fontsize=7)
    for index, (above, below) in enumerate(itertools.pairwise(rows)):
        if above[0] != below[0]:
            axes.axhline(index + 0.5, color="0.8", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [" ".join(names) for names in rows], fontsize=8)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="speed-up", title=title)
    axes.set_xlim(min(0.7, axes.get_xlim()[0]), 1.9 * axes.get_xlim()[1])
    axes.axvline(1, color="black", linewidth=0.8)
    figure.legend(loc="outside lower center", ncols=2, fontsize=8)
    with rc_context({"svg.fonttype": "none"}):  # as text, which keeps the file small
        figure.savefig(path)
