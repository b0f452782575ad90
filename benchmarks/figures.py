"""How the benchmarks give a figure: as the median of several runs, with its range."""

from collections.abc import Iterable, Sequence
from statistics import median

RUNS = 5


def spread(values: Iterable[float]) -> str:
    """With two or three significant digits."""
    values = list(values)
    middle = median(values)
    decimals = sum(middle < limit for limit in (20, 3, 0.2, 0.02))
    return f"{middle:.{decimals}f} ({min(values):.{decimals}f}–{max(values):.{decimals}f})"


def print_header(titles: Sequence[str]) -> None:
    """Of a Markdown table."""
    print_row(titles)
    print("|---" * len(titles) + "|")


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
