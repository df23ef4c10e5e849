"""`make gpu-check`, rehearsed without a GPU, so that no typo wastes the time on one."""

import json
import sys

import pytest
import torch
from gpu_check import parts, sweep
from support import ROOT, run

from gpm_fast._backends import tuned
from gpm_fast._backends.cuda import config as cuda
from gpm_fast._backends.interface import Layout, Mode, Problem
from gpm_fast._backends.triton import config as triton

pytestmark = pytest.mark.host


@pytest.mark.compiles
def test_a_rehearsal_runs_every_part_and_publishes(tmp_path):
    arguments = f"GPU_CHECK_ARGS=--rehearse --out {tmp_path}"
    run("make", "gpu-check", f"PYTHON={sys.executable}", arguments, cwd=ROOT)
    records = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert records.keys() == parts.PARTS.keys() - {"publish"}
    for name, record in records.items():
        assert record["outcome"] == "passed"
        assert record["versions"]["torch"] == torch.__version__
        assert record["commit"]
        assert name == "build" or record.get("tests") or record["rows"]
    page = (tmp_path / "docs/gpu-results.md").read_text()
    assert "(rehearsal)" in page
    assert "tiny-llama8b-bf16-k50" in page
    assert (tmp_path / "docs/gpu-results.png").stat().st_size
    best = min(records["sweep"]["rows"], key=lambda row: row["seconds"])
    settings = json.loads((tmp_path / "gpm_fast/_backends/tuned.json").read_text())
    assert settings == {"triton sm_0": {best["key"]: best["tiling"]}}


@pytest.mark.parametrize(
    ("program", "outcome"), [("raise SystemExit(1)", "failed"), ("input()", "ran out of time")]
)
def test_a_part_that_fails_or_hangs_keeps_its_rows(tmp_path, monkeypatch, program, outcome):
    def part(setting, details):
        details.write_text('{"seconds": 1.0}\n')
        return [sys.executable, "-c", f"input = __import__('signal').pause; {program}"], {}

    monkeypatch.setitem(parts.PARTS, "sweep", part)
    monkeypatch.setattr(parts, "LIMIT_SECONDS", 30 if outcome == "failed" else 0.2)
    setting = parts.Setting(tmp_path, "newer", rehearse=True)
    assert not parts.run_part("sweep", setting)
    assert not (tmp_path / "sweep.json").exists()  # nothing was built
    (setting.site / "gpm_fast").mkdir(parents=True)
    (setting.site / "commit").write_text("built")
    assert not parts.run_part("sweep", setting)
    record = json.loads((tmp_path / "sweep.json").read_text())
    assert record["commit"] == "built"
    assert (record["outcome"], record["rows"]) == (outcome, [{"seconds": 1.0}])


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
            row | {"seconds": 1, "tiling": fast},
            row | {"seconds": 2},
            row | {"error": "wrong"},
        ]
        sweep.write_settings(rows, tmp_path)
        settings = json.loads((tmp_path / "_backends/tuned.json").read_text())
        monkeypatch.setattr(tuned, "_settings", settings.copy)
        assert list(rule(91).tiling) == fast != list(rule(80).tiling)
