"""The output folder: its plan, a file for each finished run, the results and the report."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steprule.compare.design.runs import Record
from steprule.compare.errors import StudyError
from steprule.extras import needs_extra

FORMAT = 2
Content = dict[str, Any]


class StudyFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.report = self.path / "report.html"
        self._plan = self.path / "plan.json"
        self._runs = self.path / "runs"
        self._results = self.path / "results.json"

    def stored_plan(self) -> Content | None:
        """With its `format`. A plan with no finished run counts for nothing, so that a repaired task may replace it."""
        if self.path.exists() and not self.path.is_dir():
            raise StudyError(f"{self.path} is a file, not a folder.")
        if not self._plan.exists():
            ours = (self._runs, self._results, self.report, self.path / "results.csv", self.path / "runs.csv")
            if taken := [path for path in ours if path.exists()]:
                raise StudyError(f"{taken[0]} exists, but not as part of a study. Choose another output folder.")
            return None
        stored = _read(self._plan, "plan")
        return stored if self._results.exists() or any(self._runs.glob("*.json")) else None

    def results(self) -> Content | None:
        return _read(self._results, "plan") if self._results.exists() else None

    def saved_runs(self) -> list[Content]:
        """Each with its `format`. A copy of a run's file under another name is no run."""
        files = {path: _read(path, "run") for path in sorted(self._runs.glob("[0-9a-f]*.json"))}
        return [content for path, content in files.items() if content["run"].get("id") == path.stem]

    def run_file(self, run_id: str) -> Path:
        return self._runs / f"{run_id}.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with needs_extra("compare"):
            from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise StudyError(f"Another process is writing to {self.path}. Wait for it, or stop it.") from None
        with lock:
            yield

    def save_plan(self, plan: Content) -> None:
        """A study in format 1 keeps its results and report, under other names."""
        if self._plan.exists() and _read(self._plan, "plan")["format"] == 1:
            for path in filter(Path.exists, (self._results, self.report)):
                path.replace(path.with_suffix(f".format1{path.suffix}"))
        _write(self._plan, {"plan": plan})
        self._runs.mkdir(exist_ok=True)

    def save_run(self, record: Record, plan_hash: str) -> None:
        _write(self.run_file(record["id"]), {"plan_hash": plan_hash, "run": record})

    def save_results(self, results: Content, documents: Mapping[str, str]) -> None:
        """results.json goes first and comes back last, so that it never stands beside documents of another answer."""
        self._results.unlink(missing_ok=True)
        for name, text in documents.items():
            self.save_document(name, text)
        _write(self._results, results)

    def save_document(self, name: str, text: str) -> None:
        _replace(self.path / name, text)


def as_stored(content: Content) -> Content:
    """As it would be read back from a file."""
    return json.loads(_text(content))


def _read(path: Path, part: str) -> Content:
    """The content of a file that must have this part."""
    damaged = StudyError(f"{path} is damaged, or is not from a study. Delete it to make it again.")
    try:
        content = json.loads(path.read_text("utf-8-sig"))
        found = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise damaged from error
    if found not in (1, FORMAT):
        raise StudyError(f"{path} has format {found}, and this version of steprule reads formats 1 to {FORMAT}.")
    if not isinstance(content.get(part), dict):
        raise damaged
    return content


def _text(content: Content) -> str:
    return json.dumps(content, allow_nan=False, default=lambda numpy_number: numpy_number.item())


def _write(path: Path, content: Content) -> None:
    _replace(path, _text({"format": FORMAT} | content))


def _replace(path: Path, text: str) -> None:
    """A reader finds the whole file or none, whenever the writer or its disk gives out."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
