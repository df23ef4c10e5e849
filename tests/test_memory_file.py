"""The memory file, state dicts, bases from elsewhere, and `gpm-fast inspect`."""

import copy
import io
import json
import signal

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import ROOT, random_basis, run_python, same_bits
from test_bases import assert_orthonormal
from test_training import Scene
from torch import nn

from gpm_fast import GPM, CoverageWarning
from gpm_fast._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")
VERSION_1 = ROOT / "tests/data/memory_v1.safetensors"


def model(width=8):
    parts = {"q": nn.Linear(8, 3), "k": nn.Linear(8, 3), "conv": nn.Conv1d(2, 3, 3)}
    return nn.ModuleDict(parts | {"head": nn.Linear(width, 2), "norm": nn.BatchNorm1d(3)})


def two_tasks():
    """What tests/data/memory_v1.safetensors was made from."""
    net = model()
    gpm = GPM(net, threshold=1.0)
    for x in torch.arange(48.0).view(2, 3, 8).square().sin():
        with gpm.record():
            net["q"](x), net["k"](x), net["head"](x[:1]), net["conv"](x[:2, :3])
    return gpm


@pytest.fixture
def saved(tmp_path):
    two_tasks().save(tmp_path / "memory.safetensors")
    return tmp_path / "memory.safetensors"


def assert_same_memory(a, b):
    assert a.report().to_dict() == b.report().to_dict()
    assert all(same_bits(a.bases[name], b.bases[name]) for name in a.bases)


def test_a_file_and_a_state_dict_come_back_whole(saved):
    gpm, first, second, buffer = two_tasks(), GPM(model()), GPM(model()), io.BytesIO()
    first.load(saved)
    torch.save(gpm.state_dict(), buffer)
    second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    for other in (first, second):
        assert_same_memory(gpm, other)
        assert other.bases["q"] is other.bases["k"]
    with safe_open(saved, "pt") as file:
        assert len(file.keys()) == 3
    assert gpm.report().bytes_stored == 4 * (8 * 6 + 6 * 2 + 8 * 2)


def test_version_1_opens_for_good():
    gpm, expected = GPM(model()), two_tasks()
    gpm.load(VERSION_1)
    for found, layer in zip(gpm.report().layers, expected.report().layers, strict=True):
        assert (found.name, found.kind) == (layer.name, layer.kind)
        assert [task[:3] for task in found.history] == [task[:3] for task in layer.history]
        a, b = gpm.bases[layer.name], expected.bases[layer.name]
        torch.testing.assert_close(a @ a.T, b @ b.T)


def test_bf16_is_made_orthonormal_again(tmp_path):
    gpm, other = two_tasks(), GPM(model())
    gpm.save(tmp_path / "half", dtype=torch.bfloat16)
    other.load(tmp_path / "half")
    assert_orthonormal(other.bases["q"])
    torch.testing.assert_close(other.bases["q"], gpm.bases["q"], atol=1e-2, rtol=0)


def test_a_resumed_run_matches_an_unbroken_one(tmp_path):
    scene = Scene(nn.Sequential(nn.Linear(24, 32), nn.BatchNorm1d(32), nn.Linear(32, 3))).record()
    optimizer = scene.attached()
    scene.train(optimizer, steps=5)
    scene.gpm.save(tmp_path / "memory")
    resumed = Scene(copy.deepcopy(scene.model), scene.old, scene.new)
    resumed.labels, other = scene.labels, resumed.attached()
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    resumed.gpm.load(tmp_path / "memory")
    scene.train(optimizer, steps=5)
    resumed.train(other, steps=5)
    torch.testing.assert_close(resumed.model.state_dict(), scene.model.state_dict())


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
    memory = json.loads(metadata.pop("memory"))
    change(metadata, memory["layers"], tensors)
    save_file(tensors, path, {"memory": json.dumps(memory)} | metadata)


DAMAGE = {
    "cut short": lambda p: p.write_bytes(p.read_bytes()[:-5]),
    "is cut short": lambda p: p.write_bytes(b""),
    "no safetensors file": lambda p: torch.save({}, p),
    "not a gpm_fast memory": lambda p: save_file({"weight": torch.ones(1)}, p),
    "version 2.*install a newer": lambda p: rewrite(p, lambda m, *_: m.update(version="2")),
    "description cannot be read": lambda p: rewrite(p, lambda m, *_: m.update(memory="{")),
    "'conv': 'basis.1' is missing": lambda p: rewrite(p, lambda m, _, t: t.pop("basis.1")),
    "'head': basis is not finite": lambda p: rewrite(p, lambda m, _, t: t["basis.2"].div_(0)),
    "'q': basis is not orthonormal": lambda p: rewrite(p, lambda m, _, t: t["basis.0"].mul_(2)),
    "'k': its basis has 8 rows": lambda p: rewrite(p, lambda m, ls, _: ls["k"].update(width=9)),
    "'k': .*where a str": lambda p: rewrite(p, lambda m, ls, _: ls["k"].update(kind=None)),
    "'k' is a Conv2d": lambda p: rewrite(p, lambda m, ls, _: ls["k"].update(kind="Conv2d")),
    "'heads' is not in the model as a Linear; near names: head": lambda p: rewrite(
        p, lambda m, ls, _: ls.update(heads=ls.pop("head"))
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_names_its_cause_and_changes_nothing(saved, cause):
    DAMAGE[cause](saved)
    gpm = two_tasks()
    with pytest.raises(ValueError, match=f"memory.safetensors.*{cause}"):
        gpm.load(saved)
    assert_same_memory(gpm, two_tasks())


def test_layers_that_do_not_fit_are_left_out_only_on_request(saved):
    gpm = GPM(model(width=9))
    with pytest.raises(ValueError, match=r"'head' is a Linear with d = 8 there, but .* d = 9"):
        gpm.load(saved)
    with pytest.warns(CoverageWarning, match="head: .* has no basis for it"):
        gpm.load(saved, strict=False)
    assert [basis.shape[1] for basis in gpm.bases.values()] == [6, 6, 2, 0]


def test_a_layer_that_has_become_another_kind_of_module_does_not_fit(saved):
    net = model()
    net["head"] = nn.LayerNorm(8)
    with pytest.raises(ValueError, match="'head' is not in the model as a Linear"):
        GPM(net).load(saved)


def test_loading_an_older_memory_is_said_aloud():
    with pytest.warns(CoverageWarning, match="0 recordings and replaces a memory of 2"):
        two_tasks().load_state_dict(GPM(model()).state_dict())


def test_the_basis_of_a_layer_that_is_excluded_or_gone_is_kept(saved):
    net = model()
    gpm = GPM(net, exclude="q")
    gpm.load(saved)
    del net["head"]
    gpm.save(saved)
    GPM(net, exclude="q").load(saved)
    whole = GPM(model())
    whole.load(saved)
    assert_same_memory(whole, two_tasks())


@pytest.mark.host
@pytest.mark.parametrize("fate", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_a_save_that_is_cut_off_leaves_the_old_file_whole(saved, fate):
    before = saved.read_bytes()
    program = f"""
import resource, signal, torch, gpm_fast
gpm = gpm_fast.GPM(torch.nn.Linear(300, 2))
gpm.import_bases([torch.eye(300)[:, :200]])
signal.signal(signal.SIGXFSZ, signal.{fate})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
gpm.save({str(saved)!r})
"""
    done = run_python("-c", program, check=False)
    assert saved.read_bytes() == before
    if fate == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "OSError: cannot save to" in done.stderr
        assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_a_link_and_the_permissions(saved):
    link = saved.with_name("link")
    link.symlink_to(saved.name)
    saved.chmod(0o640)
    GPM(model()).save(link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o640
    with pytest.raises(OSError, match="there is no folder"):
        two_tasks().save(saved.parent / "absent/memory")


def test_the_papers_list_of_numpy_arrays():
    scene = Scene()
    source = Scene(scene.model, scene.old).record().gpm
    arrays = [basis.double().numpy()[:, ::-1] for basis in source.bases.values()]
    for bad, cause in [
        (arrays[:2], "got 2 bases for 3"),
        (arrays[::-1], "0: basis has 32 rows"),
        ({"9": 0}, "'9' is no"),
    ]:
        with pytest.raises(ValueError, match=cause):
            scene.gpm.import_bases(bad)
    scene.gpm.import_bases(arrays)
    scene.mark().train(scene.attached())
    scene.assert_protected_and_learning()
    with pytest.warns(CoverageWarning, match="4, 7: no basis was given"):
        GPM(scene.model).import_bases({"0": arrays[0]})
    with pytest.raises(ValueError, match="has a basis already"):
        scene.gpm.import_bases({"0": random_basis(24, 1)})


def test_inspect(saved, capsys):
    report = two_tasks().report()
    assert main(["inspect", str(saved)]) == 0
    assert capsys.readouterr().out == f"{report}\n"
    assert main(["inspect", "--json", "--plot", str(saved)]) == 0
    assert json.loads(capsys.readouterr().out) == report.to_dict()
    assert saved.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    for words in (
        [saved.with_name("absent")],
        [saved, "--image", saved],
        [saved.with_suffix(".png")],
    ):
        assert main(["inspect", *map(str, words)]) == 1
        assert len(capsys.readouterr().err.splitlines()) == 1
