"""The command line, and the benchmark behind it."""

import json
import re
import time

import pytest
import torch
from support import ROOT, assert_projected, relative, run_python

from gpm_fast._cli.bench import bases, whole_steps, workloads
from gpm_fast._cli.bench.results import Row, as_data, as_table
from gpm_fast._cli.bench.steps import WorkloadData, padded, peer_names
from gpm_fast._cli.main import main

CPU = torch.device("cpu")


@pytest.mark.host
@pytest.mark.slow
def test_the_demo_keeps_the_waves_that_plain_training_loses(capsys, fused_steps):
    assert main(["demo"]) == 0
    assert max(fused_steps) > 2  # Only the transformer has that many layers.
    out = capsys.readouterr().out
    assert fused_steps.rules == {"AdamW", "RowAdamW"}
    found = re.search(r"at (\S+)% plainly, and at (\S+)% and (\S+)%", out)
    plain, *protected = map(float, found.groups())
    assert plain < 50 < 85 < min(protected)
    assert out.count("after wave 4") == 3
    assert "capacity used" in out
    rows = re.findall(r"^(?:plain AdamW|GPM|GPM, rebalance=True) +(-|64) .* (\d+)%$", out, re.M)
    none, full, rebalanced = (int(mean) for _, mean in rows)
    assert none + 10 < full < rebalanced - 10
    assert "Backend: cpu (fused C++" in out


@pytest.mark.host
def test_info_explains_each_missing_backend():
    out = run_python("-m", "gpm_fast", "info").stdout
    assert re.search(r"cpu +available", out)
    assert re.search(r"triton +missing: it needs a GPU", out)


def test_bench_prints_and_writes_a_row_for_each_workload(tmp_path, capsys, monkeypatch):
    path = tmp_path / "rows.json"
    words = ["bench", "--device", "cpu", "--tiny", "--rounds", "1", "--skip", "compile"]
    monkeypatch.setattr(time, "sleep", lambda _: None)
    assert main([*words, "--json", str(path)]) == 0
    results, out = json.loads(path.read_text()), capsys.readouterr().out
    rows, whole = results["rows"][: len(workloads.ON_CPU)], results["rows"][len(workloads.ON_CPU) :]
    assert [row["workload"] for row in rows] == [w.shrunk().name for w in workloads.ON_CPU]
    for row in rows:
        assert row["workload"] in out
        assert "mm+addmm_" in row["peer_seconds"]
        assert not row["failed_peers"]
    assert [row["workload"] for row in whole] == [w.shrunk().name for w in workloads.STEPS_ON_CPU]
    assert all(row["workload"] in out and row["kernels"] for row in whole)
    for row in whole:
        other = "via fp32" if "bf16" in row["workload"] else "openblas"
        assert row["peer_seconds"].keys() - {"attach", "gpm_fast.AdamW"} == {"mm+addmm_", other}
        assert ("gpm_fast.AdamW" in row["peer_seconds"]) == row["workload"].endswith("-rows")
    shapes = workloads.STEPS_ON_CPU[0].shrunk().shapes
    saved = sum(4 * count * (width - 1) - 64 for count, width in shapes)  # A backlog has 64 bytes.
    assert whole[0]["state_bytes"] - whole[1]["state_bytes"] == saved
    assert torch.get_float32_matmul_precision() == "highest"


def test_globs_choose_among_both_kinds_of_row():
    assert len({workload.name for workload in workloads.ALL}) == len(workloads.ALL)
    assert all(workload.optimizer for workload in workloads.select(["step-*"], CPU))
    assert not any(workload.optimizer for workload in workloads.select(["gpt2-*"], CPU))
    assert workloads.select(["step-llama8b/32*"], CPU) == workloads.STEPS_ON_GPU


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rule", ["adamw", "rows"])
def test_the_whole_steps_contenders_do_the_same_job(rule, transposed):
    def change(make_step):
        workload = workloads.Workload("tiny", ((24, 40),), 5, transposed=transposed, optimizer=rule)
        [layer] = model = whole_steps.new_model(data := WorkloadData(workload, CPU))
        step, start = make_step(data, model), layer.weight.detach().clone()
        step()
        return layer.weight.detach() - start, data.bases[0]

    ours, basis = change(lambda *both: whole_steps.attached(*both, rule, None)[0].step)
    unprotected, _ = change(lambda *both: whole_steps.PlainSteps(*both).unprotected.step)
    assert relative(ours @ basis, ours) < 1e-4 < 0.1 < relative(unprotected @ basis, ours)
    for peer in ("mm+addmm_", "via fp32", "openblas"):
        theirs, _ = change(lambda *both, peer=peer: whole_steps.PlainSteps(*both).protected(peer))
        assert relative(theirs - ours, ours) < 1e-4


def test_a_whole_steps_ratios():
    peers = {"mm+addmm_": 5.0, "attach": 3.0}
    row = Row(workload="w", seconds=2.0, unprotected_seconds=1.6, peer_seconds=peers)
    ratios = {"vs fastest": "2.50×", "vs mm+addmm_": "2.50×", "vs attach": "1.50×", "cost": "1.25×"}
    assert row.cells() == {"workload": "w", "ms": "2000.00"} | ratios


@pytest.mark.parametrize(
    "name", ["bases", "cpu", "cpu-avx2", "cpu-avx512", "cpu-step", "cpu-torch"]
)
def test_the_stored_results_have_the_form_that_json_writes(name):
    stored = json.loads((ROOT / f"bench/results/{name}.json").read_text())
    rows = [Row(**row) for row in stored["rows"]]
    written = as_data(rows, CPU)
    assert stored.keys() - {"samples"} == written.keys()
    assert stored["rows"] == written["rows"]
    assert len(as_table(rows).splitlines()) == 1 + len(rows)


@pytest.mark.slow
def test_the_benchmark_of_bases_gives_each_row_a_peer_and_a_quality(tmp_path):
    path = tmp_path / "rows.json"
    assert main(["bench", "--bases", "--tiny", "--device=cpu", "--rounds=1", f"--json={path}"]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert len(rows) == 2 * len(bases.CASES)
    assert all(min(row["peer_seconds"].values()) > 0 and row["quality"] for row in rows)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "peer",
    [
        "mm+addmm_",
        "padded",
        "swapped",
        "via fp32",
        "openblas",
        pytest.param("compile", marks=pytest.mark.slow),
    ],
)
def test_the_peers_do_the_same_job(peer, transposed):
    dtype = torch.bfloat16 if peer == "via fp32" else torch.float32
    data = WorkloadData(workloads.Workload("tiny", ((24, 40),), 5, dtype, transposed), CPU)
    [[g]] = data.tensors
    before = g.clone()
    data.peer(peer, data.projector(None))()
    assert_projected(g, before, data.bases[0], 0 if transposed else 1)


def test_the_padded_peer_runs_wherever_a_rank_is_no_multiple_of_8():
    assert [padded(torch.ones(64, k)).shape[1] for k in (1, 16, 50)] == [8, 16, 56]
    for rank, is_padded in [(16, False), (50, True), (0.4, True)]:
        workload = workloads.Workload("llama", ((64, 4096),), rank)
        assert ("padded" in peer_names(workload, torch.device("cuda"))) == is_padded


def test_the_headline_ratio_is_against_the_fastest_peer():
    peers = {"mm+addmm_": 8.0, "padded": 3.0, "project_": 2.0}
    assert Row(workload="w", seconds=2.0, peer_seconds=peers).cells()["vs fastest"] == "1.50×"


@pytest.mark.slow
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
