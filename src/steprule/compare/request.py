"""Reconciles what is asked for with what a folder holds, and does only the work that is missing."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from steprule.compare.design.criterion import Criterion
from steprule.compare.design.entrants import Entry, load_entrants
from steprule.compare.design.plan import Plan, differences
from steprule.compare.errors import StudyError
from steprule.compare.running import format1
from steprule.compare.running.folder import FORMAT, Content, StudyFolder, as_stored
from steprule.compare.running.machines import Machines
from steprule.compare.tasks import TaskSource
from steprule.extras import needs_extra


@dataclass(frozen=True)
class Request:
    """`given` has the margin and the counts that the caller gave, as against those that took their defaults."""

    plan: Plan
    given: Mapping[str, Any]
    source: TaskSource
    entries: Mapping[str, Entry]
    folder: StudyFolder

    def results(self, machines: Machines, quiet: bool) -> Content:
        stored = self.folder.stored_plan()
        self._check(stored)
        results = self.folder.results()
        if results is None or not self._is_answered_by(results):
            return self._work(stored, results is not None, machines, quiet)
        if not self.folder.report.exists():
            with needs_extra("compare"):
                from steprule.compare.reporting import page

            with self.folder.locked():
                self.folder.save_document(self.folder.report.name, page.render(results))
        return results

    def _check(self, stored: Content | None) -> None:
        if stored is None:
            return
        wanted = as_stored(self.plan.record())
        if stored["format"] == 1:
            changes = list(format1.changes(stored["plan"], wanted, self.given, self.source.built_in))
        else:
            fixed = {key: value for key, value in wanted.items() if key not in asdict(self.plan.criterion)}
            changes = list(differences(stored["plan"], fixed))
        if changes:
            raise StudyError(
                f"{self.folder.path} holds another study: {'; '.join(changes)}. Choose a new output folder."
            )

    def _is_answered_by(self, results: Content) -> bool:
        wanted = as_stored(self.plan.record())
        if results["format"] == 1:
            return format1.answers(results["plan"], wanted, self.given)
        return results["plan"] == wanted

    def _plan_of_runs(self, stored: Content | None, finished: bool) -> Plan:
        """Runs keep to the metric that the study began with. A new margin steers them only if there are more to do."""
        if stored is None or stored["format"] == 1:
            return self.plan
        began_with = Criterion.of(stored["plan"])
        grows = not finished or not self.entries.keys() <= stored["plan"]["entrants"].keys()
        if grows and began_with.measure == self.plan.criterion.measure:
            return self.plan
        return replace(self.plan, criterion=began_with)

    def _work(self, stored: Content | None, finished: bool, machines: Machines, quiet: bool) -> Content:
        # These load slowly, and a finished study needs none of them.
        with needs_extra("compare"):
            from steprule.compare.reporting import page, tables
            from steprule.compare.reporting.results import analyse
            from steprule.compare.running.pools import open_pool
            from steprule.compare.running.runner import Runner
            from steprule.compare.running.worker import Job

        plan, entrants = self._plan_of_runs(stored, finished), load_entrants(self.entries)
        with ExitStack() as stack:
            runner = Runner(plan, entrants, self.folder)
            tuners = runner.from_saved_runs()
            if tuners is None:
                job = Job(plan, self.source.load(), entrants, machines.threads, self.source.script)
                pool = stack.enter_context(open_pool(job, machines))
            stack.enter_context(self.folder.locked())
            if self.folder.stored_plan() != stored:
                raise StudyError(f"Another process has just written to {self.folder.path}. Try again.")
            # Entrants that are left out this time keep their runs, so they stay on record.
            known = stored["plan"]["entrants"] if stored is not None and stored["format"] > 1 else {}
            self.folder.save_plan(plan.record() | {"entrants": known | plan.entrants})
            if tuners is None:
                tuners = runner.finish(pool, quiet)
            results = as_stored(
                {"format": FORMAT} | analyse(self.plan, plan.criterion, entrants, tuners, runner.earlier)
            )
            documents = tables.files(results) | {self.folder.report.name: page.render(results)}
            self.folder.save_results(results, documents)
        return results
