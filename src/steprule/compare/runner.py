"""Does the runs that a folder lacks, and writes its results and report."""

import sys
from typing import Any

from tqdm import tqdm

from steprule.compare import report
from steprule.compare.folder import StudyFolder
from steprule.compare.pools import open_pool
from steprule.compare.results import analyse
from steprule.compare.search import Record, Run, Schedule
from steprule.compare.worker import Job


def finish(job: Job, folder: StudyFolder, workers: int | None, scheduler: str | None, quiet: bool) -> dict[str, Any]:
    plan = job.plan
    schedule = Schedule(plan, job.entrants)
    tuning, defaults = schedule.tuning_runs(), schedule.default_runs()
    tuned = len(job.entrants) * plan.searches * plan.seeds
    total = len(tuning) + tuned + len(defaults)
    with open_pool(job, workers, scheduler) as pool, folder.writing(plan):
        records: dict[str, Record] = folder.saved_runs()
        if not quiet:
            print(
                f"{total:,} runs of {plan.steps:,} steps: {len(tuning):,} to tune, {tuned:,} on fresh seeds and "
                f"{len(defaults):,} at default settings." + (f" {len(records):,} are done." if records else ""),
                flush=True,
            )
        # A log file gets a line now and then instead of a moving bar.
        interval = 0.1 if sys.stderr.isatty() else 10
        with tqdm(
            total=total, initial=len(records), unit="run", smoothing=0, mininterval=interval, disable=quiet
        ) as bar:

            def complete(runs: list[Run]) -> None:
                for record in pool([run for run in runs if run.id not in records]):
                    folder.save_run(record)
                    records[record["id"]] = record
                    bar.update()

            complete(tuning + defaults)
            complete(schedule.tuned_runs(records))
            # A search in which every trial diverged has nothing to rerun.
            bar.total = len(records)
        results = folder.save_results(analyse(plan, job.entrants, list(records.values())))
        folder.save_report(report.render(results))
    return results
