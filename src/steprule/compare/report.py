"""report.html: one page that needs no network, no script and no other file."""

import jinja2
import matplotlib.style

from steprule.compare import charts, wording

MAX_DIVERGED_LISTED = 200


def render(results: wording.Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("steprule.compare", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    first_entrants_runs = [run for run in results["runs"] if run["entrant"] == results["entrants"][0]["name"]]
    with matplotlib.style.context(["default", charts.STYLE]):
        return environment.get_template("report.html.jinja").render(
            results=results,
            plan=results["plan"],
            entrants=results["entrants"],
            words=wording,
            charts=charts.Charts(results),
            columns={"step": charts.STEPS, "time": charts.SECONDS},
            colours=charts.VERDICT_COLOURS,
            metrics=sorted({name for entrant in results["entrants"] for name in entrant["tuned"]["metrics"]}),
            diverged=[run for run in results["runs"] if run["diverged"]],
            diverged_limit=MAX_DIVERGED_LISTED,
            seeds=sorted(
                {
                    ("tuning" if run["phase"] == "tuning" else "verdict", run["search"] + 1, *run["seeds"].values())
                    for run in first_entrants_runs
                }
            ),
        )
