"""The parts in order of value, their tasks, and each task's command. Nothing here needs torch.

A task is one process. Each backend has its own, since after an illegal address every later CUDA
call in a process fails.
"""

import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_check.workspace import ROOT, Workspace

Command = tuple[list[object], dict[str, str]]  # its words, and what it adds to the environment


class Task(NamedTuple):
    part: str
    backends: tuple[str, ...] = ()
    allowance: float = math.inf  # seconds in the default run; what it leaves goes to the next

    @property
    def name(self) -> str:
        return "-".join([self.part, *self.backends])

    @property
    def runs_alone(self) -> bool:
        """Whether it is timed, or fills the machine. The others run beside each other."""
        return self.part not in ("build", "check", "check-step", "train")

    @property
    def needs_build(self) -> bool:
        if self.part in ("build", "publish"):
            return False
        return not self.backends or not {"triton", "torch"}.issuperset(self.backends)


# With a build of up to 80 s, these allowances add up to 295 s.
FIRST = [
    Task("build"),
    Task("check", ("triton",), 120),
    Task("check", ("torch",), 120),
    Task("check-step", ("triton",), 120),
    Task("train", ("triton",), 120),
    Task("train", ("torch",), 120),
    Task("check", ("cuda",), 40),
    Task("train", ("cuda",), 40),
    Task("headline", ("default",), 45),
    Task("whole-step", ("default",), 40),
    Task("recording", ("default",), 35),
    Task("step", ("default",), 25),
    Task("headline", ("cuda",), 15),
    Task("headline", ("triton",), 15),
]
LATER = [
    Task("whole-step", ("triton",)),
    Task("sweep", ("cuda",)),
    Task("sweep", ("triton",)),
    Task("suite", allowance=240),
    Task("bench", ("default",)),
    Task("memcheck"),
    Task("kernels", ("cuda",)),
    Task("kernels", ("triton",)),
    Task("bases", ("default",)),
    Task("bases", ("cuda",)),
    Task("bases", ("triton",)),
    Task("racecheck"),
    Task("publish"),
]
PARTS = list(dict.fromkeys(task.part for task in (*FIRST, *LATER)))
# Only these hold tests that use a GPU. Others import packages that a rented machine may lack.
SUITE = ["kernels", "bases/test_methods.py", "training/test_training.py", "training/test_layers.py"]


def plan(parts: Sequence[str], workspace: Workspace) -> list[Task]:
    """Return the tasks of these parts, or of all, with a build first if one is needed."""
    tasks = [*FIRST, *LATER]
    if parts:  # only the deadline limits what is asked for by name
        named = (task for part in dict.fromkeys(parts) for task in tasks if task.part == part)
        tasks = [Task(task.part, task.backends) for task in named]
    tasks = [task for task in tasks if task.part != "build"]
    if workspace.rehearse:  # importing torch is most of a tiny task, so backends share a process
        parts_left = dict.fromkeys(task.part for task in tasks)
        tasks = [
            Task(part, tuple(b for task in tasks if task.part == part for b in task.backends))
            for part in parts_left
        ]
    if "build" in parts or (any(task.needs_build for task in tasks) and not workspace.is_built()):
        tasks.insert(0, Task("build"))
    return sorted(tasks, key=lambda task: 2 if task.runs_alone else task.needs_build)


def command(task: Task, workspace: Workspace, scratch: Path) -> Command:
    """Return how a task is run. It appends its rows to `scratch`/rows, as lines of JSON."""
    rehearse, rows = workspace.rehearse, scratch / "rows"
    if task.part == "build":
        words = _module("gpu_check.build", workspace.installed, scratch, "cpu")
        if rehearse:
            return words, {"GPM_FAST_BUILD_CUDA": "0", "GPM_FAST_CXXFLAGS": "-O0"}
        return [*words, "cuda"], {}
    if task.part == "publish":
        return _module("gpu_check.publish", workspace.out, workspace.out if rehearse else ROOT), {}
    if task.part == "suite":
        return _suite(rows, rehearse)
    if task.part in ("memcheck", "racecheck"):
        return _sanitized(task.part, rows, rehearse)
    words = _module("gpu_check.worker", task.part, rows, *task.backends)
    return words + ["--rehearse"] * rehearse, {}


def _module(*words: object) -> list[object]:
    return [sys.executable, "-m", *words]


def _pytest(rows: Path, rehearse: bool, *words: object) -> list[object]:
    plugins = ["-p", "no:cacheprovider", "-p", "gpu_check.pytest_rows", f"--rows={rows}"]
    return _module("pytest", "-q", "--tb=short", *plugins, *["--rehearse"] * rehearse, *words)


def _suite(rows: Path, rehearse: bool) -> Command:
    """The kernels' tests come first, as they say the most about a GPU."""
    first, *others = (ROOT / "tests" / name for name in SUITE)
    cases = [first, "-k", "worked_example"] if rehearse else [first, *others, "-n", 8]
    words = _pytest(rows, rehearse, *cases, "-m", "not host and not compiles and not slow")
    return words, {"GPM_FAST_FORBID_SKIPS": "1", "OMP_WAIT_POLICY": "passive"}


def _sanitized(tool: str, rows: Path, rehearse: bool) -> Command:
    shared = "(flat_buffer or ragged_sizes or writes_nothing_else) and (cuda or triton)"
    cases = f"test_cuda_kernel or test_cuda_clusters or test_triton or ({shared})"
    cases = f"({cases}) and few_rows" if rehearse else cases
    marks = "not host and not compiles"
    words = _pytest(rows, rehearse, ROOT / "tests/kernels", "-m", marks, "-k", cases)
    sanitizer: list[object] = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
    for name in kernel_names():
        sanitizer += ["--kernel-name", f"kns={name}"]
    # With torch's cache, a read past a tensor would still be inside an allocation.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "GPM_FAST_FORBID_SKIPS": "1"}
    return words if rehearse else [*sanitizer, *words], environment


def kernel_names() -> list[str]:
    """Return the names of the package's GPU kernels, so that the sanitizer leaves out torch's."""
    sources = [*ROOT.glob("csrc/cuda/*"), *ROOT.glob("gpm_fast/_backends/triton/*.py")]
    text = "".join(path.read_text(encoding="utf-8") for path in sources)
    return sorted(set(re.findall(r"\b([a-z]\w*_kernel)\(", text)))
