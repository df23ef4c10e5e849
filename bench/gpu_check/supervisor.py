"""Runs a command so that neither it nor any descendant outlives the process that asked for it.

A process that gets SIGKILL cannot clean up, but its pipes close. So each command has a supervisor,
in a session of its own, which waits for a pipe to close and then kills all that is left.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_NOT_FOUND = 127
_POLL_SECONDS = 0.05
_LONGEST_STOP = 5  # seconds; a process inside a hung driver call can take much longer to die


class Supervised:
    """A running command. `options` are those of `subprocess.Popen`."""

    def __init__(self, words: Sequence[object], **options: Any) -> None:
        command = [sys.executable, "-I", "-S", __file__, *map(str, words)]
        self._supervisor = subprocess.Popen(
            command, stdin=subprocess.PIPE, start_new_session=True, **options
        )

    def poll(self) -> int | None:
        """Return the exit status once the command and all its descendants have ended."""
        return self._supervisor.poll()

    def stop(self) -> None:
        assert self._supervisor.stdin
        self._supervisor.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_LONGEST_STOP)


def supervise(words: Sequence[str]) -> int:
    if sys.platform == "linux":  # orphans now come here, also those that began their own session
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        child = subprocess.Popen(words, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"{words[0]} did not start: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND
    while child.poll() is None and not signals:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            break
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    _kill_children()
    status = -signal.SIGKILL if child.returncode is None else child.returncode
    return status if status >= 0 else 128 - status


def _kill_children() -> None:
    """Kill generation after generation, as each death hands its children to this process."""
    while True:
        for pid in _children():
            os.kill(pid, signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has ended meanwhile
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.name))
    return found


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
