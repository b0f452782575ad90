"""report.html: one page that needs no network, no script and no other file."""

import jinja2
import matplotlib.style

from steprule.compare.reporting import charts, tables, wording

MAX_DIVERGED_LISTED = 200


def render(results: wording.Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("steprule.compare.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"words": wording, "tables": tables, "colours": charts.COLOURS}
    environment.globals |= {"results": results, "plan": results["plan"], "entrants": results["entrants"]}
    if results["format"] == 1:
        return environment.get_template("format1.html.jinja").render()
    with matplotlib.style.context(["default", charts.STYLE]):
        return environment.get_template("report.html.jinja").render(
            charts=charts.Charts(results),
            columns={"step": charts.STEPS, "time": charts.SECONDS},
            metrics=sorted({name for entrant in results["entrants"] for name in entrant["metrics"]}),
            diverged=[run for run in results["runs"] if run["diverged"]],
            diverged_limit=MAX_DIVERGED_LISTED,
            seeds=sorted({(run["round"], *run["seeds"].values()) for run in results["runs"]}),
        )
