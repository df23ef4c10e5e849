"""Proves and times the GPU kernels, in order of value, and keeps all results in one archive."""

import fcntl
import os
import shlex
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from gpu_check.archive import NAME, records_in
from gpu_check.parts import PARTS, plan
from gpu_check.runner import Runner
from gpu_check.summary import AT_DEADLINE, FINISHED, PASSED, summarize
from gpu_check.workspace import ROOT, Workspace

_DEADLINE = 570  # it ends before a limit of ten minutes on a command
_PARTS_HELP = """\
parts, of which those down to `step` take an estimated five minutes:
  build                  installs the package into --work, which later commands reuse
  check, check-step      compare each backend and the fused step with the fp64 reference
  train                  trains the demo's transformer through each backend
  headline, whole-step,  time blocks of Llama-3-8B beside their peers
    recording, step
  sweep                  checks and times each tiling; later parts use the fastest
  suite                  runs the quick tests that use the device
  bench, kernels, bases  time whole models by the default and by each backend, and the bases
  memcheck, racecheck    run the kernels' tests under compute-sanitizer
  publish                writes the page of results and the best tilings; it needs no GPU"""


def main(words: list[str] | None = None) -> int:
    is_killed = _watch_for_kill()
    arguments = _parse(words)
    out = (arguments.out or ROOT / "bench/results/gpu").resolve()
    work = arguments.work or ROOT / "build" / ("gpu-check" + "-rehearsal" * arguments.rehearse)
    workspace = Workspace(work.resolve(), out, arguments.rehearse, arguments.commit)
    with ExitStack() as stack:
        try:
            _claim(workspace, stack)
            runner = Runner(workspace, arguments.deadline or _DEADLINE, is_killed)
        except (OSError, ValueError) as error:
            sys.exit(f"gpu-check: {error}")
        runner.run(plan(arguments.parts, workspace))
    if runner.lacks_gpu:
        sys.exit(f"gpu-check: {sys.executable}'s torch finds no GPU; --rehearse needs none")
    print("", *summarize(runner.records), f"The results are in {out / NAME}", sep="\n")
    cut = [record["part"] for record in runner.records if record["outcome"] not in FINISHED]
    if left := dict.fromkeys([*cut, *(task.part for task in runner.pending)]):
        print(f"To go on, here or elsewhere: {_next_command(left, arguments)}")
    if is_killed() or (left and arguments.parts):
        return 1
    # The default run is meant to outlast its deadline, but not to reach it with nothing to show.
    rows = [row for record in runner.records for row in record["rows"]]
    is_sound = all(record["outcome"] in (PASSED, AT_DEADLINE) for record in runner.records)
    return int(not is_sound or any("error" in row for row in rows) or bool(left and not rows))


def _next_command(parts: Iterable[str], arguments: Namespace) -> str:
    """Return the command that runs `parts` with this one's folders, commit and Python."""
    words = [*parts, *["--rehearse"] * arguments.rehearse]
    for name in ("out", "work", "commit"):
        if value := getattr(arguments, name):
            words.append(f"--{name}={value.resolve() if isinstance(value, Path) else value}")
    # make exports the variables of its command line, and expands each $ in them.
    variables = {"PYTHON": os.environ.get("PYTHON"), "GPU_CHECK_ARGS": shlex.join(words)}
    given = (f"{name}={shlex.quote(v.replace('$', '$$'))}" for name, v in variables.items() if v)
    return " ".join(["make gpu-check", *given])


def _parse(words: list[str] | None) -> Namespace:
    parser = ArgumentParser(prog="gpu-check", description=__doc__, allow_abbrev=False)
    parser.epilog, parser.formatter_class = _PARTS_HELP, RawDescriptionHelpFormatter
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all")
    add("--deadline", type=_seconds, help=f"in seconds, or as in 25m; default: {_DEADLINE}")
    add("--out", type=Path, help="the folder for the archive; default: bench/results/gpu")
    add("--work", type=Path, help="the folder for the build; default: build/gpu-check")
    add("--commit", help="for a copy of the tree that has no git history")
    add("--rehearse", action="store_true", help="tiny sizes on a simulated GPU; it needs --out")
    arguments = parser.parse_intermixed_args(words)
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    if arguments.rehearse and not arguments.out:
        parser.error("--rehearse needs --out, so that its results cannot pass for a GPU's")
    if arguments.rehearse and not arguments.deadline:
        arguments.deadline = float("inf")
    return arguments


def _seconds(text: str) -> float:
    number, unit = (text[:-1], text[-1]) if text.endswith(("s", "m")) else (text, "s")
    if not number.replace(".", "", 1).isdecimal() or not float(number):
        raise ArgumentTypeError(f"{text!r} is not a time above zero, such as 540 or 9m")
    return float(number) * (60 if unit == "m" else 1)


def _claim(workspace: Workspace, stack: ExitStack) -> None:
    """Lock both folders until `stack` closes, and refuse to mix a rehearsal with real results."""
    if any(r["rehearsal"] != workspace.rehearse for r in records_in(workspace.out).values()):
        held = "a GPU" if workspace.rehearse else "a rehearsal"
        raise ValueError(f"{workspace.out} holds the results of {held}; name another --out")
    for folder in {workspace.out, workspace.folder}:
        folder.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another gpu-check is using {folder}") from None
        except OSError:  # some network file systems cannot lock a folder
            continue


def _watch_for_kill() -> Callable[[], bool]:
    """Return a test of whether a signal has come, or make has died without passing one on."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: signals.append(number))
    make = int(os.environ.pop("GPU_CHECK_MAKE", 0))
    parent = os.getppid()
    return lambda: bool(signals) or bool(make and (os.getppid() != parent or not _exists(make)))


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
