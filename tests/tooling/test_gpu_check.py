"""`make gpu-check`, rehearsed without a GPU, so that no fault of its own wastes the time on one."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
import torch
from gpu_check import __main__ as command
from gpu_check import archive, benchmarks, check_step, parts, publish, pytest_rows, sweep, workspace
from gpu_check.parts import Task
from gpu_check.rows import Setting
from support import ROOT, Target, run, run_python

from gpm_fast._backends import tuned
from gpm_fast._backends.cuda import config as cuda
from gpm_fast._backends.interface import Layout, Mode, Problem
from gpm_fast._backends.triton import config as triton

pytestmark = pytest.mark.host

FIRST_PARTS = ["build", "check", "check-step", "train", "headline", "whole-step", "recording"]
RELEASED_PARTS = {"build", "suite", "memcheck", "racecheck", "sweep", "bench", "kernels", "bases"}
ROW = """echo '{"name": "case", "result": "1 ms"}' >> rows"""


@pytest.mark.compiles
def test_a_rehearsal_runs_every_part_and_publishes(tmp_path):
    out = tmp_path / "out"
    arguments = f"GPU_CHECK_ARGS=--rehearse --out {out} --work {tmp_path / 'work'} --commit abc"
    printed = run("make", "gpu-check", f"PYTHON={sys.executable}", arguments, cwd=ROOT).stdout
    records = {record["part"]: record for record in archive.records_in(out).values()}
    assert records.keys() == set(parts.PARTS) - {"publish"}
    for name, record in records.items():
        assert (record["outcome"], record["commit"]) == ("passed", "abc")
        assert record["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
        assert name == "build" or record["rows"]
    for name in ("check", "train"):
        assert {row["backend"] for row in records[name]["rows"]} == {"cuda", "triton", "torch"}
    for row in records["headline"]["rows"]:
        assert f"{min(row['peer_seconds'].values()) / row['seconds']:.2f}×" in row["result"]
        assert row["result"] in printed
    for row in records["whole-step"]["rows"]:
        assert (
            f"{row['peer_seconds']['mm+addmm_'] / row['seconds']:.2f}× the speed" in row["result"]
        )
        assert f"{row['seconds'] / row['unprotected_seconds']:.2f}× the time" in row["result"]
        assert row["backend"] == "default" or "ms fused" in row["result"]
    by_rows = [row for row in records["whole-step"]["rows"] if row["name"].endswith("-rows")]
    assert {row["backend"] for row in by_rows} == {"default", "triton"}
    for row in by_rows:
        speed_up = row["peer_seconds"]["gpm_fast.AdamW"] / row["seconds"]
        verdict = "met" if speed_up >= 1.7 else "missed"
        assert (
            f"{speed_up:.2f}× the speed of gpm_fast.AdamW (target 1.7: {verdict})" in row["result"]
        )
        assert "unprotected AdamW (target 1.0: " in row["result"]
    assert all(len(row["waits"]) <= 1 for row in records["step"]["rows"])
    assert len([path for path in out.rglob("*") if path.is_file()]) <= 8

    page = (out / "docs/gpu-results.md").read_text()
    assert "(rehearsal)" in page
    assert "tiny-llama8b-block-bf16" in page
    assert (out / "docs/gpu-results.png").stat().st_size
    settings = json.loads((out / "gpm_fast/_backends/tuned.json").read_text())
    assert settings.keys() == {"cuda sm_89", "triton sm_89"}
    rules = {re.search(r"rule=(\w*)", key)[1] for key in settings["triton sm_89"]}
    assert rules == {"", "adamw", "row_adamw"}
    staged = json.loads((tmp_path / "work/site/gpm_fast/_backends/tuned.json").read_text())
    assert all(staged[chip].items() >= own.items() for chip, own in settings.items())


class Stage:
    """Runs the command with lines of shell in place of its tasks."""

    def __init__(self, folder, monkeypatch):
        self.out, self.work, self._monkeypatch = folder / "out", folder / "work", monkeypatch
        self.scripts = {"build": f"mkdir -p {self.work}/installed"}
        monkeypatch.setattr(parts, "command", self._command)
        monkeypatch.setattr(command, "_watch_for_kill", lambda: bool)
        monkeypatch.setattr(workspace, "_output", lambda *_: "")
        monkeypatch.setattr("gpu_check.runner._POLL_SECONDS", 0.01)

    def _command(self, task, workspace, scratch):
        script = self.scripts.get(task.name, self.scripts.get(task.part, ROW))
        return ["sh", "-c", f"cd {scratch}; {script}"], {}

    def tasks(self, *tasks):
        self._monkeypatch.setattr(parts, "FIRST", list(tasks))
        self._monkeypatch.setattr(parts, "LATER", [])

    def run(self, *words):
        return command.main([*words, "--out", str(self.out), "--work", str(self.work)])

    def outcomes(self):
        return {name: record["outcome"] for name, record in archive.records_in(self.out).items()}


@pytest.fixture
def stage(tmp_path, monkeypatch):
    return Stage(tmp_path, monkeypatch)


def test_the_first_five_minutes_hold_the_facts_that_matter_most():
    assert list(dict.fromkeys(task.part for task in parts.FIRST)) == [*FIRST_PARTS, "step"]
    assert RELEASED_PARTS | {"publish"} <= set(parts.PARTS)
    build, shared = 80, [task for task in parts.FIRST[1:] if not task.runs_alone]
    beside = max(task.allowance + build * task.needs_build for task in shared)
    assert beside + sum(task.allowance for task in parts.FIRST if task.runs_alone) < 300


def test_the_steps_by_rows_are_checked_and_timed_first(monkeypatch):
    monkeypatch.setattr(check_step, "gpu_arch", lambda _: 90)
    monkeypatch.setattr(benchmarks, "attempt", lambda name, _: name)
    monkeypatch.setattr(benchmarks.gc, "collect", int)
    timed = list(benchmarks.whole_steps(Setting(None, tiny=False)))
    checked = [workload.name for workload in check_step.timed_cases(tiny=False)]
    first = [f"step-llama8b/32-{case}-rows" for case in ("bf16-k128", "fp32-k128-high")]
    assert timed[:2] == checked[:2] == first
    timed = [name.replace("/8-", "/32-") for name in timed]  # Four blocks take one's kernels.
    assert {*timed, *(name.removesuffix("-rows") for name in first)} == set(checked)


def test_the_sanitizer_is_told_of_the_kernels():
    kernels = {"project_kernel", "gram_sums_kernel", "adamw_kernel", "row_update_kernel"}
    assert kernels <= set(parts.kernel_names())


def test_only_what_needs_no_build_runs_beside_it_and_timings_run_alone(stage):
    early = stage.work / "tasks/train-triton/rows"
    stage.scripts["build"] += f"; until [ -s {early} ]; do sleep 0.01; done; touch ../built"
    stage.scripts["check-cuda"] = f"test -e ../built && sleep 0.1 && touch ../checked && {ROW}"
    stage.scripts["headline"] = "test -e ../checked && mkdir ../busy && sleep 0.1 && rmdir ../busy"
    assert stage.run("headline", "check", "train", "--deadline", "1m") == 0
    assert list(stage.outcomes())[:2] == ["build", "check-triton"]
    assert set(stage.outcomes().values()) == {"passed"}
    assert os.listdir(stage.out) == ["gpu-check.zip"]


def test_a_part_builds_on_a_fresh_machine_and_reuses_a_build_of_the_same_sources(stage, capsys):
    module = "gpm_fast/_backends/cuda/_native.so"
    stage.scripts["build"] = f"install -D /dev/null {stage.work}/installed/{module}"
    stage.scripts["bench"] = f"test -e {stage.work}/site/{module}"

    def builds(*words):
        assert stage.run(*words) == 0
        return "build: started" in capsys.readouterr().out

    assert [builds("bench"), builds("bench"), builds("bench", "build")] == [True, False, True]
    (stage.work / "installed/stamp").write_text("other sources")
    assert builds("bench")


def test_a_task_that_fails_or_hangs_keeps_its_rows_and_stops_no_other(stage, capsys):
    stage.tasks(Task("build"), Task("bench"), Task("step", allowance=0.5), Task("bases"))
    stage.scripts["build"] = "echo no nvcc; exit 1"
    stage.scripts["bench"] = f"""{ROW}; printf '{{"name' >> rows; kill -SEGV $$"""
    stage.scripts["step"] = "sleep 600"
    assert stage.run() == 1
    assert list(stage.outcomes().values()) == ["failed", "failed", "ran out of time", "passed"]
    assert archive.records_in(stage.out)["bench"]["rows"] == [{"name": "case", "result": "1 ms"}]
    assert "no nvcc" in capsys.readouterr().out
    with ZipFile(stage.out / archive.NAME) as results:
        assert "  case: 1 ms" in results.read("summary.txt").decode()
        [log] = [name for name in results.namelist() if name.endswith("/build.log")]
        assert results.read(log) == b"no nvcc\n"


def test_the_deadline_ends_the_run_and_hides_no_earlier_result(stage, capsys):
    stage.tasks(Task("step"), Task("bench"), Task("bases"))
    assert stage.run("bench") == 0
    stage.scripts["bench"] = "sleep 600"
    assert stage.run("--deadline", "1.5") == 0
    printed = capsys.readouterr().out
    assert "bench: stopped at the deadline" in printed
    assert "GPU_CHECK_ARGS='bench bases --out=" in printed
    assert stage.outcomes() == dict.fromkeys(["build", "bench", "step"], "passed")
    assert stage.run("bench", "--deadline", "0.1s") == 1  # it was asked for, and did not finish


def test_the_command_that_goes_on_keeps_the_options_when_it_is_pasted(stage, capsys, monkeypatch):
    stage.out = stage.out.with_name("Ann's $results")
    stage.scripts["build"] = "sleep 600"
    monkeypatch.setenv("PYTHON", "printf '%s\\n'")
    stage.run("bench", "--rehearse", "--commit", "abc", "--deadline", "0.05")
    pasted = capsys.readouterr().out.partition("here or elsewhere: ")[2].strip()
    monkeypatch.delenv("PYTHON")
    words = run("sh", "-c", f"{pasted} -s --no-print-directory", cwd=ROOT).stdout.splitlines()
    found = command._parse(words[2:])
    assert (found.out, found.work, found.commit) == (stage.out, stage.work, "abc")
    assert found.rehearse
    assert "bench" in found.parts


def test_the_suite_cannot_starve_the_sweep_or_what_follows():
    order = [task.part for task in parts.LATER]
    assert "sweep" not in order[order.index("suite") :]
    assert parts.LATER[order.index("suite")].allowance < 300


def test_the_suite_has_each_file_that_uses_a_gpu_and_none_that_needs_a_rare_package():
    for path in ROOT.glob("tests/*/test_*.py"):
        text, name = path.read_text(), path.relative_to(ROOT / "tests").as_posix()
        if name.startswith(tuple(parts.SUITE)):
            rare = "datasets|trl|torchao|schedulefree|bitsandbytes|peft|lightning"
            assert not re.search(rf"^(import|from) ({rare})\b", text, re.M), name
        else:
            assert not re.search(r"mark\.gpu|def test_\w+\([^)]*\btarget\b", text), name


def test_the_suite_keeps_only_the_tests_that_use_the_gpu():
    def is_kept(file="test_gram.py", marks=(), **params):
        spec, marker = SimpleNamespace(params=params), dict.fromkeys(marks, True).get
        item = SimpleNamespace(path=Path(file), callspec=spec, get_closest_marker=marker)
        return pytest_rows.uses_gpu(item)

    assert all(is_kept(target=Target(name, "cuda")) for name in ("cuda", "triton", "torch"))
    assert not any(is_kept(target=Target(name)) for name in ("cpu", "reference", "torch"))
    assert [is_kept(), is_kept(marks=["gpu"]), is_kept("test_triton.py")] == [False, True, True]


def test_the_sweep_times_the_headline_before_it_compiles_the_rest(monkeypatch):
    compiled = []
    monkeypatch.setattr(sweep, "_compile", compiled.append)
    monkeypatch.setattr(sweep, "_COMPILERS", 8)
    pool = nullcontext(SimpleNamespace(map=map))
    monkeypatch.setattr(sweep, "ProcessPoolExecutor", lambda *_: pool)
    seen = [(case, len(compiled)) for case in sweep._compiled(list(range(13)))]
    assert seen == list(enumerate([3] * 3 + [11] * 8 + [13] * 2))


def test_archives_of_several_machines_are_published_together(stage, tmp_path):
    tiling = {"name": "t", "backend": "cuda", "arch": 91, "key": "k", "tiling": [1], "seconds": 1}
    stage.scripts["sweep"] = f"echo '{json.dumps(tiling)}' >> rows"
    stage.scripts["step"] = ROW.replace('"name"', '"backend": "default", "name"')
    stage.scripts["check"] = """echo '{"name": "k50", "error": "it is wrong"}' >> rows"""
    assert stage.run("sweep", "check") == 1
    (stage.out / archive.NAME).rename(stage.out / "gpu-check-1.zip")
    stage.scripts["step"] += f"; grep -q sm_91 {stage.work}/site/gpm_fast/_backends/tuned.json"
    assert stage.run("step") == 0
    publish.publish(stage.out, tmp_path)
    page = (tmp_path / "docs/gpu-results.md").read_text()
    assert page.index("check-cuda, k50: FAILED: it is wrong") < page.index(
        "| case | default | 1 ms"
    )
    tilings = json.loads((tmp_path / "gpm_fast/_backends/tuned.json").read_text())
    assert tilings == {"cuda sm_91": {"k": [1]}}


def test_without_a_gpu_it_stops_at_once(stage):
    stage.scripts |= {"build": "sleep 600", "check": f"exit {workspace.NO_GPU}"}
    with pytest.raises(SystemExit, match="finds no GPU"):
        stage.run()
    assert "headline-default" not in stage.outcomes()


@pytest.mark.slow
@pytest.mark.parametrize("part", ["step", "suite"])
def test_a_real_task_says_so_when_it_finds_no_gpu(tmp_path, part):
    place = workspace.Workspace(tmp_path, tmp_path, rehearse=False)
    (_, *words), _ = parts.command(Task(part, ("default",)), place, tmp_path)
    done = run_python(*words, cwd=ROOT / "bench", check=False, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == workspace.NO_GPU, done.stderr


def test_bad_input_is_refused_before_anything_runs(stage, capsys):
    for words, cause in [("bnech", "no part is named 'bnech'"), ("--deadline=0", "above zero")]:
        with pytest.raises(SystemExit):
            stage.run(words)
        assert cause in capsys.readouterr().err
    assert not stage.out.exists()
    assert stage.run("build") == 0
    with pytest.raises(SystemExit, match="holds the results of a GPU"):
        stage.run("--rehearse")
    (stage.out / archive.NAME).write_text("cut off")
    with pytest.raises(SystemExit, match=r"gpu-check\.zip is damaged"):
        stage.run()


# Its one task leaves a process behind that ignores SIGTERM, has its own session, and is an orphan.
WITH_A_DAEMON = """
import json, os, sys
from gpu_check import __main__, parts, workspace
daemon = 'trap "" TERM; echo $$ > daemon; exec sleep 600'
script = f"cd $0; (setsid sh -c '{daemon}' &); until [ -s daemon ]; do sleep 0.01; done; "
row = json.dumps({"name": f"%s %s %s {os.getpid()}"})
script += f"(printf '{row}' $(cat daemon) $$ $PPID; echo) >> rows; exec sleep 600"
parts.command = lambda task, workspace, scratch: (["sh", "-c", script, scratch], {})
workspace._output = lambda *_: ""
sys.exit(__main__.main(sys.argv[3:]))
"""


def wait_for(condition):
    end = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("victim", ["make", "python", "group"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_nothing_outlives_a_command_that_is_killed(stage, tmp_path, victim, number):
    def rows():
        return archive.records_in(stage.out).get("build", {}).get("rows", [])

    (tmp_path / "main.py").write_text(WITH_A_DAEMON)
    words = [f"PYTHON={sys.executable} {tmp_path / 'main.py'}"]
    words += [f"GPU_CHECK_ARGS=build --out {stage.out} --work {stage.work} --deadline 3m"]
    with subprocess.Popen(["make", "gpu-check", *words], cwd=ROOT, start_new_session=True) as make:
        wait_for(lambda: rows() or make.poll() is not None)
        [row] = rows()
        pids = [int(word) for word in row["name"].split()]
        assert all(map(is_alive, pids))
        with pytest.raises(SystemExit, match="another gpu-check is using"):
            stage.run()
        os.kill({"make": make.pid, "python": pids[-1], "group": -make.pid}[victim], number)
        wait_for(lambda: not any(map(is_alive, pids)))
    assert make.returncode
    record = archive.records_in(stage.out)["build"]
    assert (record["outcome"], record["rows"]) == ("killed", [row])


def test_the_fastest_measured_tiling_becomes_that_chips_default(tmp_path, monkeypatch):
    problem = Problem(Layout(64, 64, 64, False), torch.bfloat16, True, 50, Mode.REMOVE)
    rules = {
        "cuda": (lambda arch: cuda.choose_config(problem, 232_448, arch), [32, 2]),
        "triton": (
            lambda arch: triton.choose_config(50, problem.dtype, False, True, arch),
            [1] * 4,
        ),
    }
    for backend, (rule, fast) in rules.items():
        row = {
            "backend": backend,
            "arch": 91,
            "key": rule(91).tuning_key,
            "tiling": [0] * len(fast),
        }
        rows = [
            row | {"seconds": 1, "tiling": fast, "is_default": True},
            row | {"seconds": 0.99},
            row | {"seconds": 2},
            row | {"error": "wrong"},
        ]
        workspace.write_tilings(rows, tmp_path)
        settings = json.loads((tmp_path / "_backends/tuned.json").read_text())
        monkeypatch.setattr(tuned, "_settings", settings.copy)
        assert list(rule(91).tiling) == fast != list(rule(80).tiling)
