"""Records as lines of text, for the terminal and the archive.

A record holds a task's outcome and its rows. A row has a `name`. It has an `error` if it failed,
and a `result`, one line for people, if it is worth showing.
"""

from collections.abc import Iterable, Iterator
from typing import Any

Record = dict[str, Any]
Row = dict[str, Any]

PASSED, FAILED = FINISHED = ("passed", "failed")
OUT_OF_TIME = "ran out of time"  # its own allowance, which a sound task stays within
AT_DEADLINE = "stopped at the deadline"
KILLED = "killed"

_MOST_ERRORS = 5


def summarize(records: Iterable[Record]) -> Iterator[str]:
    machine = None
    for record in records:
        if machine != (machine := describe_machine(record)):
            yield machine
        yield describe_outcome(record)
        errors = [row for row in record["rows"] if "error" in row]
        results = [row for row in record["rows"] if "result" in row and "error" not in row]
        yield from (f"  {describe_row(row)}" for row in (*errors[:_MOST_ERRORS], *results))


def describe_machine(record: Record) -> str:
    versions = ", ".join(f"{what} {version}" for what, version in record["versions"].items())
    hardware = record["hardware"] + " (rehearsal)" * record["rehearsal"]
    return f"{hardware}; {versions}; commit {record['commit']}"


def describe_outcome(record: Record) -> str:
    return f"{record['task']}: {record['outcome']} after {record['seconds']} s{tally(record)}"


def tally(record: Record) -> str:
    rows = record["rows"]
    return f", {sum('error' not in row for row in rows)} of {len(rows)} rows sound" if rows else ""


def describe_row(row: Row) -> str:
    text = f"FAILED: {row['error'].splitlines()[0][:200]}" if "error" in row else row["result"]
    return f"{row['name']}: {text}"
