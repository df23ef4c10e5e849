"""A grouped convolution is one stack, and ends where its groups would end one by one."""

import pytest
import torch
from support import BOUNDS, random_basis, relative, same_bits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gpm_fast import GPM, DriftWarning

pytestmark = [
    pytest.mark.host,
    pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning"),
    pytest.mark.filterwarnings("ignore::gpm_fast.CapacityWarning"),
]


def two_tasks(backend, form=torch.contiguous_format, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(6, 9, 2, groups=3)).to(dtype, memory_format=form)
    gpm = GPM(model, **{"threshold": 0.7, "backend": backend} | options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    gpm.attach(optimizer)
    for task in range(2):
        x = (torch.randn(5, 6, 4, 4) * torch.rand(6, 1, 1) ** 3 + task).to(dtype)
        with gpm.record() as recording:
            recording.mask = torch.arange(5) > 0
            model(x.index_fill(0, torch.tensor([0]), torch.nan))
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn_like(x)).square().sum().backward()
            optimizer.step()
    return model[0].weight, gpm


@pytest.mark.filterwarnings("ignore:.*max_rank stopped")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize": False},
        {"max_rank": {"0:1": 1}, "rebalance": False},
        {"form": torch.channels_last},
        {"dtype": torch.float64},
    ],
    ids=str,
)
def test_a_stack_ends_where_its_members_end(options):
    (weight, gpm), (expected, alone) = (two_tasks(name, **options) for name in (None, "reference"))
    assert list(gpm.bases) == ["0:0", "0:1", "0:2"]
    for name, layer in gpm.report().to_dict()["layers"].items():
        other = alone.report().to_dict()["layers"][name]
        assert (layer["k"], layer["samples"]) == (other["k"], 36)
        assert layer["captured"] == pytest.approx(other["captured"], abs=1e-5)
        assert gpm.bases[name].dtype == alone.bases[name].dtype
    assert relative(weight - expected, expected) < 1e-4
    assert gpm.describe().count("\n") == 1 < alone.describe().count("\n")
    assert gpm.verify().keys() == {"0", "0.bias"}


def test_precision_is_kept_in_bf16_and_under_torchs_switch():
    assert max(two_tasks(None, dtype=torch.bfloat16)[1].verify().values()) < BOUNDS[torch.bfloat16]
    torch.set_float32_matmul_precision("medium")
    try:
        assert max(two_tasks(None)[1].verify().values()) < BOUNDS[torch.float32]
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def depthwise(groups):
    model = nn.Conv1d(groups, groups, 4, groups=groups, bias=False)
    gpm, optimizer = GPM(model, threshold=1.0), torch.optim.AdamW(model.parameters())
    x = torch.randn(2, groups, 8)
    x[:, 1:] = x[:, 1:, :1]  # The first group becomes full, and the others get k = 1.
    gpm.consolidate([x], progress=False)
    gpm.attach(optimizer)
    model(torch.randn_like(x)).sum().backward()
    return model, gpm, optimizer


def test_the_work_of_a_step_and_of_a_batch_does_not_grow_with_the_groups():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    counts = []
    for groups in (3, 40):
        model, gpm, optimizer = depthwise(groups)
        optimizer.step()
        with Counting() as step:
            optimizer.step()
        with gpm.record(), Counting() as batch:
            model(torch.randn(2, groups, 8))
        counts.append((step.count, batch.count))
    assert counts[0] == counts[1]


def test_a_full_member_gets_exact_zeros_and_a_nan_stays():
    model, gpm, _ = depthwise(3)
    gpm.track_gradients()
    gpm.project_gradients()
    assert not model.weight.grad[0].any()
    assert model.weight.grad[1:].all()
    assert 0 < gpm.report().layers[1].gradient_kept < 1
    model.weight.grad[0, 0, 0] = torch.nan
    gpm.project_gradients()
    assert model.weight.grad.isnan().any(dim=2).flatten().tolist() == [True, False, False]


def test_a_nan_in_a_recording_is_refused_and_changes_nothing():
    _, gpm, _ = depthwise(3)
    before = dict(gpm.bases)
    with pytest.raises(ValueError, match="samples have a NaN or an inf"):
        gpm.consolidate([torch.full((1, 3, 8), torch.nan)], progress=False)
    assert all(same_bits(basis, before[name]) for name, basis in gpm.bases.items())


def test_decay_after_each_step_is_warned_of_and_cured():
    model, gpm, optimizer = depthwise(5)
    with pytest.warns(DriftWarning, match="restore_weights"):  # noqa: PT031
        for _ in range(5):
            optimizer.step()
            model.weight.data.mul_(0.9)
    gpm.restore_weights()
    assert max(gpm.verify().values()) < 1e-5


def test_a_memory_saved_in_bf16_shows_no_drift(tmp_path):
    _, gpm, _ = depthwise(5)
    gpm.save(tmp_path / "memory", dtype=torch.bfloat16)
    gpm.load(tmp_path / "memory")
    assert 1e-4 < gpm.verify()[""] < 1e-2


@pytest.mark.parametrize("backend", [None, "reference", "triton"])
def test_wide_groups_in_bf16_hold_with_a_full_member_and_an_empty_one(backend):
    def trained(ranks):
        model = nn.Conv1d(3 * 36, 24, 2, groups=3, bias=False).bfloat16()
        gpm, start = GPM(model, backend=backend), model.weight.detach().clone()
        gpm.import_bases([random_basis(72, rank) for rank in ranks])
        gpm.attach(optimizer := torch.optim.AdamW(model.parameters(), 1e-2))
        for _ in range(3):
            model.weight.grad = torch.randn_like(start)
            optimizer.step()
        assert max(gpm.verify().values()) < BOUNDS[torch.bfloat16]
        members = zip(model.weight.chunk(3), start.chunk(3), strict=True)
        assert [same_bits(now.detach(), then) for now, then in members] == [k == 72 for k in ranks]
        return gpm.describe()

    described, lines = trained([0, 5, 9]), 3 if backend else 1
    assert described.startswith("The whole step is fused for all 1 protected weights.")
    assert described.count("fused with AdamW") == lines
    assert trained([0, 5, 72]).count("three steps: in :2, the weight cannot move") == lines
