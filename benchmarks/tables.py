"""Turns several runs of one `steprule bench` command into tables of medians and ranges.

for run in 1 2 3 4 5; do steprule bench --json > $run.json; done
python benchmarks/tables.py [1-5].json
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from figures import print_header, print_row, spread

from steprule.bench.timing import COMPILED, LIMIT, OURS

Cell = dict[str, Any]


def over_ours(contender: str) -> Callable[[Cell], float]:
    return lambda cell: cell["seconds"][contender] / cell["seconds"][OURS]


# Each raises KeyError for a cell that lacks it.
FIGURES: dict[str, Callable[[Cell], float]] = {
    "speed-up": lambda cell: cell["speedup"],
    "our milliseconds": lambda cell: 1000 * cell["seconds"][OURS],
    "share of the memory limit": over_ours(LIMIT),
    "over torch.compile": over_ours(COMPILED),
}


def print_table(title: str, cells: list[Cell], figure: Callable[[Cell], float]) -> None:
    try:
        values = list(map(figure, cells))
    except KeyError:
        return
    rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell, value in zip(cells, values, strict=True):
        rows[cell["shapes"]][cell["work"]].append(value)
    columns = list(dict.fromkeys(cell["work"] for cell in cells))
    print(f"\n{title}\n")
    print_header(["Shapes", *columns])
    for shapes, row in rows.items():
        print_row([shapes, *(spread(row[work]) if work in row else "" for work in columns)])


def print_tables(runs: list[list[Cell]]) -> None:
    for suite in dict.fromkeys(cell["suite"] for cell in runs[0]):
        by_run = [[cell for cell in run if cell["suite"] == suite] for run in runs]
        cells = [cell for run in by_run for cell in run]
        notes = {name: lambda cell, name=name: cell["notes"][name] for name in cells[0]["notes"]}
        for name, figure in (FIGURES | notes).items():
            print_table(f"{suite}: {name}", cells, figure)
        means = (geometric_mean(cell["speedup"] for cell in run) for run in by_run)
        print(f"\n{suite}: the geometric mean of the speed-ups is {spread(means)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    print_tables([json.loads(path.read_text())["cells"] for path in parser.parse_args().runs])


if __name__ == "__main__":
    main()
