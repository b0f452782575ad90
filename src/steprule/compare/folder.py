"""The output folder: its plan, a file for each finished run, the results and the report."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steprule.compare.errors import StudyError
from steprule.compare.plan import Plan, differences
from steprule.compare.search import Record
from steprule.extras import needs_extra

FORMAT = 1


class StudyFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.report = self.path / "report.html"
        self._plan = self.path / "plan.json"
        self._runs = self.path / "runs"
        self._results = self.path / "results.json"

    def check(self, plan: Plan) -> None:
        """Refuses a folder that holds other work. A plan with no finished run holds none."""
        if self.path.exists() and not self.path.is_dir():
            raise StudyError(f"{self.path} is a file, not a folder.")
        if not self._plan.exists():
            for path in filter(Path.exists, (self._runs, self._results, self.report)):
                raise StudyError(f"{path} exists, but not as part of a study. Choose another output folder.")
            return
        changes = list(differences(_read(self._plan)["plan"], plan.record()))
        if changes and (self._results.exists() or any(self._runs.glob("*.json"))):
            raise StudyError(f"{self.path} holds another study: {'; '.join(changes)}. Choose a new output folder.")

    def finished_results(self) -> dict[str, Any] | None:
        return _read(self._results) if self._results.exists() and self.report.exists() else None

    @contextmanager
    def writing(self, plan: Plan) -> Iterator[None]:
        with needs_extra("compare"):
            from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise StudyError(f"Another process is writing to {self.path}. Wait for it, or stop it.") from None
        with lock:
            # Again, since another writer may have come and gone.
            self.check(plan)
            _write(self._plan, {"plan": plan.record()})
            self._runs.mkdir(exist_ok=True)
            yield

    def saved_runs(self) -> dict[str, Record]:
        return {path.stem: _read(path)["run"] for path in self._runs.glob("[0-9]*.json")}

    def save_run(self, record: Record) -> None:
        _write(self._runs / f"{record['id']}.json", {"run": record})

    def save_results(self, results: dict[str, Any]) -> dict[str, Any]:
        return _write(self._results, results)

    def save_report(self, page: str) -> None:
        _replace(self.report, page)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text("utf-8-sig"))
        found = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise StudyError(f"{path} is damaged, or is not from a study ({error}). Delete it to make it again.") from None
    if found != FORMAT:
        raise StudyError(f"{path} has format {found}, and this version of steprule reads format {FORMAT}.")
    return content


def _write(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    versioned = {"format": FORMAT} | content
    _replace(path, json.dumps(versioned, allow_nan=False, default=lambda numpy_number: numpy_number.item()))
    return versioned


def _replace(path: Path, text: str) -> None:
    """A reader finds the whole file or none, whenever the writer or its disk gives out."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
