"""`steprule paths`: draws how optimizers cross three surfaces, as a picture or an animation."""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import steprule.numpy
from steprule.compare.design.catalogue import built_in
from steprule.compare.design.entrants import Entrant, load_entrants, parse_entries
from steprule.compare.design.plan import MAX_ENTRANTS, choose
from steprule.compare.errors import StudyError, TaskError
from steprule.extras import needs_extra

with needs_extra("compare"):
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

MAX_STEPS = 100_000
FRAMES = 50
FORMATS = (".png", ".svg", ".pdf", ".gif")


@dataclass(frozen=True)
class Surface:
    title: str
    height: Callable[[Any, Any], Any]
    gradient: Callable[[Any, Any], tuple[Any, Any]]
    start: tuple[float, float]
    minima: tuple[tuple[float, float], ...]
    window: tuple[float, float, float, float]
    steps: int
    # SGD's step grows with the slope and the others' does not, so one rate cannot suit both kinds.
    sgd_rate: float
    adaptive_rate: float

    @np.errstate(all="ignore")
    def is_left_by(self, path: np.ndarray) -> bool:
        """Whether a path has diverged: it ends higher than any corner of the picture, or at no number."""
        corners = np.meshgrid(self.window[:2], self.window[2:])
        return not self.height(*path[-1]) <= self.height(*corners).max()


SURFACES = {
    "bowl": Surface(
        title="Elongated bowl",
        height=lambda x, y: x**2 / 20 + y**2,
        gradient=lambda x, y: (x / 10, 2 * y),
        start=(-7.0, 2.0),
        minima=((0.0, 0.0),),
        window=(-8, 3, -3, 3),
        steps=150,
        sgd_rate=0.1,
        adaptive_rate=0.1,
    ),
    # The quartic term gives the saddle a floor on each side.
    "saddle": Surface(
        title="Saddle",
        height=lambda x, y: x**2 + (y**2 - 4) ** 2 / 16,
        gradient=lambda x, y: (2 * x, y * (y**2 - 4) / 4),
        start=(-2.0, 0.001),
        minima=((0.0, 2.0), (0.0, -2.0)),
        window=(-2.5, 2, -2.5, 3),
        steps=150,
        sgd_rate=0.03,
        adaptive_rate=0.03,
    ),
    "rosenbrock": Surface(
        title="Rosenbrock's valley",
        height=lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2,
        gradient=lambda x, y: (2 * (x - 1) - 400 * x * (y - x**2), 200 * (y - x**2)),
        start=(-1.2, 2.0),
        minima=((1.0, 1.0),),
        window=(-2, 2, -0.8, 2.6),
        steps=2000,
        sgd_rate=3e-4,
        adaptive_rate=0.01,
    ),
}


# A path that overflows has diverged, which the result shows.
@np.errstate(all="ignore")
def trace(surface: Surface, entrant: Entrant, steps: int, lr: float | None = None) -> np.ndarray:
    """The start and the point after each step, as rows. The rate is the surface's own unless given."""
    if entrant.rule is None:
        raise StudyError(f"{entrant.name} is a third-party optimizer, and only rules can be drawn.")
    lr = lr or (surface.sgd_rate if entrant.rule is steprule.RULES["sgd"] else surface.adaptive_rate)
    point = np.array(surface.start)
    build = steprule.numpy.from_rule(entrant.rule)
    shape = (1, 2) if entrant.rule.matrices_only else (2,)
    optimizer = build([point.reshape(shape)], convention=entrant.convention, **entrant.arguments({"lr": lr}))
    path = [point.copy()]
    for _ in range(steps):
        optimizer.step([np.reshape(surface.gradient(*point), shape)])
        path.append(point.copy())
    return np.array(path)


def draw(paths: dict[str, dict[str, np.ndarray]], out: Path) -> None:
    """Saves paths, given by surface and then by optimizer. A .gif is animated."""
    figure = Figure((max(4.4 * len(paths), 6), 4.6), layout="constrained")
    lines: list[tuple[Line2D, np.ndarray]] = []
    for axes, (name, by_optimizer) in zip(figure.subplots(1, len(paths), squeeze=False)[0], paths.items(), strict=True):
        _draw_surface(axes, SURFACES[name], len(next(iter(by_optimizer.values()))) - 1)
        for rank, (label, path) in enumerate(by_optimizer.items()):
            style = "-o" if rank < 10 else "--s"  # the colours repeat after ten
            # Beyond this, the arithmetic of drawing overflows.
            shown = np.where(np.abs(path) < 1e100, path, np.nan)
            (line,) = axes.plot(
                *shown.T, style, label=label, linewidth=1.3, markevery=[-1], markeredgecolor="white", markersize=8
            )
            lines.append((line, shown))
    legend = figure.legend(
        handles=axes.lines[-len(by_optimizer) :], loc="outside lower center", ncols=2 + 2 * len(paths), frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)

    def show(frame: int) -> list[Line2D]:
        # Most of the movement comes early, so the animation starts slowly.
        for line, path in lines:
            line.set_data(*path[: 1 + round((len(path) - 1) * (frame / (FRAMES - 1)) ** 2)].T)
        return [line for line, _ in lines]

    if out.suffix.lower() == ".gif":
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        FuncAnimation(figure, show, FRAMES).save(out, writer="pillow", fps=10, dpi=80)
    else:
        figure.savefig(out, dpi=110)


def _draw_surface(axes: Axes, surface: Surface, steps: int) -> None:
    left, right, bottom, top = surface.window
    x, y = np.meshgrid(np.linspace(left, right, 200), np.linspace(bottom, top, 200))
    axes.contour(x, y, np.log1p(surface.height(x, y)), levels=14, colors="#cccccc", linewidths=0.7)
    axes.plot(*np.transpose(surface.minima), "k+", markersize=14, zorder=3)
    axes.set(title=f"{surface.title}, {steps:,} steps", xlim=(left, right), ylim=(bottom, top))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--optimizers",
        nargs="+",
        default="sgd,momentum,adagrad,rmsprop,adam,nadam",
        metavar="NAMES",
        help=f"NAME[:CONVENTION], separated by commas (default: %(default)s). Names: {', '.join(built_in())}",
    )
    parser.add_argument("--surfaces", default=",".join(SURFACES), metavar="NAMES", help="default: %(default)s")
    parser.add_argument("--steps", type=int, help="default: each surface's own")
    parser.add_argument("--lr", type=float, help="one learning rate for all (default: each surface's own)")
    parser.add_argument("--out", type=Path, default="paths.png", help="a .png, .svg or .pdf, or a .gif to animate")


def run(arguments: argparse.Namespace) -> int:
    try:
        _check(arguments)
        names = [choose("surface", name, SURFACES) for name in arguments.surfaces.split(",")]
        entrants = load_entrants(parse_entries(arguments.optimizers))
        if not 1 <= len(entrants) <= MAX_ENTRANTS:
            raise StudyError(f"Give 1 to {MAX_ENTRANTS} optimizers, not {len(entrants)}.")
        paths = {
            name: {
                label: trace(SURFACES[name], entrant, arguments.steps or SURFACES[name].steps, arguments.lr)
                for label, entrant in entrants.items()
            }
            for name in names
        }
        draw(paths, arguments.out)
    except (StudyError, TaskError, OSError) as error:
        print(f"steprule paths: {error}", file=sys.stderr)
        return 2
    print(f"{_final_heights(paths)}\n\nSaved {arguments.out}")
    return 0


def _check(arguments: argparse.Namespace) -> None:
    choose("picture format", arguments.out.suffix, FORMATS)
    if not arguments.out.parent.is_dir():
        raise StudyError(f"There is no folder {arguments.out.parent}.")
    if arguments.steps is not None and not 1 <= arguments.steps <= MAX_STEPS:
        raise StudyError(f"--steps must be from 1 to {MAX_STEPS:,}, not {arguments.steps}.")
    if arguments.lr is not None and not 0 < arguments.lr < math.inf:
        raise StudyError(f"--lr must be above zero, not {arguments.lr}.")


def _final_heights(paths: dict[str, dict[str, np.ndarray]]) -> str:
    rows = {"Final height": list(paths)}
    for name, by_optimizer in paths.items():
        for label, path in by_optimizer.items():
            surface = SURFACES[name]
            cell = "diverged" if surface.is_left_by(path) else f"{surface.height(*path[-1]):.2g}"
            rows.setdefault(label, []).append(cell)
    width = max(map(len, rows))
    return "\n".join(f"{label:{width}}" + "".join(f"{cell:>12}" for cell in cells) for label, cells in rows.items())
