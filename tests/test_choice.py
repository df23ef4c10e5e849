"""The contest that picks a GPU's default, held on the CPU among real backends."""

import json
import time
import warnings

import pytest
import torch
from support import assert_projected, each_dtype, each_orientation, oriented, random_basis

from gpm_fast import GPMWarning, Projector, project_
from gpm_fast._backends import registry, torch_ops
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import BackendBrokenError, Mode
from gpm_fast._backends.torch_ops import TorchBackend
from gpm_fast._projection import choice, contest
from gpm_fast._projection.trial import Trial

pytestmark = pytest.mark.host
CPU = torch.device("cpu")


@pytest.fixture
def restart(monkeypatch):
    """Contests every layer. Calling it forgets all but the cache on disk, as a new process does."""

    def restart(names=("cpu", "triton")):
        held = contest.Contest(CPU, names)
        monkeypatch.setattr(choice, "contest_on", lambda device: held)

    monkeypatch.setattr(choice, "is_contested", lambda device, problem: True)
    restart()
    return restart


@pytest.fixture
def races(monkeypatch):
    """The backends in each race."""
    seen, race = [], contest.race
    monkeypatch.setattr(
        contest, "race", lambda steps, *a, **k: seen.append(list(steps)) or race(steps, *a, **k)
    )
    return seen


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def alter(monkeypatch, backend, change):
    """`change(launch, tensors)` takes the place of each launch of a real backend."""
    prepare = backend.prepare

    def altered(self, jobs):
        launch = prepare(self, jobs)
        return lambda tensors: change(launch, tensors)

    monkeypatch.setattr(backend, "prepare", altered)


def slowly(launch, tensors):
    time.sleep(0.1)
    launch(tensors)


def outcome(rank=5, width=48, dtype=torch.float32, dim=-1):
    """Projects one layer by default, checks the result, and returns its description."""
    basis, g = random_basis(width, rank), oriented(torch.randn(24, width), dim).to(dtype)
    projector, out = Projector([basis], dims=dim), g.clone()
    projector.project_([out])
    assert_projected(out, g, basis, dim)
    return projector.describe()


@each_dtype
@each_orientation
@pytest.mark.parametrize("rank", [5, 40])
def test_every_sound_candidate_passes_and_is_timed(restart, races, dtype, dim, rank):
    assert "checked, and fastest [" in outcome(rank, dtype=dtype, dim=dim)
    assert races == [["cpu", "triton", "torch"]]


@pytest.mark.parametrize(("slow", "winner"), [(CpuBackend, "torch"), (TorchBackend, "cpu")])
def test_the_clock_decides(restart, monkeypatch, slow, winner):
    restart(["cpu"])
    alter(monkeypatch, slow, slowly)
    assert f"float32: {winner} (" in outcome()


def test_a_class_holds_one_contest_and_leaves_the_generator_alone(restart, races):
    bases, grads = [random_basis(48, k) for k in (3, 9, 16)], list(torch.randn(3, 24, 48))
    state = torch.get_rng_state()
    projector = Projector(bases)
    assert "not chosen yet" in projector.describe()
    projector.project_(grads)
    Projector(bases).project_(grads)
    assert len(races) == 1
    assert torch.equal(state, torch.get_rng_state())


def test_one_off_calls_and_named_backends_hold_none(restart, races):
    basis = random_basis(48, 3)
    project_(torch.randn(24, 48), basis)
    Projector([basis], backend="torch").project_([torch.randn(24, 48)])
    assert not races


def crash(launch, tensors):
    raise RuntimeError("no kernel image")


def spoil_the_last_vector(launch, tensors):
    launch(tensors)
    tensors[-1].view(-1)[-1] += 0.01


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (crash, "no kernel image"),
        (lambda launch, tensors: None, "past the bound"),
        (spoil_the_last_vector, "past the bound"),
        (lambda launch, tensors: tensors[0].fill_(torch.nan), "its error is nan"),
    ],
)
def test_a_faulty_kernel_gives_one_warning_and_is_not_used(restart, monkeypatch, fault, cause):
    alter(monkeypatch, CpuBackend, fault)
    with pytest.warns(GPMWarning, match=f"backend 'cpu' is not used on cpu: .*{cause}") as caught:
        described = [outcome(width=48), outcome(width=64)]
    assert len(caught) == 1
    assert all("cpu failed" in text and "fused C++" not in text for text in described)


def test_restores_are_checked_as_restores(restart, monkeypatch):
    prepare = CpuBackend.prepare

    def forgets_the_anchors(self, jobs):
        return prepare(
            self, [j._replace(problem=j.problem._replace(mode=Mode.REMOVE)) for j in jobs]
        )

    monkeypatch.setattr(CpuBackend, "prepare", forgets_the_anchors)
    basis, weight = random_basis(48, 5), torch.randn(24, 48)
    projector, start = Projector([basis]), weight.clone()
    with pytest.warns(GPMWarning, match="'cpu' is not used"):
        anchors = projector.anchors([weight])
    projector.restore_([weight.add_(1)], anchors)
    torch.testing.assert_close(weight @ basis, start @ basis)


def test_sound_kernels_pass_on_the_tiniest_layers(restart):
    for width in (4, 8) * 12:
        restart(["cpu"])
        projector = Projector([random_basis(width, 1)] * 16)
        projector.anchors(list(torch.randn(16, 1, width).bfloat16()))
        assert "failed" not in projector.describe()


def test_a_backend_that_does_not_load_warns_and_an_absent_one_does_not(restart, monkeypatch):
    def broken(device):
        raise BackendBrokenError("the driver is too old")

    restart(["cuda"])
    assert "no fused kernel takes this layer" in outcome()
    monkeypatch.setitem(registry._FACTORIES, "cuda", broken)
    with pytest.warns(GPMWarning, match="driver is too old") as caught:
        assert all("cuda failed" in outcome(width=width) for width in (48, 64))
    assert len(caught) == 1


def test_a_later_process_checks_the_cached_winner_and_times_nothing(restart, races, monkeypatch):
    restart(["cpu"])
    alter(monkeypatch, TorchBackend, slowly)
    outcome()
    restart(["cpu"])
    assert "fastest in an earlier run [cpu" in outcome()
    assert len(races) == 1
    restart(["cpu"])
    alter(monkeypatch, CpuBackend, lambda launch, tensors: None)
    with pytest.warns(GPMWarning, match="'cpu' is not used"):
        assert "float32: torch" in outcome()


def test_other_versions_have_a_file_of_their_own(restart, races, monkeypatch, cache_folder):
    outcome()
    restart()
    monkeypatch.setattr(torch, "__version__", "9.9")
    outcome()
    versions = [json.loads(path.read_text())["versions"] for path in cache_folder.iterdir()]
    assert len(races) == len({v["torch"] for v in versions}) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "\x00\udcff",
        lambda text: "[" * 100_000,
        lambda text: '{"seconds": 3}',
        lambda text: text.replace('"cpu":', '"reference":'),
        lambda text: text.replace('"cpu": ', '"cpu": -'),
        lambda text: text.replace('"cpu":', '"cpu": null, "x":'),
    ],
)
def test_a_damaged_cache_is_replaced(restart, races, cache_folder, damage):
    outcome()
    [path] = cache_folder.iterdir()
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    for _ in range(2):
        restart()
        outcome()
    assert len(races) == 2


def test_an_unwritable_cache_does_no_harm(restart, cache_folder):
    cache_folder.write_text("a file where the folder should be")
    assert "fastest" in outcome()


@pytest.mark.parametrize(("rank", "winner"), [(128, "cpu"), (129, "torch")])
def test_deterministic_algorithms_follow_the_rule(
    restart, races, monkeypatch, cache_folder, deterministic, rank, winner
):
    alter(monkeypatch, CpuBackend if winner == "cpu" else TorchBackend, slowly)
    described = outcome(rank, width=300)
    assert f"float32: {winner} (" in described
    assert "by rule" in described
    assert not races
    assert not cache_folder.exists()


def test_the_rule_too_passes_over_a_faulty_kernel(restart, monkeypatch, deterministic):
    alter(monkeypatch, CpuBackend, crash)
    with pytest.warns(GPMWarning):
        assert "float32: triton" in outcome()


def test_without_memory_for_a_contest_torch_serves(restart, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trial, "checked_step", exhausted)
    with warnings.catch_warnings(action="error"):
        assert "torch (mm + addmm_); there was no memory" in outcome()


def test_a_cpu_with_matrix_units_contests_its_large_bf16_layers(races, monkeypatch):
    for module in (choice, torch_ops):
        monkeypatch.setattr(module, "matrix_unit_dtypes", lambda device: (torch.bfloat16,))
    choice.contest_on.cache_clear()
    assert "default on a CPU" in outcome(dtype=torch.bfloat16)
    assert "fastest" in outcome(width=12_000, dtype=torch.bfloat16)
    assert races == [["cpu", "torch"]]


def test_rocm_and_mps_reach_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    problem = choice.Problem(choice.packed_rows(64, 64), torch.bfloat16, True, 8, Mode.REMOVE)
    subspace = choice.Subspace("layer", random_basis(64, 8), trusted=False)
    for device in map(torch.device, ("cuda:7", "mps")):
        backend, _ = choice.Chooser(None, device).choose("layer", problem, subspace)
        assert backend.name == "torch"
        assert backend.pack_key(problem) == torch.float32
