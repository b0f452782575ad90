"""The results in plain words, for the terminal and the report alike."""

import math
from typing import Any

from steprule.compare.plan import MAX_NEEDED

Results = dict[str, Any]
_RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    "equivalent": "is equivalent to",
    "undecided": "is undecided against",
}
_STREAMS = {"weights": "initial weights", "batches": "batch order"}


def number(value: float) -> str:
    return f"{value:.4g}"


def gap(results: Results, value: float) -> str:
    """A difference, as a percentage if the metric is on a log scale."""
    return f"{100 * value:+.3g}%" if results["plan"]["log_scale"] else f"{value:+.3g}"


def metric_name(results: Results) -> str:
    split = "test" if results["scored_on"].startswith("test_") else "validation"
    return f"{split} {results['plan']['metric']}"


def unit(results: Results) -> str:
    return "searches" if results["plan"]["searches"] > 1 else "seeds"


def settings(values: dict[str, float]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in values.items())


def divergences(results: Results) -> list[str]:
    """These come ahead of any verdict, because no test on a few seeds can weigh them."""
    lines = []
    for entrant in results["entrants"]:
        name, tuned = entrant["name"], entrant["tuned"]
        if tuned["diverged"]:
            lines.append(f"{name} diverged on {tuned['diverged']} of {tuned['runs']} fresh seeds")
        elif tuned["mean"] is None:
            tuning = entrant["tuning"]
            lines.append(f"{name} diverged on {tuning['diverged']} of {tuning['runs']} tuning trials, a whole search")
    return [f"{line}, and is not recommended." for line in lines]


def headline(results: Results) -> str:
    stable = [entrant["name"] for entrant in results["entrants"] if entrant["tuned"]["mean"] is not None]
    if len(stable) < 2:
        return f"Only {stable[0]} finished every run." if stable else "Every optimizer diverged."
    pairs = [pair for pair in results["comparisons"] if {pair["first"], pair["second"]} <= set(stable)]
    # Entrants are ranked by their mean, so in a pair only the second can have lost.
    beaten = {pair["second"] for pair in pairs if pair["verdict"] == "better"}
    leaders = [name for name in stable if name not in beaten]
    if all(pair["verdict"] == "better" for pair in pairs if pair["first"] == stable[0]):
        return f"{stable[0]} is the best."
    if all(pair["verdict"] == "equivalent" for pair in pairs):
        return f"{_listed(stable)} are equivalent."
    if not beaten:
        return "No optimizer was shown to be better than another."
    return f"No single winner. Nothing beat {_listed(leaders, 'or')}."


def interval(results: Results, pair: dict[str, Any]) -> str:
    if pair["mean"] is None:
        return pair["reason"]
    return f"{gap(results, pair['mean'])} [{gap(results, pair['low'])}, {gap(results, pair['high'])}]"


def needed(results: Results, *pairs: dict[str, Any]) -> str:
    """How many seeds or searches would decide the undecided among these pairs."""
    open_pairs = [pair for pair in pairs if pair["verdict"] == "undecided" and pair["mean"] is not None]
    counts = sorted({pair["needed"] or math.inf for pair in open_pairs})
    if not counts:
        return ""
    least, most = (f"over {MAX_NEEDED:,}" if count == math.inf else str(count) for count in (counts[0], counts[-1]))
    amount = f"{least} to {most}" if least != most else most if counts[0] == math.inf else f"about {most}"
    return f"{amount} {unit(results)}"


def verdicts(results: Results) -> list[str]:
    """A sentence for each pair or, where that would be too many to read, for each entrant and kind of verdict."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    few = len(results["entrants"]) <= 3
    for pair in results["comparisons"]:
        groups.setdefault((pair["first"], pair["second"] if few else pair["verdict"], pair["reason"]), []).append(pair)
    lines = []
    for pairs in groups.values():
        pair, more = pairs[0], needed(results, *pairs)
        line = f"{pair['first']} {_RELATIONS[pair['verdict']]} {_listed([other['second'] for other in pairs])}"
        if len(pairs) == 1 or pair["reason"]:
            line += f": {interval(results, pair)}"
        lines.append(f"{line}; {more} would decide." if more else f"{line}.")
    return lines


def scope(results: Results) -> str:
    plan = results["plan"]
    trials = results["entrants"][0]["tuning"]["runs"] // plan["searches"]
    measure = f"Judged on {metric_name(results)} ({'higher' if plan['goal'] == 'max' else 'lower'} is better)"
    margin = f"a margin of {gap(results, plan['margin'])[1:]}" if plan["margin"] else "no margin for equivalence"
    if plan["searches"] == 1:
        claim = (
            f"One search of {trials} trials each and {plan['seeds']} fresh seeds: the claim covers these tuned settings"
        )
    else:
        claim = f"{plan['searches']} searches of {trials} trials each: the claim covers these optimizers at this budget"
    return f"{measure} after {plan['steps']:,} steps, with {margin}. {claim}."


def cautions(results: Results) -> list[str]:
    lines = [
        f"{entrant['name']}'s best {_listed(entrant['at_edge'])} lies in the outer 10% of its range. "
        "A wider range may do better."
        for entrant in results["entrants"]
        if entrant["at_edge"]
    ]
    for stream, what in _STREAMS.items():
        if results["pairing"][stream] == "broken":
            lines.append(f"Runs with the same seed differed in their {what}. Seed the task with trial.seeds.{stream}.")
        elif results["pairing"][stream] == "constant":
            lines.append(f"Every seed gave the same {what}, so the intervals leave out that source of noise.")
    if results["plan"]["weight_decay"] and any(entrant["convention"] is None for entrant in results["entrants"]):
        lines.append("A third-party optimizer applies weight decay in its own form, which may not be the study's.")
    return lines


def summary(results: Results) -> str:
    """The text that ends a study."""
    width = max(len(entrant["name"]) for entrant in results["entrants"])
    table = [f"{'':{width}}  {metric_name(results)}: tuned, then at defaults"] + [
        f"{entrant['name']:{width}}  {score(entrant['tuned']):20}  {score(entrant['defaults']):20}  "
        + (settings(entrant["chosen"][0]) if len(entrant["chosen"]) == 1 else "")
        for entrant in results["entrants"]
    ]
    blocks = [
        table,
        [*divergences(results), headline(results), *verdicts(results)],
        [scope(results), *cautions(results)],
    ]
    return "\n\n".join("\n".join(map(str.rstrip, block)) for block in blocks)


def score(phase: dict[str, Any]) -> str:
    """The mean and standard deviation over fresh seeds."""
    if phase["diverged"]:
        return f"diverged on {phase['diverged']} of {phase['runs']}"
    return "none" if phase["mean"] is None else f"{number(phase['mean'])} ± {phase['spread']:.2g}"


def _listed(names: list[str], joiner: str = "and") -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {joiner} {names[-1]}"
