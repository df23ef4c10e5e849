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
from support.bases import assert_orthonormal
from support.scene import Scene
from torch import nn

from gpm_fast import GPM, CoverageWarning
from gpm_fast._cli.main import main
from gpm_fast._memory import file, load
from gpm_fast._memory.format import as_dict, identity

pytestmark = pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")
VERSION_1 = ROOT / "tests/data/memory_v1.safetensors"


def model(width=8):
    torch.manual_seed(0)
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
    with safe_open(saved, "pt") as opened:
        stored = [f"{name}.{n}" for name in ("basis", "energies") for n in range(3)]
        stored += [f"energies.{n}.tasks" for n in range(3)]
        assert sorted(opened.keys()) == sorted([*stored, "seal", "seal.scales"])
    assert gpm.report().bytes_stored == 4 * (8 * 6 + 6 * 2 + 8 * 2)


def test_version_1_opens_for_good():
    gpm, expected = GPM(model()), two_tasks()
    gpm.load(VERSION_1)
    for found, layer in zip(gpm.report().layers, expected.report().layers, strict=True):
        assert (found.name, found.kind) == (layer.name, layer.kind)
        assert [task[:3] for task in found.history] == [task[:3] for task in layer.history]
        a, b = gpm.bases[layer.name], expected.bases[layer.name]
        torch.testing.assert_close(a @ a.T, b @ b.T)


@pytest.mark.parametrize("path", sorted(VERSION_1.parent.glob("*_v?.*")), ids=lambda p: p.stem)
def test_an_old_file_is_saved_again_in_the_present_format(path, tmp_path):
    old = as_dict(file.read(path))
    file.write(tmp_path / "memory", old)
    new = as_dict(file.read(tmp_path / "memory"))
    for key in ("bases", "tensors"):
        torch.testing.assert_close(new.pop(key), old.pop(key), rtol=0, atol=0, equal_nan=True)
    assert new == old
    assert all("energies" in layer for layer in new["layers"].values())


def test_a_memory_yields_every_tensor_that_it_stores():
    state = file.read(ROOT / "tests/data/stack_v3.safetensors")
    data = as_dict(state)
    stored = [*data["bases"].values(), *data["tensors"].values()]
    assert sum(t.nbytes for t in state.memory.tensors()) == sum(t.nbytes for t in stored)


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


def rewrite(path, change, version=2):
    """Version 1 has no checksum, so there a change passes for another model's file."""
    if version == 1:
        path.write_bytes(VERSION_1.read_bytes())
    with safe_open(path, "pt") as opened:
        metadata, names = opened.metadata(), opened.keys()
        tensors = {name: opened.get_tensor(name).clone() for name in names}
    memory = json.loads(metadata.pop("memory"))
    change(metadata, memory["layers"], tensors)
    save_file(tensors, path, {"memory": json.dumps(memory)} | metadata)


def rewrite_task(path, row):
    data = as_dict(file.read(path))
    data["energies"]["energies.0"]["tasks"][0] = row
    file.write(path, data)


DAMAGE = {
    "cut short": lambda p: p.write_bytes(p.read_bytes()[:-5]),
    "is cut short": lambda p: p.write_bytes(b""),
    "no safetensors file": lambda p: torch.save({}, p),
    "not a gpm_fast memory": lambda p: save_file({"weight": torch.ones(1)}, p),
    "version 4.*install a newer": lambda p: rewrite(p, lambda m, *_: m.update(version="4")),
    "description cannot be read": lambda p: rewrite(p, lambda m, *_: m.update(memory="{")),
    "'conv': 'basis.1' is missing": lambda p: rewrite(p, lambda m, _, t: t.pop("basis.1")),
    "'head': basis is not finite": lambda p: rewrite(p, lambda m, _, t: t["basis.2"].div_(0)),
    "'q': basis is not orthonormal": lambda p: rewrite(p, lambda m, _, t: t["basis.0"].mul_(2)),
    "'k': its basis has 8 rows": lambda p: rewrite(p, lambda m, ls, _: ls["k"].update(width=9)),
    "'k': .*where a str": lambda p: rewrite(p, lambda m, ls, _: ls["k"].update(kind=None)),
    "does not match its checksum": lambda p: rewrite(p, lambda m, _, t: t["basis.0"].neg_()),
    "'q': energies have a NaN": lambda p: rewrite(p, lambda m, _, t: t["energies.0"].neg_()),
    "'q': its energies are not": lambda p: rewrite(
        p, lambda m, _, t: t.update({"energies.0": t["energies.0"][1:]})
    ),
    "'q': its entry for a task": lambda p: rewrite_task(p, [1, 7]),
    "its description: ": lambda p: rewrite_task(p, [1, 1.0, 0.0, False, "j", 2, 2]),
    "its seal: .*shape": lambda p: rewrite(p, lambda m, _, t: t.update(seal=t["seal"][1:])),
    "'k' is a Conv2d": lambda p: rewrite(p, lambda m, ls, _: ls["k"].update(kind="Conv2d"), 1),
    "'heads' is not in the model as a Linear; near names: head": lambda p: rewrite(
        p, lambda m, ls, _: ls.update(heads=ls.pop("head")), 1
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
@pytest.mark.slow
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


def test_saving_keeps_a_link_and_lets_only_the_owner_read(saved):
    link = saved.with_name("link")
    link.symlink_to(saved.name)
    assert saved.stat().st_mode & 0o777 == 0o600
    saved.chmod(0o644)
    two_tasks().save(link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600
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


def without_size(report):
    return [line for line in report.split("\n") if not line.startswith("Size")]


def test_inspect(saved, capsys):
    report = two_tasks().report()
    assert main(["inspect", str(saved)]) == 0
    assert without_size(capsys.readouterr().out) == without_size(f"{report}\n")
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


def test_inspect_takes_a_checkpoints_folder(saved, capsys):
    assert main(["inspect", str(saved.parent)]) == 1
    assert "gpm_memory.safetensors" in capsys.readouterr().err
    saved.rename(saved.with_name("gpm_memory.safetensors"))
    assert main(["inspect", str(saved.parent)]) == 0
    assert without_size(capsys.readouterr().out) == without_size(f"{two_tasks().report()}\n")


def test_inspect_prints_names_as_text(tmp_path, capsys):
    name = "\x1b[2J\x9b\nfake"
    net = nn.ModuleDict({name: nn.Linear(4, 2), f"{name}x": nn.Linear(4, 2)})
    gpm = GPM(net, exclude=f"{name}x")
    gpm.import_bases([torch.eye(4)[:, :1]])
    gpm.save(tmp_path / "memory")
    assert main(["inspect", str(tmp_path / "memory")]) == 0
    out = capsys.readouterr().out
    assert r"\x1b[2J\x9b\nfake" in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize("width", [0, 2**62, 2**63, 2**64])
@pytest.mark.parametrize("flag", ["--json", "--plot"])
def test_inspect_gives_one_line_for_an_absurd_width(tmp_path, capsys, width, flag):
    layer = {"basis": "b", "kind": "Linear", "width": width, "in_use": True, "history": []}
    memory = {"recordings": 1, "layers": {"a": layer}, "held_still": {}}
    memory |= {key: [] for key in ("bypassed", "running_statistics", "excluded")}
    metadata = {"format": "gpm_fast.memory", "version": "1", "memory": json.dumps(memory)}
    tensor = {"dtype": "F32", "shape": [width, 0], "data_offsets": [0, 0]}
    header = json.dumps({"__metadata__": metadata, "b": tensor}).encode()
    (tmp_path / "memory").write_bytes(len(header).to_bytes(8, "little") + header)
    assert main(["inspect", flag, str(tmp_path / "memory")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_no_flipped_bit_loads_another_memory(saved):
    whole, expected = saved.read_bytes(), file.read(saved)
    places = torch.randperm(8 * len(whole))[:1500].tolist()
    for place in places:
        damaged = bytearray(whole)
        damaged[place // 8] ^= 1 << place % 8
        saved.write_bytes(damaged)
        try:
            found = file.read(saved)
        except ValueError:
            continue
        assert identity(found, None) == identity(expected, None)  # Only padding was hit.


def test_a_mismatched_file_looks_for_near_names_once(monkeypatch):
    def layers(prefix):
        return nn.ModuleDict({f"{prefix}{i}": nn.Linear(2, 1) for i in range(50)})

    source, searches = GPM(layers("a")), []
    source.import_bases([torch.eye(2)[:, :1]] * 50)
    monkeypatch.setattr(load, "near_names", lambda *_: searches.append(1) or "")
    with pytest.raises(ValueError, match="the 50 that do not fit"):
        GPM(layers("b")).load_state_dict(source.state_dict())
    assert len(searches) == 1


@pytest.mark.parametrize("kind", ["model", "text", "cut short"])
def test_save_replaces_nothing_but_a_memory(saved, kind):
    other = saved.with_name("model.safetensors")
    if kind == "model":
        save_file({"weight": torch.ones(3)}, other)
    else:
        other.write_bytes(b"notes" if kind == "text" else saved.read_bytes()[:-5])
    before = other.read_bytes()
    with pytest.raises(FileExistsError, match=r"model\.safetensors.*no gpm_fast memory"):
        two_tasks().save(other)
    assert other.read_bytes() == before


@pytest.mark.parametrize("version", [1, 3])
def test_an_empty_memory_replaces_only_an_empty_file_or_memory(saved, version):
    before = VERSION_1.read_bytes() if version == 1 else saved.read_bytes()
    saved.write_bytes(before)
    with pytest.raises(FileExistsError, match="this one is empty; did you mean to load"):
        GPM(model()).save(saved)
    assert saved.read_bytes() == before
    saved.write_bytes(b"")
    for _ in range(2):
        GPM(model()).save(saved)
    assert file.read(saved).memory.recordings == 0


@pytest.mark.parametrize("later", ["gpm_memory.safetensors", "_gpm_memory.safetensors"])
def test_a_folder_opens_by_either_name_and_of_both_by_the_later_memory(tmp_path, later):
    two_tasks().save(tmp_path / later)
    for _ in range(2):
        (gpm := GPM(model())).load(tmp_path)
        assert_same_memory(gpm, two_tasks())
        GPM(model()).save(tmp_path / (later[1:] if later[0] == "_" else f"_{later}"))
