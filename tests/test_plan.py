"""`gpm-fast plan`, against what a real run holds and sends."""

import json
import re

import models
import pytest
import torch.distributed as dist
from ranks import parallel, run_on_ranks
from support import ROOT
from test_distributed_training import adamw, build, own_tokens, step

from gpm_fast import GPM
from gpm_fast._cli.main import main

pytestmark = pytest.mark.host


def tiny(name):
    return models.llama(tie_word_embeddings=True) if name == "llama" else build(name)


def compare_with_a_run(name, layout, rank, plan):
    model, place = parallel(tiny(name), layout)
    gpm, optimizer = GPM(model, threshold=1.0, max_rank=rank, backend="torch"), adamw(model)
    gpm.consolidate([own_tokens(place, 60, 0)], progress=False)
    gpm.attach(optimizer)
    sent, anchoring = step(model, optimizer, own_tokens(place, 2, 0)), gpm._guard.anchoring()
    layers = [layer._part[1] if layer._part else layer for layer in anchoring.projector._layers]
    packed = {id(m): m.nbytes for layer in layers for m in layer.subspace._packed.values()}
    measured = {
        "whole_bases": gpm.report().bytes_stored,
        "packed_bases": sum(packed.values()),
        "anchors": sum(anchor.values.nbytes for anchor in anchoring._anchors._entries),
        "all_reduces": sent["allreduce_"],
        "all_reduced": 4
        * (sent["numbers"] - sum(bool(x._part) for x in anchoring.projector._layers)),
    }
    assert dist.get_rank() or measured == {key: plan[key] for key in measured}, (measured, plan)


@pytest.mark.parametrize(
    ("name", "layout", "mesh", "rank"),
    [("llama", "fsdp+tp", "fsdp=2,tp=2", 30), ("gpt2", "fsdp", "fsdp=4", 7)],
)
def test_the_plan_is_what_a_run_holds_and_sends(name, layout, mesh, rank, tmp_path, capsys):
    tiny(name).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), f"--rank={rank}", "--mesh", mesh, "--json"]) == 0
    [plan] = json.loads(capsys.readouterr().out)
    run_on_ranks(4, compare_with_a_run, name=name, layout=layout, rank=rank, plan=plan)


def test_operations_and_recording_by_hand(tmp_path, capsys):
    models.llama(num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(tmp_path)
    main(["plan", str(tmp_path / "config.json"), "--share", "0.25", "--method=exact", "--json"])
    [plan] = json.loads(capsys.readouterr().out)
    assert plan["operations"] == 8 * ((4 * 48 + 2 * 64) * 48 * 12 + 48 * 64 * 16)
    assert plan["recording"] == 8 * (3 * 48**2 + 64**2 + 5 * 64**2)


@pytest.mark.parametrize("size", ["8b", "70b"])
def test_the_docs_tables_are_the_commands_output(size, capsys, monkeypatch):
    page = (ROOT / "docs/distributed.md").read_text()
    command = re.search(r"gpm-fast (plan examples.*)", page)[1].replace("8b", size)
    monkeypatch.chdir(ROOT)
    assert main(command.split()) == 0
    rows = capsys.readouterr().out.splitlines()[1:-1]
    assert len(rows) > 4
    for row in rows:
        assert f"| {' | '.join(re.split('  +', row))} |" in page


def test_bad_input(tmp_path, capsys):
    models.gpt2().save_pretrained(tmp_path)
    (tmp_path / "cut.json").write_text('{"model_type": "lla')
    (tmp_path / "odd.json").write_text('{"model_type": "llama", "architectures": ["Lama"]}')
    llama = ROOT / "examples/configs/llama-3-8b.json"
    cases = {
        "no attribute Lama": [tmp_path / "odd.json", "--rank=4"],
        "does not divide the model's 8": [llama, "--share=1e-2", "--mesh=tp=3"],
        "give the bases' size": [tmp_path],
        "there is no file": [tmp_path / "absent.json", "--rank=4"],
        "gives no model": [tmp_path / "cut.json", "--rank=4"],
        "no tensor-parallel plan": [tmp_path, "--rank=4", "--mesh=tp=2"],
    }
    for words, arguments in cases.items():
        assert main(["plan", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    for flag in ("--mesh=pp=2", "--mesh=tp=2,tp=2", "--mesh=tp=0", "--share=1.5", "--share=nan"):
        with pytest.raises(SystemExit):
            main(["plan", str(tmp_path), "--rank=4", flag])
        assert "is not" in capsys.readouterr().err
