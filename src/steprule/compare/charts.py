"""The report's charts, as SVG pictures that a page can hold."""

import base64
import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator

from steprule.compare import wording
from steprule.compare.search import TUNED, TUNING, Record

VERDICT_COLOURS = {"better": "#13733b", "worse": "#b3261e", "equivalent": "#1f5fa8", "undecided": "#666666"}
# Text stays text for the browser to set, and a dollar sign in a name starts no formula.
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "steprule",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
}
WIDTH = 4.2  # inches; legible on a phone without scaling much
SECONDS, STEPS = 1, 0  # columns of a curve


class Charts:
    def __init__(self, results: wording.Results) -> None:
        self._results = results
        self._plan = results["plan"]
        self._validation = f"val_{self._plan['metric']}"
        self._runs: dict[tuple[str, str], list[Record]] = defaultdict(list)
        for run in results["runs"]:
            self._runs[run["entrant"], run["phase"]].append(run)
        palette = matplotlib.color_sequences["tab10"]
        self.lines: dict[str, dict[str, Any]] = {
            entrant["name"]: {
                "color": matplotlib.colors.to_hex(palette[rank % len(palette)]),
                "linestyle": "solid" if rank < len(palette) else "dashed",
            }
            for rank, entrant in enumerate(results["entrants"])
        }

    def differences(self) -> dict[str, str]:
        """A panel for each entrant against those ranked below it."""
        groups = defaultdict(list)
        for pair in self._results["comparisons"]:
            if pair["mean"] is not None:
                groups[pair["first"]].append(pair)
        return {name: self._intervals(pairs) for name, pairs in groups.items()}

    def _intervals(self, pairs: list[dict[str, Any]]) -> str:
        axes = _axes(0.8 + 0.3 * len(pairs), f"difference in {wording.metric_name(self._results)}", "")
        axes.axvspan(-self._plan["margin"], self._plan["margin"], color="#dce8f6", linewidth=0)
        axes.axvline(0, color="black", linewidth=0.8)
        for row, pair in enumerate(pairs):
            colour = VERDICT_COLOURS[pair["verdict"]]
            axes.plot(np.clip([pair["low"], pair["high"]], -1e100, 1e100), [row, row], color=colour, linewidth=2)
            axes.plot(pair["mean"], row, "o", color=colour, markersize=5)
        axes.set_yticks(range(len(pairs)), ["\n".join(textwrap.wrap(pair["second"], 20)) for pair in pairs])
        axes.set_ylim(len(pairs) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda value, _: wording.gap(self._results, value) if value else "0")
        )
        return _picture(axes)

    def learning_curves(self, column: int) -> str:
        axes = self._score_axes("step" if column == STEPS else "seconds")
        drawn: list[float] = []
        for name, line in self.lines.items():
            points = defaultdict(list)
            for run in self._runs[name, TUNED]:
                for point in run["curves"].get(self._validation, []):
                    points[point[STEPS]].append(point)
            if points:
                curve = np.array([np.median(points[step], axis=0) for step in sorted(points)])
                axes.plot(curve[:, column], curve[:, -1], marker=_marker(len(curve)), markersize=3, **line)
                drawn += curve[:, -1].tolist()
        axes.set_xlim(left=0)
        _fit_scores(axes, drawn)
        return _picture(axes)

    def sensitivity(self) -> dict[str, str]:
        """A panel for each entrant, all on one scale. Trials beyond it are drawn at its worse end."""
        scores = [score for name in self.lines for _, score in self._trials(name, "") if score is not None]
        bounds = (min(scores), max(scores)) if scores else (0.0, 1.0)
        if scores:
            # A few trials that blew up would otherwise flatten all the others.
            cut = float(np.quantile(scores, 0.8 if self._plan["goal"] == "min" else 0.2, method="nearest"))
            bounds = (bounds[0], cut) if self._plan["goal"] == "min" else (cut, bounds[1])
        return {entrant["name"]: self._trials_by_rate(entrant, bounds) for entrant in self._results["entrants"]}

    def _trials(self, name: str, setting: str) -> list[tuple[Any, float | None]]:
        return [
            (run["settings"].get(setting), None if run["diverged"] else run["metrics"][self._validation])
            for run in self._runs[name, TUNING]
        ]

    def _trials_by_rate(self, entrant: dict[str, Any], bounds: tuple[float, float]) -> str:
        rate_name, span = next(iter(entrant["space"].items()))
        axes = self._score_axes("learning rate", height=2.5)
        colour = self.lines[entrant["name"]]["color"]
        worst, arrow = (bounds[1], "^") if self._plan["goal"] == "min" else (bounds[0], "v")
        rates, scores = np.array(self._trials(entrant["name"], rate_name), dtype=float).T
        inside, diverged = (scores >= bounds[0]) & (scores <= bounds[1]), np.isnan(scores)
        heights = np.where(inside, scores, worst)
        for shown, marker, shade in (
            (inside, "o", colour),
            (~inside & ~diverged, arrow, colour),
            (diverged, "x", "red"),
        ):
            axes.plot(rates[shown], heights[shown], marker, color=shade, markersize=5)
        for chosen in entrant["chosen"]:
            axes.axvline(chosen[rate_name], color=colour, linewidth=1)
        if entrant["default_rate"]:
            axes.axvline(entrant["default_rate"], color="black", linewidth=1, linestyle="dotted")
        axes.set(xscale="log", xlim=(span["low"] / 1.3, span["high"] * 1.3))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.update_datalim([(span["low"], bound) for bound in bounds])
        _fit_scores(axes, bounds)
        return _picture(axes)

    def budget(self) -> str:
        axes = self._score_axes("tuning trials")
        curves = {entrant["name"]: entrant["tuning"]["expected_best"] for entrant in self._results["entrants"]}
        drawn: list[float] = []
        # One trial that blew up rules the mean of the smallest budgets, and would flatten every other curve.
        ceiling = 100 * max((abs(curve[-1]) for curve in curves.values() if curve), default=0) or np.inf
        for name, curve in curves.items():
            shown = np.ma.masked_outside(curve, -ceiling, ceiling)
            axes.plot(range(1, len(curve) + 1), shown, marker=_marker(len(curve)), markersize=3, **self.lines[name])
            drawn += shown.compressed().tolist()
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _fit_scores(axes, drawn)
        return _picture(axes)

    def _score_axes(self, horizontal: str, height: float = 3.2) -> Axes:
        return _axes(height, horizontal, f"validation {self._plan['metric']}")


def _axes(height: float, horizontal: str, vertical: str) -> Axes:
    return Figure((WIDTH, height), layout="constrained").add_subplot(xlabel=horizontal, ylabel=vertical)


def _marker(points: int) -> str:
    return "o" if points < 10 else ""


class _PlainLogLabels(LogFormatter):
    """Labels the ticks that matplotlib would, but as ordinary numbers."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def _fit_scores(axes: Axes, scores: Iterable[float]) -> None:
    """Uses a log scale for positive scores that span a wide range."""
    low, high = min(scores, default=0), max(scores, default=0)
    if 0 < 4 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(_PlainLogLabels())
        axes.yaxis.set_minor_formatter(_PlainLogLabels(minor_thresholds=(2, 0.4)))
    axes.autoscale_view()


def _picture(axes: Axes) -> str:
    svg = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has more fonts than matplotlib
        axes.get_figure(root=True).savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
