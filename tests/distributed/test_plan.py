"""`gpm-fast plan`, against what a real run holds and sends."""

import json
import re

import pytest
import torch
import torch.distributed as dist
from support import ROOT, models, zero
from support.ranks import parallel, run_on_ranks
from support.sharded import adamw, build, own_tokens, step

from gpm_fast import GPM
from gpm_fast._backends.pytorch import TorchBackend
from gpm_fast._cli.main import main
from gpm_fast._cli.plan import model_shapes
from gpm_fast._projection.engine import Engine

pytestmark = pytest.mark.host


def tiny(name):
    return models.llama(tie_word_embeddings=True) if name == "llama" else build(name)


def spies():
    packed, anchors, pack, anchor = [], [], TorchBackend.pack, Engine.anchor
    TorchBackend.pack = lambda *given: packed.append(pack(*given)) or packed[-1]
    Engine.anchor = lambda *given: anchors.append(anchor(*given)) or anchors[-1]
    return packed, anchors


def bytes_of(anchors):
    return sum(one.values.nbytes for taken in anchors for one in taken.values())


def compare_with_a_run(name, layout, rank, plan):
    model, place = parallel(tiny(name), layout)
    gpm, optimizer = GPM(model, threshold=1.0, max_rank=rank, backend="torch"), adamw(model)
    gpm.consolidate([own_tokens(place, 60, 0)], progress=False)
    gpm.attach(optimizer)
    packed, anchors = spies()
    sent = step(model, optimizer, own_tokens(place, 2, 0))
    change_flags = gpm.describe().count("of the basis's rows")
    measured = {
        "whole_bases": gpm.report().bytes_stored,
        "packed_bases": sum(copies[0].nbytes for copies in packed),
        "anchors": bytes_of(anchors),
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


def compare_with_zero(name, stage, rank, plan):
    model = zero.uneven_llama(tie_word_embeddings=True) if name == "llama" else build(name)
    engine = zero.engine_of(model, stage, optimizer=adamw(model))
    gpm = GPM(model, threshold=1.0, max_rank=rank, backend="torch")
    gpm.consolidate([zero.tokens(dist.get_rank(), 0, 60)], progress=False)
    gpm.attach(engine.optimizer)
    packed, anchors = spies()
    zero.train(engine, 2)
    [sent] = zero.messages_of_a_step(engine)
    change_flags = gpm.describe().count("(cut)")
    held = torch.tensor([sum(copies[0].nbytes for copies in packed), bytes_of(anchors)])
    dist.all_reduce(held, dist.ReduceOp.MAX)
    measured = dict(zip(["packed_bases", "anchors"], held.tolist(), strict=True))
    measured["all_reduces"] = sent["allreduce_"]
    measured["all_reduced"] = 4 * (sent["numbers"] - change_flags)
    assert measured == {key: plan[key] for key in measured}, (measured, plan)


@pytest.mark.parametrize(
    ("name", "stage", "rank"), [("llama", 1, 7), ("llama", 3, 20), ("gpt2", 2, 7), ("gpt2", 3, 7)]
)
@pytest.mark.slow
def test_the_plan_is_what_zero_holds_and_sends(name, stage, rank, tmp_path, capsys):
    model = zero.uneven_llama(tie_word_embeddings=True) if name == "llama" else build(name)
    model.save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), f"--rank={rank}", f"--mesh=zero{stage}=4", "--json"]) == 0
    [plan] = json.loads(capsys.readouterr().out)
    run_on_ranks(4, compare_with_zero, name=name, stage=stage, rank=rank, plan=plan)


def test_the_hosts_work_under_offload(capsys):
    llama = str(ROOT / "examples/configs/llama-3-8b.json")
    options = ["--rank=128", "--mesh", "zero2=8", "zero3=8", "--offload", "--dtype=bfloat16"]
    assert main(["plan", llama, *options, "--json"]) == 0
    projected = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 128256 * 4096
    second, third = json.loads(capsys.readouterr().out)
    assert second["host_operations"] == third["host_operations"] == 8 * 128 * projected
    assert third["operations"] == 128 * projected < second["operations"]
    assert (second["all_reduces"], third["all_reduces"]) == (2, 0)
    assert main(["plan", llama, "--rank=128", "--mesh=zero2=1", "--offload"]) == 0
    cost = re.search(r"\nzero2=1 .* (\S+ TFLOP)\n", capsys.readouterr().out)[1]
    assert cost in (ROOT / "docs/distributed.md").read_text()


def test_operations_and_recording_by_hand(tmp_path, capsys):
    models.llama(num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(tmp_path)
    main(["plan", str(tmp_path / "config.json"), "--share", "0.25", "--method=exact", "--json"])
    [plan] = json.loads(capsys.readouterr().out)
    assert plan["operations"] == 8 * ((4 * 48 + 2 * 64) * 48 * 12 + 48 * 64 * 16)
    assert plan["recording"] == 8 * (4 * 48**2 + 64**2 + 5 * 64**2)


def test_routers_are_counted_and_other_bare_parameters_are_named(tmp_path, capsys):
    (model := models.mixtral()).config.save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--rank=4"]) == 0
    assert "Bare parameters" not in capsys.readouterr().out
    names = {shape.site.name for shape in model_shapes(str(tmp_path)).shapes}
    assert sum(name.endswith("mlp.gate") for name in names) == model.config.num_hidden_layers
    models.llama4().config.save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--rank=4"]) == 0
    assert re.search("Bare parameters are not counted.*gate_up_proj", capsys.readouterr().out)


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
        "--offload is for ZeRO": [tmp_path, "--rank=4", "--mesh=fsdp=2", "--offload"],
        "there is no file": [tmp_path / "absent.json", "--rank=4"],
        "gives no model": [tmp_path / "cut.json", "--rank=4"],
        "no tensor-parallel plan": [tmp_path, "--rank=4", "--mesh=tp=2"],
    }
    for words, arguments in cases.items():
        assert main(["plan", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    meshes = [f"--mesh={mesh}" for mesh in ("pp=2", "tp=2,tp=2", "tp=0", "zero3=2,tp=2")]
    for flag in (*meshes, "--share=1.5", "--share=nan"):
        with pytest.raises(SystemExit):
            main(["plan", str(tmp_path), "--rank=4", flag])
        assert "is not" in capsys.readouterr().err
