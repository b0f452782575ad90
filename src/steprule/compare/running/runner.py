"""Does the runs that a folder lacks."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

from steprule.compare.design.entrants import Entrant
from steprule.compare.design.plan import Plan
from steprule.compare.design.race import CarryOut, race
from steprule.compare.design.runs import Record, Run
from steprule.compare.design.tuner import Tuner
from steprule.compare.errors import StudyError
from steprule.compare.running import format1
from steprule.compare.running.folder import StudyFolder
from steprule.compare.running.pools import Pool


class _RunMissing(Exception):
    pass


class Runner:
    """Follows the protocol from its start, and answers each run from the folder if it can."""

    def __init__(self, plan: Plan, entrants: Mapping[str, Entrant], folder: StudyFolder) -> None:
        self._plan, self._folder = plan, folder
        self._spaces = {name: entrant.search_space(plan) for name, entrant in entrants.items()}
        self._saved: dict[str, Record] = {}
        self.earlier: list[Record] = []
        for content in folder.saved_runs():
            record = content["run"]
            if content["format"] == 1 and record["entrant"] in entrants:
                plan.criterion.loss(record)  # raises if it lacks the metric
                self.earlier.append(format1.as_tuning_data(record))
            elif content["format"] > 1:
                if content.get("plan_hash") != plan.hash:
                    raise StudyError(f"{folder.run_file(record['id'])} is from another study. Delete it to go on.")
                self._saved[record["id"]] = record

    def from_saved_runs(self) -> dict[str, Tuner] | None:
        """None if a run is missing."""

        def look_up(runs: list[Run]) -> list[Record]:
            if any(run.id not in self._saved for run in runs):
                raise _RunMissing
            return [self._saved[run.id] for run in runs]

        try:
            return self._race(look_up)
        except _RunMissing:
            return None

    def finish(self, pool: Pool, quiet: bool) -> dict[str, Tuner]:
        with self._progress(quiet) as bar:

            def carry_out(runs: list[Run]) -> list[Record]:
                missing = [run for run in runs if run.id not in self._saved]
                stage = f"round {runs[0].round} of up to {self._plan.rounds}" if runs[0].round else "locating"
                bar.set_description(f"{stage}, {len({run.entrant for run in runs})} running", refresh=False)
                for record in pool(missing) if missing else []:
                    self._folder.save_run(record, self._plan.hash)
                    self._saved[record["id"]] = record
                    bar.total = max(bar.total, bar.n + 1)
                    bar.update()
                return [self._saved[run.id] for run in runs]

            tuners = self._race(carry_out)
            bar.total = bar.n
        return tuners

    def _race(self, carry_out: CarryOut) -> dict[str, Tuner]:
        plan = self._plan
        tuners = {
            name: Tuner(name, space, plan.criterion, plan.seed, [run for run in self.earlier if run["entrant"] == name])
            for name, space in self._spaces.items()
        }
        race(tuners, plan.criterion, plan.trials_each, plan.rounds, carry_out)
        return tuners

    @contextmanager
    def _progress(self, quiet: bool) -> Iterator[tqdm]:
        plan = self._plan
        # The first rates, the defaults, two more runs for each setting, and three a round.
        most = sum(plan.trials_each + 1 + 2 * len(space.ranges) + 3 * plan.rounds for space in self._spaces.values())
        done = sum(record["entrant"] in self._spaces for record in self._saved.values())
        if not quiet:
            notice = f"About {most:,} runs of {plan.steps:,} steps, or fewer if the answer is clear."
            print(notice + (f" {done:,} are done." if done else ""), file=sys.stderr, flush=True)
        # A log file gets a line now and then instead of a moving bar.
        interval = 0.1 if sys.stderr.isatty() else 10
        with tqdm(total=most, initial=done, unit="run", smoothing=0, mininterval=interval, disable=quiet) as bar:
            yield bar
