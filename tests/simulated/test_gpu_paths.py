"""What the package does only on a GPU, through its public API on the simulated one."""

import copy
import ctypes
import re
from itertools import islice

import pytest
import torch
from gpu_check.check_step import check_step
from gpu_check.rows import Setting, drift
from gpu_check.train import TINY_STEPS, train_on_digits
from support import BOUNDS, assert_projected, assert_restored, random_basis, twin
from torch import nn

import gpm_fast
from gpm_fast import GPM, BasisBuilder, GPMWarning, Projector
from gpm_fast._backends.autotune import Autotuner
from gpm_fast._backends.triton.launcher import TritonBackend
from gpm_fast._cli.bench.steps import Ceilings
from gpm_fast._cli.bench.workloads import Workload

pytestmark = pytest.mark.host

each_backend = pytest.mark.parametrize("backend", ["cuda", "triton", "torch"])
WIDTH, USED = 24, 5


def network(dtype=torch.float32):
    layers = [nn.Linear(WIDTH, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8, bias=False)]
    return nn.Sequential(*layers).to("cuda", dtype)


def samples(count, dtype=torch.float32):
    """Only their first few coordinates are used."""
    return nn.functional.pad(torch.randn(count, USED), (0, WIDTH - USED)).to("cuda", dtype)


def with_bases(model, backend):
    gpm = GPM(model, backend=backend)
    gpm.import_bases({"0": random_basis(WIDTH, USED), "3": random_basis(32, 7)})
    return gpm


def train_step(model, optimizer, gpu):
    """Return the waits of one whole step."""
    x = torch.randn(6, WIDTH, device="cuda", dtype=model[0].weight.dtype)
    gpu.waits.clear()
    optimizer.zero_grad()
    model(x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return list(gpu.waits)


def assert_trained_and_protected(start, model, bases):
    for name, basis in bases.items():
        before, after = (one.get_submodule(name).weight for one in (start, model))
        assert after.is_cuda
        assert (after - before).norm() > 0.05 * before.norm()
        assert drift(before, after, basis) <= BOUNDS[after.dtype]


def chosen(description):
    return set(re.findall(r": (cuda|triton|torch) \(", description))


def project_by_default(gpu):
    """Return the projector's description, and the backends whose kernels a later call runs."""
    basis, g = random_basis(WIDTH, USED), torch.randn(16, WIDTH).bfloat16()
    projector = Projector([basis.cuda()])
    projector.project_([g.cuda()])
    out = g.cuda()
    gpu.launches.clear()
    gpu.waits.clear()
    projector.project_([out])
    assert not gpu.waits
    assert_projected(out, g, basis)
    return projector.describe(), {backend for backend, _ in gpu.launches}


@each_backend
def test_the_autotuner_keeps_the_fastest_kernel(gpu, backend):
    gpu.costs = dict.fromkeys(gpu.costs, 10.0) | {backend: 0.01}
    if backend != "torch":  # a launcher's own few operators must not count against it
        gpu.costs["torch"] = 1.0
    description, launched = project_by_default(gpu)
    assert chosen(description) == {backend}
    assert launched == {backend} - {"torch"}


def test_a_kernel_that_fails_to_launch_warns_and_is_passed_over(gpu, monkeypatch):
    monkeypatch.setattr(twin.variable("launch_error", ctypes.c_int), "value", 1)
    with pytest.warns(GPMWarning, match="backend 'cuda' is not used"):
        description, launched = project_by_default(gpu)
    assert "cuda" not in chosen(description) | launched


@each_backend
def test_projection_and_restore_never_wait(gpu, backend):
    bases, dims = [random_basis(WIDTH, rank) for rank in (USED, 20, 0, WIDTH)], [0, 1, 1, 1]
    dtypes = [torch.half, torch.float32, torch.bfloat16, torch.bfloat16]
    start, moved, grads = ([torch.randn(WIDTH, WIDTH).to(d) for d in dtypes] for _ in range(3))
    weights, outs = [w.cuda() for w in start], [g.cuda() for g in grads]
    projector = Projector([basis.cuda() for basis in bases], dims=dims, backend=backend)
    anchors = projector.anchors(weights)
    projector.project_([g.clone() for g in outs])  # a first call may pack, and wait for that
    projector.restore_(weights, anchors)
    weights = [w.cuda() for w in moved]
    gpu.waits.clear()
    projector.project_(outs)
    projector.restore_(weights, anchors)
    assert not gpu.waits
    for layer, (basis, dim) in enumerate(zip(bases, dims, strict=True)):
        assert_projected(outs[layer], grads[layer], basis, dim)
        if layer < 2:
            assert_restored(weights[layer], start[layer], moved[layer], basis, dim)


def test_the_one_off_projection_has_its_backward_pass_on_the_device(gpu):
    basis, g, upstream = random_basis(WIDTH, USED), torch.randn(3, WIDTH), torch.randn(3, WIDTH)
    leaf = g.cuda().requires_grad_()
    out = gpm_fast.project(leaf, basis.cuda(), backend="cuda")
    out.backward(upstream.cuda())
    assert sum(gpu.launches.values()) == 2
    assert_projected(out.detach(), g, basis)
    assert_projected(leaf.grad, upstream, basis)
    with pytest.raises(ValueError, match="cuda:0"):
        gpm_fast.project(g, basis.cuda())


@pytest.mark.parametrize(
    ("method", "backend"),
    [("exact", "cuda"), ("randomized", "triton"), ("incremental", "torch"), ("auto", None)],
)
def test_a_builder_takes_batches_without_waiting(gpu, method, backend):
    old, keep = torch.eye(WIDTH, 2).cuda(), torch.arange(40) < 30
    builder = BasisBuilder(WIDTH, old, threshold=0.99, max_rank=8, method=method, backend=backend)
    batches = [samples(40) for _ in range(3)]
    for batch in batches:
        batch[30:] = 9  # padding, in all directions
    builder.add(batches[0], keep.cuda())
    masks = [keep.cuda(), keep]
    gpu.waits.clear()
    for batch, mask in zip(batches[1:], masks, strict=True):
        builder.add(batch, mask)
    assert not gpu.waits
    basis = builder.finish().basis
    assert basis.is_cuda
    assert basis.shape == (WIDTH, USED)
    assert basis[USED:].abs().max() < 1e-4


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_merge_gives_the_kernels_only_its_batch(gpu, backend):
    width = 160  # a narrower layer would keep its Gram matrix
    x = nn.functional.pad(torch.randn(width, USED), (0, width - USED)).cuda()
    builder = BasisBuilder(width, threshold=0.99, max_rank=8, method="incremental", backend=backend)
    builder.add(x)
    assert sum(gpu.launches.values()) == 2 * 2  # two kernels, with the old probe and the new
    gpu.waits.clear()
    if backend == "cuda":  # the interpreter is slow, and would repeat the same operations
        builder.add(x)
    assert not gpu.waits
    basis = builder.finish().basis
    assert basis.shape == (width, USED)
    assert basis[USED:].abs().max() < 1e-4


def test_narrow_sums_have_a_timing_of_their_own(gpu, monkeypatch):
    def fastest(_, key, candidates, *others):
        [job] = candidates["torch"].check().args
        shapes[key] = (len(job.rows), job.columns)
        return "torch", ""

    shapes = {}
    monkeypatch.setattr(Autotuner, "fastest", fastest)
    for method in ("exact", "incremental"):
        BasisBuilder(300, max_rank=8, method=method).add(torch.randn(300, 300, device="cuda"))
    wide, narrow = shapes.values()
    assert narrow == (wide[0] // 2, wide[1] // 5)


@each_backend
def test_a_recording_takes_batches_without_waiting_and_finds_the_cpus_bases(gpu, backend):
    model, batches = network(), [samples(48) for _ in range(3)]
    on_host = copy.deepcopy(model).cpu()
    found, wanted = GPM(model, 0.9, backend=backend), GPM(on_host, 0.9, backend="torch")
    with found.record():
        model(batches[0])
        gpu.waits.clear()
        for batch in batches[1:]:
            model(batch)
        assert not gpu.waits
    wanted.consolidate([batch.cpu() for batch in batches], progress=False)
    assert backend == "torch" or gpu.launched(backend)
    assert found.bases.keys() == {"0", "3"}
    for name, basis in wanted.bases.items():
        own = found.bases[name].cpu()
        torch.testing.assert_close(own @ own.T, basis @ basis.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("backend", "normalize"), [("cuda", True), ("triton", False)])
def test_a_private_recording_finds_the_cpus_bases(gpu, backend, normalize):
    model, batches = network(), [samples(48).view(16, 3, WIDTH) for _ in range(2)]
    on_host, private = copy.deepcopy(model).cpu(), {"epsilon": 1e12, "delta": 1e-6}
    found = GPM(model, 0.9, normalize=normalize, backend=backend)
    wanted = GPM(on_host, 0.9, normalize=normalize)
    for gpm in (found, wanted):
        gpm.consolidate([batch.cpu() for batch in batches], **private, progress=False)
    assert gpu.launched(backend)
    for name, basis in wanted.bases.items():
        own = found.bases[name].cpu()
        torch.testing.assert_close(own @ own.T, basis @ basis.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("backend", "dtype", "options"),
    [
        ("cuda", torch.bfloat16, {"fused": True}),
        ("triton", torch.float32, {"foreach": True}),
        ("torch", torch.bfloat16, {}),
        (None, torch.float32, {"fused": True}),
    ],
)
def test_a_step_waits_at_most_once(gpu, backend, dtype, options):
    gpm = with_bases(model := network(dtype), backend)
    start, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 0.02, **options)
    gpm.attach(optimizer)
    train_step(model, optimizer, gpu)  # it packs, tunes and takes the anchors
    for _ in range(2):
        waits = train_step(model, optimizer, gpu)
        assert len(waits) <= 1, waits
    assert backend in (None, "torch") or gpu.launched(backend)
    assert_trained_and_protected(start, model, gpm.bases)
    assert model[1].weight.equal(start[1].weight)


def fused_launches(gpu):
    """Return the launches so far, without those that only send numbers to the device."""
    return {name: count for (_, name), count in gpu.launches.items() if name != "write_kernel"}


@pytest.mark.parametrize(
    ("backend", "dtype", "options"),
    [
        ("triton", torch.float32, {}),
        ("triton", torch.bfloat16, {"fused": True, "stochastic_rounding": True}),
        (None, torch.float32, {"fused": True}),
    ],
)
def test_our_adamw_steps_in_one_launch_of_tritons_kernel(gpu, backend, dtype, options):
    gpu.costs = {"cuda": 1.0, "torch": 1.0, "triton": 0.01}
    gpm = with_bases(model := network(dtype), backend)
    start, optimizer = copy.deepcopy(model), gpm_fast.AdamW(model.parameters(), 0.02, **options)
    gpm.attach(optimizer)
    train_step(model, optimizer, gpu)
    for _ in range(2):
        gpu.launches.clear()
        waits = train_step(model, optimizer, gpu)
        assert len(waits) <= 1, waits
        assert fused_launches(gpu) == {"adamw_kernel": 1}
    assert gpm.describe().count("fused with AdamW") == 2
    assert_trained_and_protected(start, model, gpm.bases)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("triton", torch.bfloat16), (None, torch.float32), ("cuda", torch.bfloat16)],
)
def test_the_step_by_rows_waits_once_and_takes_two_launches_on_triton(gpu, backend, dtype):
    gpu.costs = {"cuda": 1.0, "torch": 1.0, "triton": 0.01}
    gpm = with_bases(model := network(dtype), backend)
    start, optimizer = copy.deepcopy(model), gpm_fast.RowAdamW(model.parameters(), gpm, 0.005)
    train_step(model, optimizer, gpu)
    for _ in range(3):
        gpu.launches.clear()
        waits = train_step(model, optimizer, gpu)
        assert len(waits) <= 1, waits
        if backend != "cuda":
            assert fused_launches(gpu) == {"row_sums_kernel": 1, "row_update_kernel": 1}
    assert gpm.describe().count("fused with RowAdamW") == 2 * (backend != "cuda")
    assert_trained_and_protected(start, model, gpm.bases)


def test_the_step_by_rows_stays_in_pytorch_where_that_is_faster(gpu):
    gpu.costs = {"cuda": 0.01, "torch": 0.05, "triton": 10.0}
    gpm = with_bases(model := network(), None)
    start, optimizer = copy.deepcopy(model), gpm_fast.RowAdamW(model.parameters(), gpm, 0.02)
    for _ in range(2):
        train_step(model, optimizer, gpu)
    gpu.launches.clear()
    assert len(train_step(model, optimizer, gpu)) <= 1
    assert {backend for backend, _ in gpu.launches} == {"cuda"}
    assert_trained_and_protected(start, model, gpm.bases)


def test_our_adamw_takes_three_steps_where_they_are_faster(gpu):
    gpu.costs = {"cuda": 0.01, "torch": 0.05, "triton": 10.0}
    gpm = with_bases(model := network(), None)
    start, optimizer = copy.deepcopy(model), gpm_fast.AdamW(model.parameters(), 0.02, fused=True)
    gpm.attach(optimizer)
    for _ in range(2):
        train_step(model, optimizer, gpu)
    gpu.launches.clear()
    assert len(train_step(model, optimizer, gpu)) <= 1
    assert {backend for backend, _ in gpu.launches} == {"cuda"}
    assert gpm.describe().count("AdamW takes three steps") == 2
    assert_trained_and_protected(start, model, gpm.bases)


def test_our_adamw_skips_a_loss_scalers_overflow_without_a_further_wait(gpu):
    gpm = with_bases(model := network(), "triton")
    gpm.attach(optimizer := gpm_fast.AdamW(model.parameters(), 0.02, fused=True))
    scaler, weight = torch.amp.GradScaler("cuda"), model[0].weight
    for gain in (1.0, torch.inf, 1.0):
        before, x = weight.detach().clone(), torch.randn(6, WIDTH, device="cuda")
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean() * gain).backward()
        gpu.waits.clear()
        scaler.step(optimizer)
        scaler.update()
        waits = list(gpu.waits)
        assert weight.equal(before) == (gain != 1)
    assert len(waits) <= 1, waits
    assert fused_launches(gpu)["adamw_kernel"] == 3
    assert optimizer.state[weight]["step"] == 2


def test_the_check_of_the_whole_step_passes_the_kernel_and_fails_one_that_idles(gpu, monkeypatch):
    setting = Setting("triton", tiny=True)
    rows = list(islice(check_step(setting), 2))
    assert [row["name"].endswith("-rows") for row in rows if "error" not in row] == [True, False]
    monkeypatch.setattr(TritonBackend, "prepare_update", lambda *_: lambda step: None)
    assert all("past the bound" in row["error"] for row in islice(check_step(setting), 2))


def test_the_fp32_floor_counts_three_fp16_products_if_they_are_faster(gpu, monkeypatch):
    seen = []
    monkeypatch.setattr(torch, "mm", lambda a, *_, **__: seen.append(a.dtype))
    ceilings = Ceilings(Workload("tiny", ((8, 8),), 2, torch.float32), torch.device("cuda"))
    scale, plain, half = ceilings.steps
    for name in (plain, half):
        ceilings.steps[name]()
    assert seen == [torch.float32, torch.float16]
    slow, fast = (ceilings.floor({scale: 0, plain: 6, half: seconds}) for seconds in (5, 1))
    assert fast == pytest.approx(slow / 2)


def test_weights_that_were_changed_between_steps_stay_changed(gpu):
    gpm = with_bases(model := network(), "cuda")
    gpm.attach(optimizer := torch.optim.AdamW(model.parameters(), 0.02))
    train_step(model, optimizer, gpu)
    model[0].weight.data.mul_(2)
    start = copy.deepcopy(model)
    train_step(model, optimizer, gpu)
    assert_trained_and_protected(start, model, gpm.bases)


def test_a_memory_is_saved_from_the_gpu_and_loaded_on_either_device(gpu, tmp_path):
    model, path = network(), tmp_path / "memory.safetensors"
    saved = GPM(model, 0.9, backend="torch")
    saved.consolidate([samples(96)], progress=False)
    saved.save(path)
    for device, source in [("cuda", path), ("cpu", path), ("cuda", saved.state_dict())]:
        gpm = GPM(other := copy.deepcopy(model).to(device), backend="torch")
        gpm.load(path) if source is path else gpm.load_state_dict(source)
        assert all(gpm.bases[name].cpu().equal(basis.cpu()) for name, basis in saved.bases.items())
        assert gpm.report().layers == saved.report().layers
        other.cuda()  # a model may also move after its memory was loaded
        gpm.attach(optimizer := torch.optim.AdamW(other.parameters(), 0.02))
        train_step(other, optimizer, gpu)
        assert_trained_and_protected(model, other, gpm.bases)


def test_coverage_and_gradient_statistics_come_from_the_device(gpu):
    gpm = GPM(model := network(), 0.99, backend="torch")
    gpm.consolidate([samples(200)], progress=False)
    assert gpm.coverage([samples(20)], progress=False)["0"] == pytest.approx(1)
    gpm.attach(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    gpm.track_gradients()
    train_step(model, optimizer, gpu)
    assert len(train_step(model, optimizer, gpu)) <= 1
    assert "%" in str(gpm.report())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gpm_fast.CoverageWarning")  # max_rank stops it short
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_the_demos_transformer_learns_its_digits_through_the_kernels(gpu, backend):
    row = train_on_digits(Setting(backend, tiny=True))
    assert {own for own, _ in gpu.launches} == {backend}
    for_bases = sum(n for (_, name), n in gpu.launches.items() if re.search("gram|moment", name))
    in_steps = sum(n for (_, name), n in gpu.launches.items() if name != "write_kernel") - for_bases
    assert for_bases
    assert in_steps >= TINY_STEPS
    assert all(end < 0.8 * start for start, end in row["losses"])
    assert row["drift"] <= BOUNDS[torch.float32]
    assert "error" not in row
    wanted = train_on_digits(Setting("reference", tiny=True))
    torch.testing.assert_close(row["losses"], wanted["losses"], rtol=1e-4, atol=0)
