"""What is particular to the Triton backend: its launches, its rules and its traffic."""

import re
from collections import defaultdict
from itertools import chain, pairwise

import numpy as np
import pytest
import torch
from support import (
    BOUNDS,
    Target,
    assert_projected,
    assert_restored,
    each_dtype,
    each_orientation,
    oriented,
    random_basis,
    relative,
    same_bits,
)
from support.steps import ROWS, UNRESTORED, USUAL
from support.steps import stepper as layer_stepper

from gpm_fast import reference
from gpm_fast._backends.interface import Job, Layout, Mode, Problem, UpdateJob, packed_rows
from gpm_fast._backends.registry import make_backend
from gpm_fast._backends.rule import Hyperparameters, Update, UpdateKind
from gpm_fast._backends.triton import grid, launcher
from gpm_fast._backends.triton.config import (
    STRIP_BYTES,
    WIDTH_UNIT,
    choose_config,
    choose_row_config,
    largest_adamw_rank,
)
from gpm_fast._backends.triton.table import Phase
from gpm_fast._cli.bench.workloads import LLAMA_BLOCK, ON_GPU
from gpm_fast._training.adamw import ADAMW

TRITON = Target("triton", "cuda" if torch.cuda.is_available() else "cpu")
GROUP = Hyperparameters(1e-3, 0.9, 0.999, 1e-8, 0.01, maximize=False)
KERNELS = {
    "kernel": ["project_kernel", "write_kernel"],
    "products": ["coefficients_kernel", "update_kernel"],
    "adamw": ["adamw_kernel"],
    "row_adamw": ["row_sums_kernel", "row_update_kernel"],
}


class AtAnyRank(Target):
    """The shared suite keeps to the ranks that every rule's kernel takes."""

    def fitting_step(self, rank):
        return rank


BY_ROWS = AtAnyRank(*TRITON)


@pytest.fixture
def backend():
    TRITON.require()
    return make_backend("triton", torch.device(TRITON.device))


@pytest.fixture
def launches(backend, monkeypatch):
    """The positional arguments of each launch of the real kernels, by kernel."""
    seen = defaultdict(list)
    for module, names in KERNELS.items():
        for name in names:
            kernel = getattr(launcher._kernel(module), name)

            def watched(*arguments, name=name, run=kernel.run, **settings):
                seen[name].append(arguments)
                return run(*arguments, **settings)

            monkeypatch.setattr(kernel, "run", watched)
    return seen


def project_all(layers):
    bases = [random_basis(width, rank) for _, width, rank, _ in layers]
    grads = [torch.randn(count, width).to(dtype) for count, width, _, dtype in layers]
    outs = [g.to(TRITON.device, copy=True) for g in grads]
    TRITON.projector(bases).project_(outs)
    for out, g, basis in zip(outs, grads, bases, strict=True):
        assert_projected(out, g, basis)


def test_one_launch_serves_all_layers_of_a_configuration(launches):
    alike = [(8 * n, 32 + 8 * n, n, torch.float32) for n in range(1, 10)]
    project_all(alike)
    assert len(launches["project_kernel"]) == 1
    project_all([*alike[:2], (40, 64, 20, torch.float32), (40, 64, 3, torch.float16)])
    assert len(launches["project_kernel"]) == 1 + 3


def test_addresses_are_sent_again_only_when_they_change(launches):
    basis, g = random_basis(16, 3), torch.randn(2, 8, 16)
    projector, outs = TRITON.projector([basis]), [x.to(TRITON.device, copy=True) for x in g]
    sent = []
    for out in (outs[0], outs[0], outs[1]):
        projector.project_([out])
        sent.append(len(launches["write_kernel"]))
    assert sent == [2, 2, 3]  # the table goes first
    assert_projected(torch.stack(outs), g, basis)


@each_orientation
def test_a_layer_with_few_rows_is_cut_along_d(launches, dim):
    basis, start = random_basis(1100, 9), oriented(torch.randn(8, 1100), dim)
    projector, weight = TRITON.projector([basis], dim), start.to(TRITON.device, copy=True)
    anchors = projector.anchors([weight])
    moved = weight.add_(torch.randn_like(weight)).clone()
    projector.restore_([weight], anchors)
    assert_restored(weight, start, moved, basis, dim)
    phases = [arguments[-1] for arguments in launches["project_kernel"]]
    assert phases == [Phase.SUM, Phase.UPDATE] * 2


@pytest.mark.slow
def test_large_ranks_go_in_rounds_that_share_one_scratch(launches, monkeypatch):
    monkeypatch.setattr(grid, "_SCRATCH_BYTES", (210_000, 210_000))  # six tiles: bands of two
    bases = [random_basis(264, 260), random_basis(144, 130)]
    starts = [torch.randn(264, 264).half(), torch.randn(392, 144).half()]
    projector = TRITON.projector(bases)
    weights = [start.to(TRITON.device, copy=True) for start in starts]
    anchors = projector.anchors(weights)
    assert not launches["update_kernel"]
    moved = [weight.add_(torch.randn_like(weight)).clone() for weight in weights]
    projector.restore_(weights, anchors)
    assert len(launches["update_kernel"]) == 4
    for layer in zip(weights, starts, moved, bases, strict=True):
        assert_restored(*layer)


def test_rows_too_far_apart_for_32_bit_offsets(backend):
    stride = 2**30 + 8  # Only the rows' own pages are ever touched.
    whole = torch.empty(2 * stride + 16, dtype=torch.bfloat16, device=TRITON.device)
    g, basis = whole.as_strided((3, 16), (stride, 1)), random_basis(16, 4)
    g.copy_(before := torch.randn(3, 16).bfloat16())
    TRITON.projector([basis]).project_([g])
    assert_projected(g.clone(), before, basis)


@pytest.mark.parametrize("rank", [9, 130])
def test_fp32_keeps_its_accuracy_over_more_range_than_fp16_has(backend, rank):
    """The rows differ in size, and along each the entries grow, fall or start with zeros."""
    ramp = 2.0 ** torch.linspace(-40, 0, 200)
    shapes = torch.stack([ramp, ramp.flip(0), (torch.arange(200) > 130).float()])
    g = (torch.tensor([1e-30, 1, 1e35])[:, None, None] * shapes).flatten(0, 1) * torch.randn(9, 200)
    basis = random_basis(200, rank)
    for out, row in zip(TRITON.project(g, basis), g, strict=True):
        assert_projected(out, row, basis)


def test_slices_fill_the_chip_and_only_when_it_would_idle():
    assert grid.slice_length([128, 128], [4096, 14_336], processors=132) is None
    assert grid.slice_length([1], [256], processors=132) is None
    assert grid.slice_length([1], [14_336], processors=132) == 512
    length = grid.slice_length([32], [14_336], processors=132)
    assert length % WIDTH_UNIT == 0
    assert 132 <= 32 * -(-14_336 // length) <= 3 * 132


@pytest.mark.parametrize(
    ("rank", "dtype", "aligned", "block_k", "tiled"),
    [
        (1, torch.bfloat16, True, 16, False),
        (17, torch.float16, True, 64, False),
        (128, torch.bfloat16, True, 128, False),
        (129, torch.bfloat16, True, 128, True),
        (17, torch.float32, True, 32, False),
        (64, torch.float32, True, 64, False),
        (128, torch.float32, True, 128, False),
        (129, torch.float32, True, 128, True),
        (1, torch.bfloat16, False, 64, False),
        (65, torch.bfloat16, False, 64, True),
    ],
)
def test_coefficients_stay_in_registers_while_they_fit(rank, dtype, aligned, block_k, tiled):
    config = choose_config(rank, dtype, transposed=False, aligned=aligned)
    assert (config.block_k, config.tiled) == (block_k, tiled)
    assert WIDTH_UNIT % config.tiling.block_d == 0


@pytest.mark.parametrize("rank", [16, 50, 128, 1638, 5734])
@pytest.mark.parametrize("workload", [w for w in ON_GPU if w.rank == 50], ids=lambda w: w.name)
def test_scratch_is_nothing_for_a_fused_model_and_never_rivals_the_tensors(workload, rank):
    config = choose_config(rank, workload.dtype, workload.transposed, aligned=True)
    for shapes in (workload.shapes, workload.shapes[:1]):
        problems = [Problem(packed_rows(*s), config.dtype, True, rank, Mode.REMOVE) for s in shapes]
        if config.tiled:
            plan = grid.plan_tiled(config, problems)
            assert all(a.tiles.stop == b.tiles.start for a, b in pairwise(plan.rounds))
            assert sum(len(tiles) for tiles, _ in plan.rounds) == sum(plan.tiles)
            assert sum(len(patches) for _, patches in plan.rounds) == sum(plan.patches)
            rows = max(len(tiles) for tiles, _ in plan.rounds) * config.tiling.block_m
            used = rows * (config.block_k * config.dtype.itemsize + 4)
        else:
            used = 4 * grid.plan_fused(config, problems, processors=132).scratch_floats
            assert used == 0 or len(shapes) == 1
        nbytes = sum(count * width for count, width in shapes) * config.dtype.itemsize
        assert used <= min(max(8 << 20, nbytes / 4), 128 << 20)


class Weight:
    """A weight with its anchors, its gradient and its two averages."""

    def __init__(self, backend, count, width, rank, dtype=torch.float32, transposed=False):
        layout = Layout(count, width, count if transposed else width, transposed)
        self.buffer = torch.randn(4, count * width).to(TRITON.device, dtype)
        self.buffer[3].abs_().add_(0.5)
        self.matrices = [layout.view(row) for row in self.buffer]
        self.basis = random_basis(width, rank, torch.float64)
        problem = Problem(layout, dtype, layout.is_aligned(0, dtype), rank, Mode.RESTORE)
        packed = backend.pack(self.basis.float().to(TRITON.device), problem)
        self.anchor = self.matrices[0].cpu().double() @ self.basis
        anchors = (self.anchor / backend.anchor_unit(problem)).float().to(TRITON.device)
        self.job = Job(problem, packed, anchors)

    def expected(self, step):
        matrices = (matrix.cpu().double() for matrix in self.matrices)
        return reference.adamw_step(
            *matrices, self.basis, self.anchor, step=step, **GROUP._asdict()
        )

    def errors(self, expected):
        results = (self.matrices[i].cpu() for i in (0, 2, 3))
        return [relative(a - b, b) for a, b in zip(results, expected, strict=True)]


def stepper(backend, weights, precision="highest", seed=None):
    launch = backend.prepare_update(
        [UpdateJob(w.job, 0, seed) for w in weights], UpdateKind(ADAMW, precision)
    )
    matrices = list(zip(*(weight.matrices for weight in weights), strict=True))
    # Counts that are not fp32 stay on the host, also where the kernel runs on the CPU.
    return lambda *steps, **scaler: launch(
        Update(*matrices[:2], matrices[2:], list(torch.tensor(steps)), [GROUP], **scaler)
    )


def test_a_steady_step_is_one_launch_for_each_configuration_and_one_for_its_numbers(
    backend, launches
):
    weights = [Weight(backend, 8 * n, 16 * n, n) for n in (1, 2, 9)]
    weights.append(Weight(backend, 8, 16, 3, torch.bfloat16))
    step = stepper(backend, weights)
    for steps in [(1, 30, 700, 5), (2, 31, 701, 6)]:
        launches.clear()
        expected = [weight.expected(n) for weight, n in zip(weights, steps, strict=True)]
        step(*steps)
        for weight, wanted in zip(weights, expected, strict=True):
            assert max(weight.errors(wanted)) <= BOUNDS[weight.buffer.dtype]
    assert {name: len(seen) for name, seen in launches.items()} == {
        "adamw_kernel": 2,
        "write_kernel": 1,
    }


@each_dtype
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "columns"])
def test_the_step_at_its_largest_rank(backend, dtype, transposed):
    rank = largest_adamw_rank(dtype, True, backend._arch)
    weight = Weight(backend, 8, 136, rank, dtype, transposed)
    weight.matrices[0].add_(torch.randn_like(weight.matrices[0]))
    expected = weight.expected(3)
    stepper(backend, [weight])(3)
    assert max(weight.errors(expected)) <= BOUNDS[dtype]


@pytest.mark.parametrize(
    ("width", "rank", "cause"),
    [
        (136, 129, "up to rank (64|128) .* this is 129"),
        (67, 65, "up to rank 64 for rows not aligned"),
    ],
)
@each_dtype
def test_a_larger_rank_is_refused(backend, width, rank, cause, dtype):
    with pytest.raises(ValueError, match=cause):
        stepper(backend, [Weight(backend, 8, width, rank, dtype)])
    problem = Weight(backend, 8, width, rank, torch.bfloat16).job.problem
    assert re.search(cause, backend.update_refusal(problem, UpdateKind(ADAMW)))
    assert backend.update_refusal(problem._replace(rank=rank - 1), UpdateKind(ADAMW)) is None


def test_a_lower_precision_rounds_the_gradients_products_and_lets_no_drift_grow(backend):
    weight = Weight(backend, 16, 48, 40)
    assert "11-bit" in backend.describe_update(weight.job.problem, UpdateKind(ADAMW, "high"))
    step, expected = stepper(backend, [weight], "high"), weight.expected(1000)
    step(1000)
    assert 5e-6 < weight.errors(expected)[1] <= 3e-3 * (1 - GROUP.beta1)
    for number in range(1001, 1020):
        drift = weight.matrices[0].cpu().double() @ weight.basis - weight.anchor
        assert relative(drift, weight.anchor) <= 1e-6  # one rounded product would give 3e-4
        step(number)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
def test_a_zero_eps_spreads_no_nan_from_past_the_edge(backend):
    weight = Weight(backend, 8, 20, 3)
    launch = backend.prepare_update([UpdateJob(weight.job, 0, None)], UpdateKind(ADAMW, "highest"))
    matrices = [[matrix] for matrix in weight.matrices]
    launch(
        Update(*matrices[:2], matrices[2:], [torch.tensor(1)], [GROUP._replace(eps=0.0, beta1=0.0)])
    )
    assert weight.buffer.isfinite().all()


@each_dtype
@pytest.mark.parametrize(("dim", "gap"), [(-1, 0), (0, 0), (-1, 1)], ids=["rows", "columns", "odd"])
def test_the_step_by_rows_reaches_rank_128_and_no_further(backend, dtype, dim, gap):
    layer = ROWS.layer(BY_ROWS, (8, 136, 128), dtype, dim, gap=gap)
    layer.weight.add_(torch.randn_like(layer.weight))
    expected = layer.expected()
    layer_stepper([layer])()
    layer.assert_near(expected)
    problem = layer.job.restore.problem._replace(rank=layer.basis.shape[1] + 1)
    assert "up to rank 128" in backend.update_refusal(problem, UpdateKind(ROWS.rule))


@pytest.mark.parametrize("form", [ROWS, UNRESTORED], ids=str)
def test_the_step_by_rows_goes_in_strips_and_in_rounds_that_share_one_scratch(
    launches, monkeypatch, form
):
    monkeypatch.setattr(grid, "_SCRATCH_BYTES", (16_384, 16_384))  # two panels
    shapes = [(72, STRIP_BYTES // 2 + 8, 9), (136, 24, 3), (8, 16, 5)]
    layers = [form.layer(BY_ROWS, shape, torch.bfloat16) for shape in shapes]
    for layer in layers:
        layer.weight.add_(torch.randn_like(layer.weight))
    expected = [layer.expected() for layer in layers]
    layer_stepper(layers)()
    for layer, wanted in zip(layers, expected, strict=True):
        layer.assert_near(wanted)
    assert len(launches["row_sums_kernel"]) == len(launches["row_update_kernel"]) == 3
    [scratch] = {arguments[4] for arguments in launches["row_update_kernel"]}
    assert scratch.nbytes <= 16_384


def test_the_scratch_of_a_whole_models_step_by_rows_is_bounded(backend):
    config = choose_row_config(128, torch.float32, False, True, False, 90)
    problems = [
        Problem(packed_rows(*s), config.dtype, True, 128, Mode.RESTORE) for s in LLAMA_BLOCK
    ]
    rounds = launcher._kernel("row_adamw").plan(config, problems * 32).rounds
    rows = [len(tiles) * config.tiling.block_m for tiles, _ in rounds]
    assert sum(rows) == 32 * sum(count for count, _ in LLAMA_BLOCK)
    assert 64 << 20 < max(rows) * 2 * 128 * 4 <= 128 << 20


@pytest.mark.parametrize("rule", [ADAMW, ROWS.rule], ids=lambda rule: rule.name)
@pytest.mark.parametrize(("rank", "like"), [(32, torch.float32), (64, torch.float16)])
def test_the_backend_owns_up_to_rounded_operands_only_where_it_uses_it(backend, rule, rank, like):
    problem = Problem(packed_rows(8, 256), torch.float32, True, rank, Mode.RESTORE)
    assert backend.update_eps(problem, UpdateKind(rule, "high")) == torch.finfo(like).eps


def test_a_lower_precision_by_rows_rounds_its_operands_but_sums_the_weight_in_full(backend):
    layer = ROWS.layer(BY_ROWS, (16, 256, 128), torch.float32)
    layer.g.add_((torch.randn(16, 128) @ layer.basis.float().T).to(TRITON.device), alpha=10)
    layer.exp_avg.zero_(), layer.exp_avg_sq.zero_()
    group = USUAL._replace(lr=0.0)
    expected = layer.expected(group)
    layer_stepper([layer], "high")([group])
    # With 99% of the energy in the span, truncation would make the free energy 14% too high.
    assert 1e-4 < relative(layer.results()[2] - expected[2], expected[2]) <= 0.02
    assert layer.drift() <= 1e-6  # one rounded product would give 3e-4


def test_the_anchors_of_a_large_rank_may_share_a_launch_with_updates(backend):
    measured, restored = (Weight(backend, 8, 80, 70) for _ in range(2))
    before, start = measured.matrices[0].clone(), restored.matrices[0].clone()
    moved = restored.matrices[0].add_(1).clone()
    anchoring = Job(measured.job.problem._replace(mode=Mode.ANCHOR), *measured.job[1:])
    backend.prepare([anchoring, restored.job])([measured.matrices[0], restored.matrices[0]])
    assert same_bits(measured.matrices[0], before)
    assert_restored(restored.matrices[0], start, moved, restored.basis)


@pytest.fixture
def traffic(backend, monkeypatch):
    """A function that runs a launch, and returns each access to `tensor` in the interpreter.

    An access is the number of its launch, its program, whether it stores, and its elements.
    """
    if not TRITON.is_interpreted:
        pytest.skip("it watches the interpreter, and the kernels run on a GPU here")
    from triton.runtime.interpreter import interpreter_builder as builder

    def record(tensor, launch):
        accesses, grids = [], []

        def watch(name, mask_position):
            method = getattr(builder, name)

            def watched(addresses, *others):
                found = addresses.data[others[mask_position].data.astype(bool)].astype(np.int64)
                elements = (found - tensor.data_ptr()) // tensor.element_size()
                if elements.size and 0 <= elements[0] < tensor.numel():
                    accesses.append((len(grids), builder.grid_idx[0], "store" in name, elements))
                return method(addresses, *others)

            patch.setattr(builder, name, watched)

        with monkeypatch.context() as patch:
            set_grid = builder.set_grid_dim
            patch.setattr(builder, "set_grid_dim", lambda *n: grids.append(set_grid(*n)))
            watch("create_masked_load", 0)
            watch("create_masked_store", 1)
            launch()
        return accesses

    return record


def counts(accesses, stores=False):
    return np.bincount(np.concatenate([found for *_, kind, found in accesses if kind == stores]))


def projection_traffic(backend, traffic, count, width, rank, mode=Mode.REMOVE):
    problem = Problem(packed_rows(count, width), torch.bfloat16, True, rank, mode)
    jobs = [Job(problem, backend.pack(torch.eye(width, rank), problem), None)]
    g = torch.randn(count, width).bfloat16()
    accesses = traffic(g, lambda: backend.prepare(jobs)([g]))
    assert counts(accesses, stores=True).tolist() == [1] * g.numel()
    return accesses


@pytest.mark.host
@pytest.mark.parametrize(
    ("shape", "mode", "reads"),
    [((72, 136, 128), Mode.REMOVE, 2), ((8, 1104, 9), Mode.REMOVE, 2), ((8, 72, 9), Mode.KEEP, 1)],
)
def test_the_fused_kernel_reads_g_at_most_twice(backend, traffic, shape, mode, reads):
    assert set(counts(projection_traffic(backend, traffic, *shape, mode))) == {reads}


@pytest.mark.host
@pytest.mark.parametrize("rank", [130, 390])
def test_a_large_rank_makes_two_passes_over_g_as_two_matrix_products_do(backend, traffic, rank):
    programs = defaultdict(list)
    for launch, program, stores, found in projection_traffic(backend, traffic, 136, 392, rank):
        if not stores:
            programs[launch, program].append(found)
    order = {key: np.concatenate(blocks) for key, blocks in programs.items()}
    assert all(np.bincount(elements).max() == 1 for elements in order.values())
    # Neighbours that load the same elements in the same order run together, and share them in L2.
    from_memory = [
        elements
        for (launch, program), elements in order.items()
        if not np.array_equal(elements, order.get((launch, program - 1)))
    ]
    assert set(np.bincount(np.concatenate(from_memory))) == {2}
    assert set(np.bincount(np.concatenate(list(order.values())))) == {-(-rank // 128) + 1}


@pytest.mark.host
@pytest.mark.parametrize(
    ("dtype", "rank", "nbytes"),
    [(torch.float32, 32, 40), (torch.float32, 33, 44), (torch.bfloat16, 65, 24)],
)
def test_the_bytes_that_the_step_moves_for_each_element(backend, traffic, dtype, rank, nbytes):
    weight = Weight(backend, 8, 72, rank, dtype)
    accesses = traffic(weight.buffer, lambda: stepper(backend, [weight])(1))
    assert sum(len(found) for *_, found in accesses) * dtype.itemsize == nbytes * 8 * 72


@pytest.mark.host
@pytest.mark.parametrize(
    ("form", "dtype", "nbytes"),
    [
        (UNRESTORED, torch.float32, 24),
        (ROWS, torch.float32, 36),
        (UNRESTORED, torch.bfloat16, 12),
        (ROWS, torch.bfloat16, 14),
    ],
    ids=str,
)
def test_the_bytes_that_the_step_by_rows_moves_for_each_element(traffic, form, dtype, nbytes):
    layer = form.layer(BY_ROWS, (8, 72, 65), dtype)
    accesses = (traffic(buffer, layer_stepper([layer])) for buffer in layer.buffers[:3])
    assert sum(len(found) for *_, found in chain(*accesses)) * dtype.itemsize == nbytes * 8 * 72
