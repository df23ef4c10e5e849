"""The printed report: its summary is true, and it stays short for any model."""

import gc
import re

import peft
import pytest
import torch
from support import ROOT, models, random_basis
from torch import nn

import gpm_fast
from gpm_fast import GPM
from gpm_fast._cli.main import main

pytestmark = pytest.mark.host


def with_bases(model, rank=2, **options):
    gpm = GPM(model, **options)
    gpm.import_bases([torch.eye(len(basis))[:, :rank] for basis in gpm.bases.values()])
    return gpm


def rows(text):
    return [re.split("  +", line) for line in text.split("\n\n")[1].splitlines()]


def test_the_summary():
    net = nn.Sequential(nn.Linear(10, 20), nn.Linear(20, 30, bias=False), nn.Linear(30, 6, False))
    gpm = GPM(net, threshold=1.0, max_rank={"0": 5, "1": 2}, exclude="2", rebalance=False)
    with pytest.warns(gpm_fast.CoverageWarning, match="max_rank"):
        gpm.consolidate([torch.eye(10).repeat(9, 1)])
    first, second = gpm.report().layers
    assert first.captured < second.captured
    assert str(gpm.report()).splitlines()[:4] == [
        "GPM after 1 recording, with 2 layers",
        "1,000 parameters: 80% projected, 2% held still, 18% excluded",
        "Fullest: 0 (5 of 10), 1 (2 of 20)",
        f"Least covered: 0 (50.0%), 1 ({second.captured:.1%})",
    ]


def test_adapters_and_tied_weights_are_counted_once_and_trainable_ones_apart():
    model = peft.get_peft_model(models.llama(tie_word_embeddings=True), peft.LoraConfig(r=2))
    report = GPM(model).report()
    trainable, everything = model.get_nb_trainable_parameters()
    assert sum(report.parameters["all"].values()) == everything
    assert f"{trainable} of them trainable: 100% projected, 0% held still" in str(report)


def test_a_small_share_is_not_rounded_away():
    assert "over 99.9% projected, under 0.1% held still" in str(GPM(nn.Linear(5000, 1)).report())


def test_a_deep_model_has_a_row_for_each_kind_and_the_full_table_one_for_each_layer():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 30}
    gpm = GPM(models.llama(**sizes))
    ranks = {name: 1 + (".7." in name) + 5 * ("9.mlp.down" in name) for name in gpm.bases}
    gpm.import_bases({name: torch.eye(len(m))[:, : ranks[name]] for name, m in gpm.bases.items()})
    short, full = str(gpm.report()), gpm.report().table()
    assert len(short.splitlines()) < 22
    assert max(map(len, (short + "\n" + full).splitlines())) <= 100
    assert "Fullest: model.layers.9.mlp.down_proj (6 of 12)" in short
    assert rows(short)[1][:5] == ["model.layers.*.self_attn.q_proj", "30", "8", "1-2", "75-88%"]
    assert rows(short)[-1][:2] == ["lm_head", "1"]
    assert "model.layers.*.input_layernorm.weight (30)" in short
    assert "report.table()" in short
    assert [row[0] for row in rows(full)[1:]] == list(gpm.bases)
    assert set(gpm.report().held_still) <= set(re.split(r"[\s,]+", full))


@pytest.mark.parametrize(("name", "label"), [("block{}.fc", "*.fc"), ("block{0}.fc{0}", "Linear")])
def test_names_without_a_pattern_are_grouped_more_coarsely(name, label):
    paths = [name.format(n).split(".") for n in range(40)]
    net = nn.ModuleDict({a: nn.ModuleDict({b: nn.Linear(4, 4)}) for a, b in paths})
    report = with_bases(net).report()
    assert [row[:2] for row in rows(str(report))[1:]] == [[label, "40"]]
    assert "Held still (bias): *.bias (40)" in str(report)


def test_the_report_says_how_an_embeddings_unused_ids_learn():
    gpm = GPM(nn.Sequential(nn.Embedding(200, 16), nn.Linear(16, 256)), threshold=0.5)
    gpm.consolidate([torch.arange(190)], progress=False)
    assert "Embedding; new_tokens= lets unused ids learn): 0.weight" in str(gpm.report())


def test_many_different_names_are_counted():
    net = nn.ParameterDict({f"scale{n}": nn.Parameter(torch.ones(1)) for n in range(50)})
    assert ", and 42 more" in " ".join(str(GPM(net).report()).split())


def test_a_stack_is_one_row_everywhere_but_in_the_data(tmp_path, capsys):
    gpm = GPM(nn.Sequential(nn.Conv1d(600, 600, 4, groups=600), nn.Conv1d(600, 2, 1)))
    ranks = {"0:17": 3, "0:5": 0, "0:6": 0}
    gpm.import_bases({n: torch.eye(len(m))[:, : ranks.get(n, 1)] for n, m in gpm.bases.items()})
    report = gpm.report()
    for text in (str(report), report.table()):
        assert [row[:4] for row in rows(text)[1:]] == [
            ["0:*", "600", "4", "0-3"],
            ["1", "1", "600", "1"],
        ]
        assert "with 2 layers" in text
        assert "Fullest: 0:17 (3 of 4), 1 (1 of 600)" in text
        assert "Unprotected (k = 0): 0:* (2)" in text
    assert list(report.to_dict()["layers"]) == [*(f"0:{n}" for n in range(600)), "1"]
    gpm.save(path := tmp_path / "memory")
    assert report.bytes_on_disk == pytest.approx(path.stat().st_size, rel=0.05)
    assert main(["inspect", "--full", "--plot", str(path)]) == 0
    assert rows(capsys.readouterr().out) == rows(report.table())
    assert int.from_bytes(path.with_suffix(".png").read_bytes()[20:24]) < 300  # its height


def test_the_data_keeps_its_keys():
    data = with_bases(nn.Linear(4, 4)).report().to_dict()
    assert {"recordings", "bytes_stored", "layers", "held_still", "running_statistics"} < set(data)
    assert "excluded" in data
    keys = {"kind", "d", "k", "free", "samples", "captured", "method", "gradient_kept", "history"}
    assert keys <= set(data["layers"][""])


def test_inspect_gives_the_files_own_size_and_shares(tmp_path, capsys):
    gpm = with_bases(nn.Linear(500, 4), rank=100)
    for dtype, size in [(None, "20\\d kB"), (torch.bfloat16, "10\\d kB")]:
        gpm.save(tmp_path / "memory", dtype=dtype)
        assert main(["inspect", str(tmp_path / "memory")]) == 0
        out = capsys.readouterr().out
        assert re.search(f"Size: 200 kB of bases, {size} on disk\n", out)
        assert "2,004 parameters: 99.8% projected, 0.2% held still" in out
    assert main(["inspect", str(ROOT / "tests/data/memory_v1.safetensors")]) == 0
    assert "parameters:" not in capsys.readouterr().out


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_meta]
    storages = [t.untyped_storage() for t in tensors if t.layout is torch.strided]
    storages = [s for s in storages if s.resizable()]  # The others borrow their memory.
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.optim.AdamW, gpm_fast.AdamW])
def test_the_bytes_in_memory_are_what_dropping_the_gpm_frees(kind):
    gpm = GPM(net := nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 64)), backend="cpu")
    gpm.import_bases([random_basis(256, 200), random_basis(512, 32)])
    idle = gpm.report()
    handle = gpm.attach(optimizer := kind(net.parameters()))
    net(torch.randn(3, 256)).sum().backward()
    optimizer.step()
    [held] = gpm.report().bytes_in_memory.values()
    assert idle.bytes_stored <= idle.bytes_in_memory["cpu"] < held / 2
    assert re.search(r"Size: 270 kB of bases, about 27\d kB on disk, .* in memory\n", str(idle))
    before = live_bytes()
    handle.remove()
    del gpm, handle
    assert held == pytest.approx(before - live_bytes(), rel=0.02)
