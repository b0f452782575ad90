"""Turns the finished runs into the content of results.json."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

import steprule
from steprule.compare.entrants import Entrant
from steprule.compare.fingerprint import digest
from steprule.compare.plan import Plan
from steprule.compare.search import DEFAULTS, TUNED, TUNING, Record, validation_score, winners
from steprule.compare.statistics import Difference, compare_pairs, expected_best

EDGE = 0.1


def analyse(plan: Plan, entrants: Mapping[str, Entrant], records: list[Record]) -> dict[str, Any]:
    records = sorted(records, key=lambda run: (run["entrant"], run["phase"], run["search"], run["index"]))
    runs: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in records:
        runs[record["entrant"], record["phase"]].append(record)
    fresh = [record for record in records if record["phase"] != TUNING and not record["diverged"]]
    has_test = bool(fresh) and all(f"test_{plan.metric}" in record["metrics"] for record in fresh)
    scored = f"{'test' if has_test else 'val'}_{plan.metric}"

    scores = {name: _observations(plan, runs[name, TUNED], scored) for name in entrants}
    ranking = sorted(scores, key=lambda name: np.inf if (own := scores[name]) is None else -own.mean())
    margin = np.log1p(plan.margin) if plan.log_scale else plan.margin
    differences = compare_pairs({name: scores[name] for name in ranking}, margin)
    chosen = winners(plan, records)
    return {
        "plan": plan.record(),
        "plan_hash": digest(json.dumps(plan.record(), sort_keys=True, default=int)),
        "scored_on": scored,
        "entrants": [
            {"name": name}
            | _setup(plan, entrants[name], [run for (owner, _), run in sorted(chosen.items()) if owner == name])
            | {"tuning": _tuning(plan, runs[name, TUNING])}
            | {phase: _summary(plan, runs[name, phase], scored) for phase in (TUNED, DEFAULTS)}
            for name in ranking
        ],
        "comparisons": [_in_metric_units(plan, difference) for difference in differences],
        "pairing": {stream: _pairing(records, stream) for stream in ("weights", "batches")},
        "environments": _distinct([record["environment"] for record in records]),
        "built": _distinct([record["built"] for record in records if record["built"]]),
        "runs": [{key: run[key] for key in run if key not in ("environment", "built")} for run in records],
    }


def _observations(plan: Plan, runs: list[Record], scored: str) -> np.ndarray | None:
    """Scores on the scale of the test, larger being better. None unless every run finished."""
    if len(runs) < plan.searches * plan.seeds or any(run["diverged"] for run in runs):
        return None
    values = np.array([run["metrics"][scored] for run in runs])
    scores = plan.sign * (np.log(values) if plan.log_scale else values)
    return scores.reshape(plan.observations, -1).mean(axis=1)


def _summary(plan: Plan, runs: list[Record], scored: str) -> dict[str, Any]:
    scores = _observations(plan, runs, scored)
    summary: dict[str, Any] = {
        "runs": len(runs),
        "diverged": _count_diverged(runs),
        "mean": None,
        "spread": None,
        "metrics": {},
    }
    if scores is None:
        return summary
    mean = plan.sign * scores.mean()
    shared = [name for name in runs[0]["metrics"] if all(name in run["metrics"] for run in runs)]
    return summary | {
        "mean": float(np.exp(mean) if plan.log_scale else mean),
        "spread": float(np.std([run["metrics"][scored] for run in runs], ddof=1)),
        "metrics": {name: float(np.mean([run["metrics"][name] for run in runs])) for name in shared},
    }


def _tuning(plan: Plan, runs: list[Record]) -> dict[str, Any]:
    scores = np.array([validation_score(plan, run) for run in runs], dtype=float).reshape(plan.searches, -1)
    # Sorting puts NaN last, so a falling order puts the diverged trials first.
    ordered = [-plan.sign * np.sort(-plan.sign * search)[::-1] for search in scores if not np.isnan(search).all()]
    by_budget = np.mean([expected_best(search) for search in ordered], axis=0).tolist() if ordered else []
    return {"runs": len(runs), "diverged": _count_diverged(runs), "expected_best": by_budget}


def _count_diverged(runs: list[Record]) -> int:
    return sum(run["diverged"] is not None for run in runs)


def _setup(plan: Plan, entrant: Entrant, chosen: list[Record]) -> dict[str, Any]:
    """All that is needed to build the tuned optimizer again."""
    decay = entrant.decay_arguments(plan.weight_decay, plan.decay_form)
    arguments = [entrant.arguments(run["settings"]) | decay for run in chosen]
    setup = {
        "space": {key: asdict(span) for key, span in entrant.search_space(plan.tuned, plan.widen).items()},
        "default_rate": entrant.default_rate(),
        "chosen": [run["settings"] for run in chosen],
        "at_edge": sorted(
            {key for run in chosen for key, position in run["positions"].items() if not EDGE <= position <= 1 - EDGE}
        ),
    }
    if entrant.rule is None:
        constructor = entrant.constructor
        defaults, convention, recurrence = {}, None, None
        optimizer = f"{constructor.__module__}.{getattr(constructor, '__qualname__', type(constructor).__name__)}"
    else:
        optimizer, convention = entrant.rule.name, entrant.convention
        defaults = entrant.rule.defaults(convention)
        recurrence = steprule.recurrence(entrant.rule, convention, **(arguments[0] if arguments else decay))
    return setup | {
        "optimizer": optimizer,
        "convention": convention,
        "recurrence": recurrence,
        "arguments": [", ".join(f"{key}={value!r}" for key, value in (defaults | own).items()) for own in arguments],
    }


def _in_metric_units(plan: Plan, difference: Difference) -> dict[str, Any]:
    """First minus second in the metric's own direction; on a log scale, first over second, minus one."""
    if difference.mean is not None:
        signed = plan.sign * np.array([difference.mean, difference.low, difference.high]) + 0.0
        # An interval from two seeds can be too wide for the exponential.
        mean, *bounds = (np.expm1(np.minimum(signed, 700)) if plan.log_scale else signed).tolist()
        difference = replace(difference, mean=mean, low=min(bounds), high=max(bounds))
    return asdict(difference)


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


def _distinct(items: list[dict[str, str]]) -> list[dict[str, str]]:
    return [dict(pairs) for pairs in sorted({tuple(item.items()) for item in items})]
