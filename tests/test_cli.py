"""The command line, and the benchmark behind it."""

import json
import re

import pytest
import torch
from support import ROOT, assert_projected, run_python

from gpm_fast._bench import bases, workloads
from gpm_fast._bench.contenders import Arena
from gpm_fast._cli.main import main

CPU = torch.device("cpu")


@pytest.mark.host
def test_the_demo_keeps_the_waves_that_plain_training_loses(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    plain, protected = map(float, re.search(r"at (\S+)% plainly, and at (\S+)%", out).groups())
    assert plain < 50 < 85 < protected
    assert out.count("after wave 4") == 2
    assert "capacity used" in out
    assert "Backend: cpu (fused C++" in out


@pytest.mark.host
def test_info_explains_each_missing_backend():
    out = run_python("-m", "gpm_fast", "info").stdout
    assert re.search(r"cpu +available", out)
    assert re.search(r"triton +missing: it needs a GPU", out)


def test_bench_prints_and_writes_a_row_for_each_workload(tmp_path, capsys):
    path = tmp_path / "rows.json"
    words = ["bench", "--device", "cpu", "--tiny", "--rounds", "1", "--skip", "compile"]
    assert main([*words, "--json", str(path)]) == 0
    rows, out = json.loads(path.read_text())["rows"], capsys.readouterr().out
    assert [row["workload"] for row in rows] == [w.shrunk().name for w in workloads.ON_CPU]
    for row in rows:
        assert row["workload"] in out
        assert "mm+addmm_" in row["peer_seconds"]
        assert not row["failed_peers"]


def test_the_benchmark_of_bases_gives_each_row_a_peer_and_a_quality(tmp_path):
    path = tmp_path / "rows.json"
    assert main(["bench", "--bases", "--tiny", "--device=cpu", "--rounds=1", f"--json={path}"]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert len(rows) == 2 * len(bases.CASES)
    assert all(row["peer_seconds"] > 0 and row["quality"] for row in rows)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("peer", ["mm+addmm_", "via fp32", "compile"])
def test_the_peers_do_the_same_job(peer, transposed):
    dtype = torch.bfloat16 if peer == "via fp32" else torch.float32
    arena = Arena(workloads.Workload("tiny", ((24, 40),), 5, dtype, transposed), CPU)
    [[g]] = arena.tensors
    before = g.clone()
    arena.peer(peer, arena.projector(None))()
    assert_projected(g, before, arena.bases[0], 0 if transposed else 1)


@pytest.mark.host
def test_the_pytest_benchmark_suite_runs():
    words = ["--tiny", "--benchmark-disable", "-k", "k16 and not compile", "-p", "no:cacheprovider"]
    assert " passed" in run_python("-m", "pytest", ROOT / "bench", *words).stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["bench", "gtp2*"], "no workload matches 'gtp2*'"),
        (["bench", "--json", "no/such/folder.json"], "No such file"),
        (["demo", "--backend", "cuda"], "backend 'cuda' cannot run on cpu"),
    ],
)
def test_bad_input_gives_one_line(words, cause, capsys):
    assert main(words) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
