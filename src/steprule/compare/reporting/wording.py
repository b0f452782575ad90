"""The results in plain words, for the terminal and the report alike. It is ASCII, but for the users' own names."""

from collections.abc import Mapping, Sequence
from typing import Any

from steprule.compare.design.criterion import Criterion

Results = dict[str, Any]
_STREAMS = {"weights": "initial weights", "batches": "batch order"}


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def gap(results: Results, value: float, sign: str = "+") -> str:
    """A difference, as a percentage if the metric is on a log scale."""
    return f"{100 * value:{sign}.3g}%" if results["plan"]["log_scale"] else f"{value:{sign}.3g}"


def interval(results: Results, found: Mapping[str, Any]) -> str:
    if found["mean"] is None:
        return found["reason"]
    return f"{gap(results, found['mean'])} [{gap(results, found['low'])}, {gap(results, found['high'])}]"


def metric_name(results: Results) -> str:
    split = "test" if results["scored_on"].startswith("test_") else "validation"
    return f"{split} {results['plan']['metric']}"


def score(entrant: Mapping[str, Any]) -> str:
    """The mean and standard deviation over seeds."""
    return "diverged" if entrant["mean"] is None else f"{number(entrant['mean'])} +- {entrant['spread']:.2g}"


def settings(values: Mapping[str, float] | None) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in (values or {}).items())


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def headline(results: Results) -> str:
    best, *rivals = results["entrants"]
    if results["answer"]["use"] is None:
        return "Every optimizer diverged, so none can be recommended."
    standings = {rival["standing"] for rival in rivals}
    if "worse" in standings and standings <= {"worse", "diverged"}:
        return f"Use {best['name']}: it is the best."
    return f"Use {best['name']}."


def reasons(results: Results) -> list[str]:
    """What the choice can cost, and how the others stand."""
    answer, entrants = results["answer"], results["entrants"]
    lines = []
    if answer["loses_at_most"] is not None:
        bound = f"at most {gap(results, answer['loses_at_most'], '')} in {metric_name(results)}"
        others = "any of these optimizers" if len(entrants) > 1 else "other settings"
        lines.append(f"This loses {bound} against {others}, with 90% confidence.")
    if answer["as_good"]:
        lines.append(f"As good, to within {gap(results, results['margin'], '')}: {listed(answer['as_good'])}.")
    if undecided := [entrant for entrant in entrants if entrant["standing"] == "undecided"]:
        names = listed([entrant["name"] for entrant in undecided])
        lines.append(f"Not shown to be as good, or to be worse: {names}. A study with more seeds may tell.")
    if answer["passed_over"]:
        lines.append(f"{answer['passed_over']} did better on average, but varies too much between seeds to rely on.")
    if worse := [entrant["name"] for entrant in entrants if entrant["standing"] == "worse"]:
        lines.append(f"Worse: {listed(worse)}.")
    return lines


def cautions(results: Results) -> list[str]:
    """What the intervals cannot weigh. These stand beside the answer."""
    plan, entrants = results["plan"], results["entrants"]
    lines = [_divergence(entrant) for entrant in entrants if entrant["diverged_rounds"] or entrant["mean"] is None]
    lines += _seed_cautions(results)
    lines += [
        f"{entrant['name']}'s best {listed(entrant['at_bounds'])} is at an end of its range. A wider one may do better."
        for entrant in entrants
        if entrant["at_bounds"]
    ]
    lines += [
        f"{pair['first']} and {pair['second']} gave the same results. If only their weight decay differs, tune it."
        for pair in results["comparisons"]
        if pair["low"] == pair["high"] == 0
    ]
    if results["tuned_for"]["metric"] != plan["metric"]:
        lines.append(f"The settings were tuned for {results['tuned_for']['metric']}, not for {plan['metric']}.")
    if plan["weight_decay"] and plan["decay_form"] != "own" and any(own["convention"] is None for own in entrants):
        lines.append("A third-party optimizer applies weight decay in its own form, which may not be the study's.")
    return lines


def _divergence(entrant: Mapping[str, Any]) -> str:
    name, rounds = entrant["name"], entrant["diverged_rounds"]
    if not rounds:
        return f"{name} diverged in {entrant['diverged_runs']} of {entrant['runs']} runs, and is not recommended."
    where = f"round{'s' * (len(rounds) > 1)} {listed(list(map(str, rounds)))}"
    outcome = "is not recommended" if entrant["mean"] is None else "is judged on the later rounds, at safer settings"
    return f"{name} diverged at its best known settings in {where}, and {outcome}."


def _seed_cautions(results: Results) -> list[str]:
    lines = []
    if not results["used_batch_seed"]:
        lines.append(
            "The task never used trial.seeds.batches or trial.batches(). If every seed gets the same batch order, "
            "as in Keras's fit, the answer may hold for that order alone."
        )
    for stream, what in _STREAMS.items():
        if results["pairing"][stream] == "broken":
            lines.append(f"Runs with the same seed differed in their {what}. Seed the task with trial.seeds.{stream}.")
        elif results["pairing"][stream] == "constant":
            lines.append(f"Every seed gave the same {what}, so the intervals leave out that source of noise.")
    return lines


def measure(results: Results) -> str:
    plan = results["plan"]
    better = "higher" if plan["goal"] == "max" else "lower"
    return f"Judged on {metric_name(results)} ({better} is better) after {plan['steps']:,} steps"


def scope(results: Results) -> str:
    plan = results["plan"]
    margin = gap(results, results["margin"], "")
    if plan["margin"] is None:
        margin += (
            " (the default)" if plan["log_scale"] else f" ({100 * Criterion.of(plan).default_share:g}% of the best)"
        )
    text = f"{measure(results)}, with a margin of {margin}, from {len(results['runs']):,} runs."
    if results["target"] is None:
        return text
    return f"{text} Steps and seconds are to a validation {plan['metric']} of {number(results['target'])}."


def format1_claim(results: Results) -> str:
    """What a study in format 1 can and cannot show."""
    plan = results["plan"]
    margin = f"a margin of {gap(results, plan['margin'], '')}" if plan["margin"] else "no margin"
    if plan["searches"] > 1:
        claim = f"It made {plan['searches']} searches, so its claim covers these optimizers at this budget."
    else:
        claim = (
            "It made one search, so its claim covers these tuned settings and not the optimizers: "
            "a difference may be luck in tuning."
        )
    return f"This study is from steprule 0.1.0. {claim} {measure(results)}, with {margin}."
