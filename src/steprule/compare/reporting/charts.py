"""The report's charts, as SVG pictures that a page can hold."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator

from steprule.compare.design.runs import CENTRE
from steprule.compare.reporting import wording

_GREEN, _RED, _BLUE, _GREY = "#13733b", "#b3261e", "#1f5fa8", "#666666"
# For a standing against the best, and for the verdict on a pair.
COLOURS = {"use": _GREEN, "as good": _BLUE, "undecided": _GREY, "worse": _RED, "diverged": _RED}
COLOURS |= {"better": _GREEN, "equivalent": _BLUE}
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
        palette = matplotlib.color_sequences["tab10"]
        self.lines: dict[str, dict[str, Any]] = {
            entrant["name"]: {
                "color": matplotlib.colors.to_hex(palette[rank % len(palette)]),
                "linestyle": "solid" if rank < len(palette) else "dashed",
            }
            for rank, entrant in enumerate(results["entrants"])
        }

    def against_the_best(self) -> str | None:
        """Each entrant's interval. One that reaches far beyond the others' is cut off with an arrow."""
        entrants = [
            entrant for entrant in self._results["entrants"] if entrant["behind"] or entrant["standing"] == "use"
        ]
        gaps = [entrant["behind"] for entrant in entrants if entrant["behind"]]
        if not gaps:
            return None
        margin = self._results["margin"]
        reach = min(3 * float(np.median([max(-gap["low"], gap["high"]) for gap in gaps])), 1e100)
        left = min(max(min(gap["low"] for gap in gaps), -reach), -margin)
        right = max(min(max(gap["high"] for gap in gaps), reach), margin)
        axes = _axes(0.8 + 0.32 * len(entrants), f"behind the best in {wording.metric_name(self._results)}", "")
        axes.axvspan(-margin, margin, color="#dce8f6", linewidth=0)
        axes.axvline(0, color="black", linewidth=0.8)
        for row, entrant in enumerate(entrants):
            colour = COLOURS[entrant["standing"]]
            low, mean, high = ((entrant["behind"] or {}).get(part, 0) for part in ("low", "mean", "high"))
            axes.plot(np.clip([low, high], left, right), [row, row], color=colour, linewidth=2)
            for shown, place, marker in (
                (left <= mean <= right, mean, "o"),
                (low < left, left, "<"),
                (high > right, right, ">"),
            ):
                if shown:
                    axes.plot(place, row, marker, color=colour, markersize=6)
        axes.set_yticks(range(len(entrants)), ["\n".join(textwrap.wrap(entrant["name"], 20)) for entrant in entrants])
        axes.set_ylim(len(entrants) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda value, _: wording.gap(self._results, value) if value else "0")
        )
        return _picture(axes)

    def learning_curves(self, column: int) -> str:
        axes = self._score_axes("step" if column == STEPS else "seconds")
        drawn: list[float] = []
        for entrant in self._results["entrants"]:
            if entrant["curve"]:
                curve, line = np.array(entrant["curve"]), self.lines[entrant["name"]]
                axes.plot(curve[:, column], curve[:, -1], marker="o" if len(curve) < 10 else "", markersize=3, **line)
                drawn += curve[:, -1].tolist()
        if drawn:
            axes.axhline(self._results["target"], color="black", linewidth=1, linestyle="dotted")
        axes.set_xlim(left=0)
        _fit_scores(axes, drawn)
        return _picture(axes)

    def sensitivity(self) -> dict[str, str]:
        """A panel for each entrant, all on one scale. Runs beyond it are drawn at its worse end."""
        scores = [score for run in self._results["runs"] if (score := self._score(run)) is not None]
        bounds = (0.0, 1.0)
        if scores:
            # A few runs that blew up would otherwise flatten all the others.
            cut = float(np.quantile(scores, 0.88 if self._plan["goal"] == "min" else 0.12, method="nearest"))
            bounds = (min(scores), cut) if self._plan["goal"] == "min" else (cut, max(scores))
        return {entrant["name"]: self._runs_by_rate(entrant, bounds) for entrant in self._results["entrants"]}

    def _score(self, run: dict[str, Any]) -> float | None:
        return None if run["diverged"] else run["metrics"].get(self._validation)

    def _runs_by_rate(self, entrant: dict[str, Any], bounds: tuple[float, float]) -> str:
        rate_name = next(iter(entrant["space"]))
        axes = self._score_axes("learning rate", height=2.5)
        colour = self.lines[entrant["name"]]["color"]
        worst, arrow = (bounds[1], "^") if self._plan["goal"] == "min" else (bounds[0], "v")
        runs = [run for run in self._results["runs"] if run["entrant"] == entrant["name"]]
        rates, scores = np.array([(run["settings"][rate_name], self._score(run)) for run in runs], dtype=float).T
        inside = (scores >= bounds[0]) & (scores <= bounds[1])
        centre, diverged = np.array([(run["phase"] == CENTRE, bool(run["diverged"])) for run in runs]).T
        heights = np.where(inside, scores, worst)
        axes.plot(rates[inside & ~centre], heights[inside & ~centre], "o", color=colour, markersize=5, fillstyle="none")
        for shown, marker, shade in (
            (inside & centre, "o", colour),
            (~inside & ~np.isnan(scores), arrow, colour),
            (diverged, "x", "red"),
        ):
            axes.plot(rates[shown], heights[shown], marker, color=shade, markersize=5)
        if entrant["settings"]:
            axes.axvline(entrant["settings"][rate_name], color=colour, linewidth=1)
        if entrant["default_rate"]:
            axes.axvline(entrant["default_rate"], color="black", linewidth=1, linestyle="dotted")
        axes.set(xscale="log", xlim=(rates.min() / 1.5, rates.max() * 1.5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.update_datalim([(rates[0], bound) for bound in bounds])
        _fit_scores(axes, bounds)
        return _picture(axes)

    def _score_axes(self, horizontal: str, height: float = 3.2) -> Axes:
        return _axes(height, horizontal, f"validation {self._plan['metric']}")


def _axes(height: float, horizontal: str, vertical: str) -> Axes:
    return Figure((WIDTH, height), layout="constrained").add_subplot(xlabel=horizontal, ylabel=vertical)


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
