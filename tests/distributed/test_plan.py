"""`gpm-fast plan`, against what a real run holds and sends."""

import json
import re

import pytest
import torch.distributed as dist
from support import ROOT, models
from support.ranks import parallel, run_on_ranks
from support.sharded import adamw, build, own_tokens, step

from gpm_fast import GPM
from gpm_fast._backends.pytorch import TorchBackend
from gpm_fast._cli.main import main
from gpm_fast._projection.engine import Engine

pytestmark = pytest.mark.host


def tiny(name):
    return models.llama(tie_word_embeddings=True) if name == "llama" else build(name)


def compare_with_a_run(name, layout, rank, plan):
    model, place = parallel(tiny(name), layout)
    gpm, optimizer = GPM(model, threshold=1.0, max_rank=rank, backend="torch"), adamw(model)
    gpm.consolidate([own_tokens(place, 60, 0)], progress=False)
    gpm.attach(optimizer)
    packed, anchors, pack, anchor = [], [], TorchBackend.pack, Engine.anchor
    TorchBackend.pack = lambda *given: packed.append(pack(*given)) or packed[-1]
    Engine.anchor = lambda *given: anchors.append(anchor(*given)) or anchors[-1]
    sent = step(model, optimizer, own_tokens(place, 2, 0))
    change_flags = gpm.describe().count("of the basis's rows")
    measured = {
        "whole_bases": gpm.report().bytes_stored,
        "packed_bases": sum(copies[0].nbytes for copies in packed),
        "anchors": sum(one.values.nbytes for taken in anchors for one in taken.values()),
        "all_reduces": sent["allreduce_"],
        "all_reduced": 4 * (sent["numbers"] - change_flags),
    }
    assert dist.get_rank() or measured == {key: plan[key] for key in measured}, (measured, plan)


@pytest.mark.parametrize(
    ("name", "layout", "mesh", "rank"),
    [("llama", "fsdp+tp", "fsdp=2,tp=2", 30), ("gpt2", "fsdp", "fsdp=4", 7)],
)
@pytest.mark.slow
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
    assert plan["recording"] == 8 * (4 * 48**2 + 64**2 + 5 * 64**2)


@pytest.mark.parametrize("size", ["8b", "70b"])
def test_the_docs_tables_are_the_commands_output(size, capsys, monkeypatch):
    page = (ROOT / "docs/distributed.md").read_text()
    command = re.search(r"gpm-fast (plan examples.*)", page)[1].replace("8b", size)
    monkeypatch.chdir(ROOT)
    assert main(command.split()) == 0
    rows = capsys.readouterr().out.splitlines()[1:-1]
    assert len(rows) == 3
    for first, row in zip(["model", size.upper(), size.upper()], rows, strict=True):
        assert f"| {first} | {' | '.join(re.split('  +', row))} |" in page


@pytest.mark.parametrize(
    ("make", "legacy"),
    [
        (models.llama, "LLaMAForCausalLM"),
        (models.t5, "T5WithLMHeadModel"),
        (models.t5, "AutoModelWithLMHead"),
        (models.bart, "BARTForConditionalGeneration"),
        (models.gpt2, "GPTLMHeadModel"),
        (models.bert, "BERTForSequenceClassification"),
        (lambda: models.llama().model, "LLaMAModel"),
    ],
)
def test_a_legacy_name_gives_the_plan_of_todays_class(make, legacy, tmp_path, capsys):
    model, plans = make(), []
    for name in (type(model).__name__, legacy):
        model.config.architectures = [name]
        model.config.save_pretrained(tmp_path)
        assert main(["plan", str(tmp_path), "--rank=4"]) == 0
        plans.append(capsys.readouterr().out)
    assert plans[0] == plans[1]


def test_bad_input(tmp_path, capsys):
    models.gpt2().save_pretrained(tmp_path)
    (tmp_path / "cut.json").write_text('{"model_type": "lla')
    (tmp_path / "odd.json").write_text('{"model_type": "llama", "architectures": ["Lama"]}')
    llama = ROOT / "examples/configs/llama-3-8b.json"
    cases = {
        "has no Lama, nor a llama model": [tmp_path / "odd.json", "--rank=4"],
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
