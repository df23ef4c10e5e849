"""The default's choice among real backends. The CPU stands in for a GPU, with a scripted clock."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from support import (
    SHARED_MEMORY,
    assert_projected,
    assert_restored,
    each_dtype,
    each_orientation,
    oriented,
    random_basis,
    same_bits,
)

from gpm_fast import GPMWarning, Projector, project_
from gpm_fast._backends import autotune, pytorch, select, trials
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.cuda import config as cuda
from gpm_fast._backends.interface import Mode, Problem, packed_rows
from gpm_fast._backends.select import Chooser
from gpm_fast._backends.self_check import Scratch, scratch_size
from gpm_fast._backends.trials import Request
from gpm_fast._backends.triton import config as triton
from gpm_fast._backends.triton.grid import plan_fused

pytestmark = pytest.mark.host
CPU = torch.device("cpu")
LLAMA_BLOCK = [*((m, 4096) for m in (4096, 1024, 1024, 4096, 14_336, 14_336)), (4096, 14_336)]
H100_PROCESSORS = 132


class Clock:
    """Takes the place of the timing. It notes the backends in each race, and `winner` wins."""

    def __init__(self):
        self.races, self.winner = [], "cpu"

    def __call__(self, steps, *_, **__):
        self.races.append(list(steps))
        return {name: [1.0 if name == self.winner else 1.06] for name in steps}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    autotune.autotuner.cache_clear()
    monkeypatch.setattr(autotune, "laps", clock := Clock())
    yield clock
    autotune.autotuner.cache_clear()


@pytest.fixture
def as_gpu(monkeypatch):
    """Every layer is tuned, as on a GPU, among the backends in the list that it returns."""
    names = ["cpu"]
    monkeypatch.setattr(select, "gpu_backends", lambda device: names)
    return names


def alter(monkeypatch, change):
    """`change(launch, tensors)` takes the place of each launch of the C++ kernels."""
    prepare = CpuBackend.prepare

    def altered(self, jobs):
        launch = prepare(self, jobs)
        return lambda tensors: change(launch, tensors)

    monkeypatch.setattr(CpuBackend, "prepare", altered)


def outcome(rank=5, width=48, dtype=torch.float32, dim=-1, count=24):
    """Projects one layer by default, checks the result, and returns its description."""
    basis, g = random_basis(width, rank), oriented(torch.randn(count, width), dim).to(dtype)
    projector, out = Projector([basis], dims=dim), g.clone()
    projector.project_([out])
    assert_projected(out, g, basis, dim)
    return projector.describe()


def request(count, width, rank, dtype=torch.float32, mode=Mode.REMOVE):
    problem = Problem(packed_rows(count, width), dtype, True, rank, mode)
    return Request("layer", problem, lambda: random_basis(width, rank))


@each_dtype
@each_orientation
def test_every_sound_candidate_passes_and_is_timed(as_gpu, clock, dtype, dim):
    as_gpu.append("triton")
    for rank in (5, 28):  # the second projects in the complement
        assert "checked, and fastest [" in outcome(rank, dtype=dtype, dim=dim)
    assert clock.races == [["cpu", "triton", "torch"]] * 2


@pytest.mark.parametrize("winner", ["cpu", "torch"])
def test_the_winner_serves(as_gpu, clock, winner):
    clock.winner = winner
    assert f"float32: {winner} (" in outcome()


def test_a_group_is_tuned_once_and_leaves_the_generator_alone(as_gpu, clock):
    bases, grads = [random_basis(48, k) for k in (3, 9, 16)], list(torch.randn(3, 24, 48))
    state = torch.get_rng_state()
    projector = Projector(bases)
    assert "not chosen yet" in projector.describe()
    projector.project_(grads)
    Projector(bases).project_(grads)
    assert len(clock.races) == 1
    assert torch.equal(state, torch.get_rng_state())


def test_one_off_calls_and_named_backends_are_not_tuned(as_gpu, clock):
    basis = random_basis(48, 3)
    project_(torch.randn(24, 48), basis)
    Projector([basis], backend="torch").project_([torch.randn(24, 48)])
    assert not clock.races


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
def test_a_faulty_kernel_gives_one_warning_and_is_not_used(as_gpu, monkeypatch, fault, cause):
    alter(monkeypatch, fault)
    with pytest.warns(GPMWarning, match=f"backend 'cpu' is not used .* cpu: .*{cause}") as caught:
        described = [outcome(width=48), outcome(width=64)]
    assert len(caught) == 1
    assert all("cpu failed" in text and "fused C++" not in text for text in described)


@each_dtype
@pytest.mark.parametrize("instead", [Mode.REMOVE, Mode.ANCHOR], ids=["projects", "idles"])
def test_restores_are_checked_as_restores(as_gpu, monkeypatch, dtype, instead):
    prepare = CpuBackend.prepare

    def never_restores(self, jobs):
        return prepare(self, [j._replace(problem=j.problem._replace(mode=instead)) for j in jobs])

    monkeypatch.setattr(CpuBackend, "prepare", never_restores)
    projector = Projector([random_basis(48, 5)])
    with pytest.warns(GPMWarning, match="'cpu' is not used"):
        projector.anchors([torch.randn(24, 48).to(dtype)])
    assert ": torch (" in projector.describe()


@pytest.mark.parametrize("mode", [Mode.REMOVE, Mode.RESTORE])
def test_sound_kernels_pass_on_the_tiniest_layers(mode, monkeypatch):
    monkeypatch.setattr(pytorch, "matrix_unit_dtypes", lambda device: (torch.bfloat16,))
    for width in (4, 8) * 24:
        problem = request(1, width, 1, torch.bfloat16, mode).problem._replace(aligned=False)
        scratch = Scratch([problem] * 16, {width: random_basis(width, 1)})
        assert scratch.checked_step(CpuBackend(CPU))
        assert scratch.checked_step(pytorch.TorchBackend(CPU))


@pytest.mark.parametrize(("rank", "winner"), [(128, "cpu"), (129, "torch")])
def test_deterministic_algorithms_follow_the_rule(as_gpu, clock, deterministic, rank, winner):
    described = outcome(rank, width=300)
    assert f"float32: {winner} (" in described
    assert "by rule" in described
    assert not clock.races


def test_rocm_and_mps_reach_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    layer = request(64, 64, 8, torch.bfloat16)
    for device in map(torch.device, ("cuda:7", "mps")):
        [(backend, _)] = Chooser(None, device).choose([layer], autotune=True)
        assert backend.name == "torch"
        assert backend.pack_key(layer.problem) == torch.float32


# A trial that finds no memory is tried again.


@pytest.fixture
def memory(as_gpu, monkeypatch):
    """Trials fail while it `is_full`. It counts those that do."""
    state, real = SimpleNamespace(is_full=True, failures=0), Scratch.checked_step

    def checked_step(scratch, backend):
        if state.is_full:
            state.failures += 1
            raise torch.OutOfMemoryError
        return real(scratch, backend)

    monkeypatch.setattr(Scratch, "checked_step", checked_step)
    return state


def serving(projector):
    return projector.describe().partition("float32: ")[2].split()[0]


def test_the_waits_between_trials_double_up_to_a_limit(memory):
    projector, g, tried = Projector([random_basis(8, 2)]), torch.randn(2, 8), []
    for call in range(1, 3100):
        projector.project_([g])
        tried += [call] * (memory.failures - len(tried))
    assert tried == [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 3072]


def test_replicas_change_kernels_in_the_same_call(memory, monkeypatch):
    store, basis = torch.distributed.HashStore(), random_basis(48, 5)
    monkeypatch.setattr("gpm_fast._distributed.group._store", lambda: store)
    monkeypatch.setattr(autotune, "is_distributed", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    replicas = [(Projector([basis]), autotune.Autotuner(CPU, "tests"), []) for _ in range(2)]
    for call in range(1, 20):
        for number, (projector, tuner, served) in enumerate(replicas):
            monkeypatch.setattr(select, "autotuner", lambda *_, tuner=tuner: tuner)
            memory.is_full = number == 0 and call < 10
            # The second replica makes a new plan in each call, as its storage differs.
            projector.project_([torch.randn(24 + number * call, 48)[:24]])
            served.append(serving(projector))
    assert [served for *_, served in replicas] == [["torch"] * 15 + ["cpu"] * 4] * 2


def test_anchors_move_to_the_kernel_that_a_later_trial_chooses(memory):
    basis, start = random_basis(48, 5), torch.randn(24, 48)
    projector, weight, served = Projector([basis]), start.clone(), []
    anchors = projector.anchors([weight])
    for _ in range(9):
        projector.project_([torch.randn(24, 48)])
        moved = weight.add_(torch.randn_like(weight)).clone()
        projector.restore_([weight], anchors)
        assert_restored(weight, start, moved, basis)
        served.append(serving(projector))
        memory.is_full = False
    assert served == ["torch"] * 7 + ["cpu"] * 2


# The launch that is checked and timed is the one that runs.


def h100_launches(problems):
    """What Triton and CUDA would launch on an H100: each configuration, and its grid."""
    [(dtype, rank, aligned)] = {(p.dtype, p.rank, p.aligned) for p in problems}
    shapes, config = (
        [p.layout[:2] for p in problems],
        triton.choose_config(rank, dtype, False, aligned),
    )
    grid = plan_fused(config, problems, H100_PROCESSORS)
    [built] = {cuda.choose_config(p, SHARED_MEMORY[90]) for p in problems}
    blocks = sum(-(-count // built.tiling.panel) for count, _ in shapes)
    return config, grid._replace(tiles=sum(grid.tiles)), built, blocks


@pytest.mark.parametrize("mode", [Mode.REMOVE, Mode.RESTORE])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "shapes",
    [LLAMA_BLOCK * 32, LLAMA_BLOCK, LLAMA_BLOCK[1:2], [(128_256, 4096), *LLAMA_BLOCK]],
    ids=["model", "block", "k_proj", "with the head"],
)
def test_llamas_launch_is_tuned_as_it_runs(as_gpu, monkeypatch, shapes, dtype, mode):
    seen = []
    monkeypatch.setattr(Scratch, "checked_step", lambda scratch, _: seen.append(scratch) or print)
    requests = [
        request(*shape, 50, dtype, mode)._replace(columns=lambda d=shape[1]: torch.empty(d, 50))
        for shape in shapes
    ]
    Chooser(None, CPU).choose(requests, autotune=True)
    [scratch] = set(seen)
    assert h100_launches(scratch.problems) == h100_launches([r.problem for r in requests])
    assert scratch.buffer.nbytes <= 320 << 20
    watched = {scratch.problems[at] for positions in scratch.passes() for at in positions}
    assert watched == set(scratch.problems)


@pytest.mark.parametrize(
    ("dtype", "operands", "in_flight"),
    [(torch.bfloat16, 1, 448), (torch.float32, 1, 224), (torch.float32, 4, 128)],
)
def test_programs_that_run_together_have_distinct_vectors(monkeypatch, dtype, operands, in_flight):
    chip = SimpleNamespace(multi_processor_count=H100_PROCESSORS)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: chip)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 << 30))
    problems = [request(*shape, 50, dtype).problem for shape in LLAMA_BLOCK * 32]
    free = 1 << 30
    assert scratch_size(problems, torch.device("cuda"), operands) <= max(free // 2, 320 << 20)
    free = 40 << 30
    nbytes = scratch_size(problems, torch.device("cuda"), operands)
    assert operands * nbytes <= 5 << 30
    monkeypatch.setattr(torch, "Generator", lambda _, real=torch.Generator: real())
    scratch = Scratch(
        problems, {d: torch.empty(d, 50, device="meta") for d in (4096, 14_336)}, nbytes
    )
    widest = (
        t for t, p in zip(scratch.tensors(), scratch.problems, strict=True) if p.layout.width > 4096
    )
    together = list(widest)[: -(-in_flight * H100_PROCESSORS // 4096)]
    starts = sorted(tensor.storage_offset() for tensor in together)
    assert min(b - a for a, b in pairwise(starts)) >= together[0].numel()


@each_orientation
@pytest.mark.parametrize("mode", [Mode.KEEP, Mode.RESTORE])
def test_layers_that_share_scratch_memory_are_still_checked(monkeypatch, dim, mode):
    problems = [request(m, d, 4, mode=mode).problem for m, d in [(700, 16), (40, 24), (300, 8)] * 5]
    if dim == 0:
        problems = [p._replace(layout=p.layout._replace(transposed=True)) for p in problems]
    scratch = Scratch(problems, {d: random_basis(d, 4) for d in (8, 16, 24)}, 48_000)
    assert scratch.buffer.nbytes <= 48_000
    assert len(scratch.passes()) > 1
    assert sum(p.layout.count for p in scratch.problems) == 5 * 1040
    scratch.checked_step(CpuBackend(CPU))()
    for faulty in {problem: at for at, problem in enumerate(scratch.problems)}.values():
        with monkeypatch.context() as patch:
            alter(patch, lambda launch, tensors, at=faulty: launch(tensors) or tensors[at].neg_())
            with pytest.raises(ArithmeticError, match="past the bound"):
                scratch.checked_step(CpuBackend(CPU))


def test_each_group_gets_a_launch_of_its_own(as_gpu, clock):
    as_gpu[:], clock.winner = ["reference"], "reference"
    layers = [request(24, 48, 5), request(40, 64, 9), request(24, 48, 20)]
    one, same, other = Chooser(None, CPU).choose(layers, autotune=True)
    assert one.backend is same.backend is not other.backend
    assert len(clock.races) == 2


def test_another_launch_is_tuned_anew_unless_both_fill_the_chip(as_gpu, clock):
    chooser = Chooser(None, CPU)
    for count, races in [(4096, 1), (4352, 2), (70_000, 3), (80_000, 3)]:
        chooser.choose([request(count, 8, 2)], autotune=True)
        assert len(clock.races) == races


# On a CPU, layers go to BLAS where that is faster.

LARGE = {"rank": 128, "width": 512, "count": 1024}


@pytest.mark.parametrize("winner", ["cpu", "torch"])
def test_a_cpu_hands_large_ranks_to_blas_where_that_is_faster(clock, winner):
    clock.winner = winner
    assert f"float32: {winner} (" in outcome(**LARGE)
    assert clock.races == [["cpu", "torch"]]


def test_a_cpu_repeats_its_choice_and_so_its_bits(clock):
    basis, g, results = random_basis(512, 128), torch.randn(1024, 512), []
    for winner in ("torch", "cpu", "cpu"):
        clock.winner = winner
        Projector([basis]).project_([out := g.clone()])
        results.append(out)
        if len(results) == 2:
            autotune.autotuner.cache_clear()  # a new process has only the cache on disk
    assert all(same_bits(results[0], other) for other in results)
    assert len(clock.races) == 1


def test_a_cpu_times_nothing_for_little_work_or_small_ranks(clock):
    assert outcome(100, width=256, count=256).endswith("the default on a CPU")
    assert outcome(16, width=512, count=8192).endswith("the default on a CPU")
    assert not clock.races


def test_a_cpu_times_nothing_for_deterministic_algorithms(clock, deterministic):
    clock.winner = "torch"
    assert "fused C++" in outcome(**LARGE)


def test_a_cpu_with_matrix_units_times_bf16_at_any_rank(clock, monkeypatch):
    monkeypatch.setattr(select, "matrix_unit_dtypes", lambda device: (torch.bfloat16,))
    assert "default on a CPU" in outcome(dtype=torch.bfloat16)
    assert "fastest" in outcome(width=512, count=4096, dtype=torch.bfloat16)
    assert clock.races == [["cpu", "torch"]]


def test_a_cpu_times_only_a_sample_of_a_large_model():
    problems = [request(*shape, 1000).problem for shape in LLAMA_BLOCK * 32]
    sample = [problem.layout[:2] for problem in trials._sample(problems)]
    assert sorted(sample) == [(1024, 4096)] * 3 + [(1024, 14_336)]


@pytest.mark.parametrize(("threads", "winner"), [(2, "torch"), (1, "cpu")])
def test_replicas_take_blas_only_if_it_gives_them_the_same_bits(clock, threads, winner):
    clock.winner, chooser = "torch", Chooser(None, CPU)
    offers = [chooser.offer()]
    torch.set_num_threads(threads)
    chooser.accept([*offers, chooser.offer()])
    [(backend, _)] = chooser.choose([request(1024, 512, 128)], autotune=True)
    assert backend.name == winner
