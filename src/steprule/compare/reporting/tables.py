"""The results as rows: of text for reading, and of numbers in CSV files."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

from steprule.compare.reporting import wording
from steprule.compare.reporting.wording import Results

# A row of headings, and then the rest.
Table = list[list[str]]
_PLAIN_COLUMNS = ("mean", "spread", "runs", "steps_to_target", "seconds_to_target", "state_bytes")


def ranked(results: Results) -> Table:
    rows = [["Optimizer", "Standing", wording.metric_name(results).capitalize(), "Behind the best", "Seeds"]]
    rows[0] += ["Steps", "Seconds", "State bytes", "Settings"]
    for entrant in results["entrants"]:
        missed = "" if entrant["mean"] is None else "never"
        steps, seconds, size = (entrant[key] for key in ("steps_to_target", "seconds_to_target", "state_bytes"))
        rows.append(
            [
                entrant["name"],
                entrant["standing"],
                "" if entrant["mean"] is None else wording.score(entrant),
                wording.interval(results, entrant["behind"]) if entrant["behind"] else "",
                str(len(entrant["rounds"])),
                missed if steps is None else f"{steps:,}",
                missed if seconds is None else wording.number(float(f"{seconds:.2g}")),
                "" if size is None else f"{size:,}",
                wording.settings(entrant["settings"]),
            ]
        )
    return rows


def pairs(results: Results) -> Table:
    return [["Pair", "Verdict", "Difference [interval]", "Level"]] + [
        [
            f"{pair['first']} against {pair['second']}",
            pair["verdict"],
            wording.interval(results, pair),
            f"{100 * pair['confidence']:.4g}%" if pair["confidence"] else "",
        ]
        for pair in results["comparisons"]
    ]


def format1_scores(results: Results) -> Table:
    return [["Optimizer", "Tuned", "At defaults", "Settings"]] + [
        [
            entrant["name"],
            wording.score(entrant["tuned"]),
            wording.score(entrant["defaults"]) if entrant["defaults"]["runs"] else "",
            "; ".join(map(wording.settings, entrant["chosen"])),
        ]
        for entrant in results["entrants"]
    ]


def files(results: Results) -> dict[str, str]:
    """results.csv has a row for each entrant, and runs.csv one for each run."""
    entrants = [
        {"optimizer": entrant["name"], "standing": entrant["standing"], "seeds": len(entrant["rounds"])}
        | {key: entrant[key] for key in _PLAIN_COLUMNS}
        | _prefixed("behind", entrant["behind"] or dict.fromkeys(("mean", "low", "high")))
        | _prefixed("setting", entrant["settings"] or {})
        for entrant in results["entrants"]
    ]
    runs = [
        {"optimizer": run["entrant"]}
        | {key: run[key] for key in ("phase", "round", "diverged", "seconds")}
        | _prefixed("seed", run["seeds"])
        | _prefixed("setting", run["settings"])
        | _prefixed("metric", run["metrics"])
        for run in results["runs"]
    ]
    return {"results.csv": _csv(entrants), "runs.csv": _csv(runs)}


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in values.items()}


def _csv(rows: Iterable[dict[str, Any]]) -> str:
    rows = [{key: _as_text(cell) if isinstance(cell, str) else cell for key, cell in row.items()} for row in rows]
    # Without the byte order mark, Excel reads UTF-8 as the local code page.
    text = io.StringIO("\ufeff")
    text.seek(1)
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would take =A1 for a formula, and 1e-3 for a number. A leading apostrophe stops both."""
    return cell if cell[:1].isalpha() else f"'{cell}"
