"""Turns a finished race into the content of results.json."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from itertools import combinations
from typing import Any

import numpy as np

import steprule
from steprule.compare.design.criterion import Criterion
from steprule.compare.design.entrants import Entrant
from steprule.compare.design.plan import Plan
from steprule.compare.design.runs import DEFAULTS, Record
from steprule.compare.design.standings import Standings
from steprule.compare.design.tuner import Tuner
from steprule.compare.reporting.snippet import snippet

_STANDING_AGAINST_THE_LEADER = {"better": "worse", "equivalent": "as good"}


def analyse(
    plan: Plan,
    tuned_for: Criterion,
    entrants: Mapping[str, Entrant],
    tuners: Mapping[str, Tuner],
    earlier: list[Record],
) -> dict[str, Any]:
    """`plan.criterion` judges. It differs from `tuned_for` when saved runs are judged anew."""
    criterion = plan.criterion
    standings = Standings(tuners, criterion, plan.rounds)
    order = sorted(standings.ranking, key=lambda name: name != standings.leader)
    order += sorted(tuners.keys() - set(order))
    records = [record for name in sorted(tuners) for record in tuners[name].records]
    curves = {name: _median_curve(criterion, runs) for name, runs in standings.runs.items()}
    target = _common_target(criterion, curves, standings.margin)
    rows = [
        {"name": name}
        | _standing(standings, criterion, name)
        | _setup(plan, entrants[name], tuners[name], standings.runs.get(name))
        | _counts(criterion, tuners[name])
        | _costs(criterion, standings.runs.get(name, []), curves.get(name, []), target)
        for name in order
    ]
    return {
        "plan": plan.record(),
        "tuned_for": asdict(tuned_for),
        "scored_on": f"{standings.split}_{criterion.metric}",
        "margin": criterion.amount(standings.margin),
        "target": None if target is None else criterion.score(target),
        "answer": _answer(standings, criterion, rows),
        "entrants": rows,
        "comparisons": [_pair(standings, criterion, *pair, len(order)) for pair in combinations(order, 2)],
        "pairing": {stream: _pairing(records, stream) for stream in ("weights", "batches")},
        "used_batch_seed": any(record["used_batch_seed"] for record in records),
        "environments": [dict(own) for own in sorted({tuple(record["environment"].items()) for record in records})],
        "runs": [{key: run[key] for key in run if key not in ("environment", "built")} for run in records + earlier],
    }


def _answer(standings: Standings, criterion: Criterion, rows: list[dict[str, Any]]) -> dict[str, Any]:
    bound = standings.bound()
    return {
        "use": standings.leader,
        "settings": rows[0]["settings"],
        "code": rows[0]["code"],
        "loses_at_most": None if bound is None else criterion.amount(bound),
        "as_good": [row["name"] for row in rows if row["standing"] == "as good"],
        "passed_over": standings.passed_over,
    }


def _standing(standings: Standings, criterion: Criterion, name: str) -> dict[str, Any]:
    """`behind` is how much worse than the leader it is, whichever way the metric runs."""
    runs, leader = standings.runs.get(name), standings.leader
    if runs is None or leader is None:
        return {"standing": "diverged", "rounds": [], "mean": None, "spread": None, "behind": None, "metrics": {}}
    scores = [run["metrics"][f"{standings.split}_{criterion.metric}"] for run in runs]
    shared = [metric for metric in runs[0]["metrics"] if all(metric in run["metrics"] for run in runs)]
    standing, behind = "use", None
    if name != leader:
        standing = _STANDING_AGAINST_THE_LEADER.get(standings.verdict(leader, name), "undecided")
        if found := standings.lead(leader, name):
            behind = {part: criterion.amount(getattr(found, part)) for part in ("mean", "low", "high")}
    return {
        "standing": standing,
        "rounds": [run["round"] for run in runs],
        "mean": criterion.score(standings.mean(name)),
        "spread": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "behind": behind,
        "metrics": {metric: statistics.fmean(run["metrics"][metric] for run in runs) for metric in shared},
    }


def _setup(plan: Plan, entrant: Entrant, tuner: Tuner, runs: list[Record] | None) -> dict[str, Any]:
    """All that is needed to build the tuned optimizer again. One that diverged has no settings."""
    space = tuner.space
    setup = {
        "space": {name: asdict(span) for name, span in space.ranges.items()},
        "default_rate": space.default_rate,
        "convention": None if entrant.rule is None else entrant.convention,
    }
    if runs is None:
        return setup | {"settings": None, "at_bounds": [], "code": None, "recurrence": None}
    settings, recurrence = space.settings(tuner.centre), None
    if entrant.rule is not None:
        recurrence = steprule.recurrence(entrant.rule, entrant.convention, **entrant.arguments(settings, plan))
    return setup | {
        "settings": settings,
        "at_bounds": space.at_bounds(tuner.centre),
        "code": snippet(plan, entrant, settings, runs[-1]),
        "recurrence": recurrence,
    }


def _counts(criterion: Criterion, tuner: Tuner) -> dict[str, Any]:
    default = next((run for run in tuner.records if run["phase"] == DEFAULTS and run["diverged"] is None), None)
    return {
        "runs": len(tuner.records),
        "diverged_runs": sum(run["diverged"] is not None for run in tuner.records),
        "diverged_rounds": [run["round"] for run in tuner.centre_runs if run["diverged"] is not None],
        "at_defaults": default and default["metrics"].get(f"val_{criterion.metric}"),
    }


def _median_curve(criterion: Criterion, runs: list[Record]) -> list[list[float]]:
    """Step, seconds and validation score."""
    points = defaultdict(list)
    for run in runs:
        for point in run["curves"][f"val_{criterion.metric}"]:
            points[point[0]].append(point[1:])
    return [[step, *np.median(points[step], axis=0).tolist()] for step in sorted(points)]


def _common_target(criterion: Criterion, curves: Mapping[str, list[list[float]]], margin: float) -> float | None:
    """A loss that at least half of the entrants reach: where the middle one ends, eased by the margin."""
    if not curves:
        return None
    return statistics.median_high(criterion.loss_of(curve[-1][2]) for curve in curves.values()) + margin


def _costs(criterion: Criterion, runs: list[Record], curve: list[list[float]], target: float | None) -> dict[str, Any]:
    reached = [point for point in curve if target is not None and criterion.loss_of(point[2]) <= target]
    return {
        "curve": curve,
        "steps_to_target": reached[0][0] if reached else None,
        "seconds_to_target": reached[0][1] if reached else None,
        "state_bytes": runs[-1]["state_bytes"] if runs else None,
    }


def _pair(standings: Standings, criterion: Criterion, first: str, second: str, entrants: int) -> dict[str, Any]:
    """First minus second in the metric's own direction; on a log scale, first over second, minus one."""
    # The leader is compared with each of the others. Any other pair is one among all pairs.
    found = standings.lead(first, second, None if first == standings.leader else entrants * (entrants - 1) // 2)
    pair = {"first": first, "second": second, "verdict": "undecided", "reason": None}
    pair |= dict.fromkeys(("mean", "low", "high", "confidence", "rounds"))
    if found is None:
        return pair | {"reason": "a run diverged"}
    if not found.varies and found.mean != 0:
        return pair | {"reason": "the seeds changed nothing, so the noise is unknown"}
    mean, *ends = (criterion.amount(-criterion.sign * gap) + 0.0 for gap in (found.mean, found.low, found.high))
    return pair | {
        "verdict": found.verdict(standings.margin),
        "mean": mean,
        "low": min(ends),
        "high": max(ends),
        "confidence": found.confidence,
        "rounds": found.rounds,
    }


def _pairing(records: list[Record], stream: str) -> str:
    """Whether runs with the same seed had the same hash, and runs with other seeds had another."""
    hashes: dict[int, set[str]] = defaultdict(set)
    for record in records:
        if stream in record["hashes"] and not record["diverged"]:
            hashes[record["seeds"][stream]].add(record["hashes"][stream])
    if not hashes:
        return "not recorded"
    if any(len(found) > 1 for found in hashes.values()):
        return "broken"
    return "constant" if len(hashes) > 1 and len(set.union(*hashes.values())) == 1 else "held"
