"""Runs tasks until the deadline, and puts each row into the archive as it comes."""

import json
import math
import shutil
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from gpu_check import parts
from gpu_check.archive import Archive, records_in
from gpu_check.parts import Task
from gpu_check.summary import (
    AT_DEADLINE,
    FAILED,
    KILLED,
    OUT_OF_TIME,
    PASSED,
    Record,
    describe_outcome,
    describe_row,
)
from gpu_check.supervisor import Supervised
from gpu_check.workspace import NO_GPU, ROOT, Workspace

_POLL_SECONDS = 0.1
_LOG_SECONDS = 5  # between two copies of a log whose task writes no rows
_SHOWN_LINES = 20


class RunningTask:
    def __init__(self, task: Task, workspace: Workspace, record: Record, due: float) -> None:
        self.task, self.record, self.due = task, record, due
        self.saved_at = -math.inf
        self._scratch = scratch = workspace.folder / "tasks" / task.name
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        (scratch / "rows").touch()
        words, added = parts.command(task, workspace, scratch)
        with (scratch / "log").open("wb") as log:
            environment = workspace.environment(scratch) | added
            options = {"cwd": ROOT / "bench", "env": environment, "stdout": log, "stderr": log}
            self.process = Supervised(words, **options)

    def take_new_rows(self) -> list[Record]:
        """Add the rows that have come to the record. A line without its end is not one yet."""
        lines = (self._scratch / "rows").read_bytes().split(b"\n")[:-1]
        new = [json.loads(line) for line in lines[len(self.record["rows"]) :]]
        self.record["rows"] += new
        return new

    def log(self) -> bytes:
        return (self._scratch / "log").read_bytes()


class Runner:
    """One command's run. `deadline` is in seconds from now, and `is_killed` is asked often."""

    def __init__(
        self, workspace: Workspace, deadline: float, is_killed: Callable[[], bool] = lambda: False
    ) -> None:
        self.records: list[Record] = []
        self.pending: list[Task] = []
        self.lacks_gpu = False
        self._workspace, self._deadline, self._is_killed = workspace, deadline, is_killed
        self._began = time.monotonic()
        self._command = datetime.now(UTC).strftime("%Y-%m-%dT%H.%M.%S.%f")
        self._archive = Archive(workspace.out)
        self._running: list[RunningTask] = []
        self._last_due = 0.0

    def run(self, tasks: Sequence[Task]) -> None:
        workspace, self.pending = self._workspace, list(tasks)
        workspace.stage()
        workspace.take_tilings(records_in(workspace.out).values())
        if workspace.is_built() and all(task.part != "build" for task in tasks):
            workspace.take_build(is_complete=True)
        outcome = KILLED
        try:
            while (self.pending or self._running) and not (self._is_killed() or self.lacks_gpu):
                if self._now() >= self._deadline:
                    outcome = AT_DEADLINE
                    break
                while self.pending and self._may_start(self.pending[0]):
                    self._start(self.pending.pop(0))
                time.sleep(_POLL_SECONDS)
                for running in list(self._running):
                    self._follow(running)
        finally:
            for running in list(self._running):
                self._end(running, outcome)

    def _now(self) -> float:
        return time.monotonic() - self._began

    def _may_start(self, task: Task) -> bool:
        others = [running.task for running in self._running]
        if others and any(one.runs_alone for one in (task, *others)):
            return False
        return not (task.needs_build and any(other.part == "build" for other in others))

    def _start(self, task: Task) -> None:
        now = self._now()
        due = (max(now, self._last_due) if task.runs_alone else now) + task.allowance
        if due < math.inf:
            self._last_due = max(self._last_due, due)
        record = {"command": self._command, "task": task.name, "part": task.part}
        # The outcome stays as it is here only if this process gets SIGKILL.
        progress = {"outcome": KILLED, "began": round(now, 3), "seconds": 0, "rows": []}
        self.records.append(record | self._workspace.provenance | progress)
        self._running.append(RunningTask(task, self._workspace, self.records[-1], due))
        self._say(f"{task.name}: started")

    def _follow(self, running: RunningTask) -> None:
        status = running.process.poll()
        if status is not None:
            self.lacks_gpu |= status == NO_GPU
            self._end(running, FAILED if status else PASSED)
        elif self._now() >= running.due:
            self._end(running, OUT_OF_TIME)
        else:
            self._save(running, even_without_rows=self._now() > running.saved_at + _LOG_SECONDS)

    def _end(self, running: RunningTask, outcome: str) -> None:
        running.process.stop()
        self._running.remove(running)
        running.record["outcome"] = outcome
        self._save(running, even_without_rows=True)
        if running.task.part == "build" and outcome in (PASSED, FAILED):
            self._workspace.take_build(is_complete=outcome == PASSED)
        if running.task.part == "sweep":
            self._workspace.take_tilings(records_in(self._workspace.out).values())
        self._say(describe_outcome(running.record))
        if outcome in (FAILED, OUT_OF_TIME) or running.task.part == "publish":
            for line in running.log().decode(errors="replace").splitlines()[-_SHOWN_LINES:]:
                self._say(f"  {line[:200]}")

    def _save(self, running: RunningTask, even_without_rows: bool) -> None:
        rows, record = running.take_new_rows(), running.record
        if not rows and not even_without_rows:
            return
        running.saved_at = self._now()
        record["seconds"] = round(running.saved_at - record["began"])
        if running.task.part != "publish":  # it only reads the archive
            self._archive.add(record, running.log())
        for row in rows:
            if "result" in row or "error" in row:
                self._say(f"{running.task.name}: {describe_row(row)}")

    def _say(self, text: str) -> None:
        minutes, seconds = divmod(int(self._now()), 60)
        print(f"[{minutes}:{seconds:02}] {text}", flush=True)
