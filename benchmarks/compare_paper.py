"""Prints the tables of docs/comparing.md from the folders of finished studies."""

import argparse
import json
from pathlib import Path

from steprule.compare import wording


def table(results: dict, reference: str) -> str:
    """Each entrant's scores, and the verdict on its pair with the reference."""
    pairs = {frozenset((pair["first"], pair["second"])): pair for pair in results["comparisons"]}
    rows = [["Optimizer", "Rate", "Tuned", "At defaults", f"Pair with `{reference}`", "Verdict"], ["---"] * 6]
    for entrant in results["entrants"]:
        name = entrant["name"]
        rate = ", ".join(f"{chosen['lr']:.2g}" for chosen in entrant["chosen"]) + " *" * bool(entrant["at_edge"])
        row = [f"`{name}`", rate, wording.score(entrant["tuned"]), wording.score(entrant["defaults"]), "", ""]
        if pair := pairs.get(frozenset((name, reference))):
            winner = f"{pair['first']} " * (pair["verdict"] == "better")
            row[4:] = wording.interval(results, pair), f"{winner}{pair['verdict']}"
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--reference", default="nadam")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        results = json.loads((folder / "results.json").read_text())
        print(f"### {results['plan']['task']}: {wording.metric_name(results)}\n")
        print(" ".join([*wording.divergences(results), wording.headline(results)]), end="\n\n")
        print(table(results, arguments.reference), end="\n\n")


if __name__ == "__main__":
    main()
