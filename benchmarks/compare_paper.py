"""Prints the tables of docs/nadam-paper.md from the folders of finished studies."""

import argparse
import json
from pathlib import Path

from steprule.compare.reporting import tables, wording


def table(results: dict) -> str:
    """The ranked table, without its times and sizes."""
    headings, *rows = ([*row[:5], row[-1]] for row in tables.ranked(results))
    return "\n".join(f"| {' | '.join(row)} |".replace("+-", "±") for row in [headings, ["---"] * len(headings), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        results = json.loads((folder / "results.json").read_text("utf-8"))
        pair = next(row for row in tables.pairs(results) if set(row[0].split(" against ")) == {"adam", "nadam"})
        print(f"## {results['plan']['task']}\n")
        print(wording.headline(results), *wording.reasons(results)[:1], *wording.cautions(results), end="\n\n")
        print(table(results), end="\n\n")
        print(f"{pair[0]}: {pair[1]}, {pair[2]}. {len(results['runs'])} runs.\n")


if __name__ == "__main__":
    main()
