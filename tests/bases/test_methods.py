"""What every method promises, as seeded properties against an fp64 SVD.

The ranks are so low, against the width, that the streaming methods really sketch and truncate.
"""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import random_basis, run_python, same_bits
from support.bases import WORKED_EXAMPLE, assert_orthonormal, assert_same_span, share
from torch.utils._python_dispatch import TorchDispatchMode

from gpm_fast import BasisBuilder, CoverageWarning, GPMWarning, reference, update_basis
from gpm_fast._backends import select, trials
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._bases import accumulator, samples
from gpm_fast._bases import budget as methods
from gpm_fast._bases.settings import Settings

each_method = pytest.mark.parametrize("method", ["exact", "randomized", "incremental"])
streaming = pytest.mark.parametrize("method", ["randomized", "incremental"])
WIDTH, RANK = 200, 10


def spectrum(count, decay, width=WIDTH):
    return (torch.randn(count, width) * decay ** torch.arange(width)) @ random_basis(width, width)


def streamed(x, method, old=None, batch=300, **options):
    """The result, and whether it warned that it stopped short."""
    options = {"max_rank": RANK + (0 if old is None else old.shape[1])} | options
    builder = BasisBuilder(x.shape[1], old, method=method, **options)
    for part in x.split(batch):
        builder.add(part)
    with warnings.catch_warnings(record=True, action="always", category=CoverageWarning) as caught:
        return builder.finish(), bool(caught)


@each_method
def test_worked_example_also_in_a_wide_layer(method):
    assert_same_span(
        update_basis(WORKED_EXAMPLE, threshold=0.8, method=method), torch.ones(2, 1) / 2**0.5
    )
    x = WORKED_EXAMPLE.repeat(1024, 1) @ torch.eye(2, WIDTH)
    ranks = [streamed(x, method, threshold=t)[0].basis.shape[1] for t in (0.8, 0.80001)]
    assert ranks == [1, 2]


@each_method
@given(
    seed=st.integers(0, 99),
    decay=st.sampled_from([1e-3, 0.3, 0.7, 0.9, 1.0]),
    threshold=st.sampled_from([0.5, 0.97, 0.999, 0.99999]),
    old_rank=st.sampled_from([0, 3, 70]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    normalize=st.booleans(),
)
def test_it_reaches_the_threshold_or_warns(
    method, seed, decay, threshold, old_rank, dtype, normalize
):
    torch.manual_seed(seed)
    x, old = (1000 * spectrum(700, decay)).to(dtype), random_basis(WIDTH, old_rank)
    with torch.autocast("cpu"):
        result, warned = streamed(x, method, old, threshold=threshold, normalize=normalize)
    x = torch.nn.functional.normalize(x.double()) if normalize else x
    true_share, rank = share(x, torch.linalg.qr(result.basis.double()).Q), result.basis.shape[1]
    fewest = reference.update_basis(x, old, threshold=threshold).shape[1]
    assert result.captured <= true_share + 1e-6
    assert warned or true_share >= threshold - 2e-6
    assert not warned or rank == old_rank + RANK
    assert warned or fewest <= rank <= fewest + (method != "exact")
    assert same_bits(result.basis[:, :old_rank], old)
    assert_orthonormal(result.basis)


@pytest.mark.parametrize(("method", "least"), [("randomized", 0.99), ("incremental", 0.999)])
@pytest.mark.parametrize("width", [100, WIDTH])
def test_streaming_comes_close_to_the_best(method, least, width):
    x = spectrum(2000, 0.9, width)
    assert share(x, streamed(x, method, threshold=0.99)[0].basis) >= least * share(x, leading(x).T)


def leading(x, count=RANK):
    return torch.linalg.svd(x.double(), full_matrices=False).Vh[:count]


def test_on_drifting_samples_the_sketch_loses_nothing_and_merging_no_more_than_exact_svds_would():
    x = torch.cat([spectrum(2000, 0.9), 1.1 * spectrum(2000, 0.8)]).double()
    found = {
        m: streamed(x.float(), m, threshold=0.99)[0].basis for m in ("randomized", "incremental")
    }
    assert share(x, found["randomized"]) >= 0.99 * share(x, leading(x).T)
    summary = x[:0]
    for block in x.split(128):
        _, sizes, axes = torch.linalg.svd(torch.cat([summary, block]), full_matrices=False)
        summary = (sizes[:, None] * axes)[: 2 * RANK]
    assert share(x, found["incremental"]) >= 0.999 * share(x, leading(summary).T)


@each_method
@pytest.mark.parametrize("threshold", [0.999, 1.0])
@pytest.mark.parametrize("kind", ["zero", "constant", "repeated", "low rank", "one channel"])
def test_degenerate_samples_invent_no_direction(method, threshold, kind):
    x, rank = {
        "zero": (torch.zeros(900, WIDTH), 0),
        "constant": (torch.full((900, WIDTH), 1.37), 1),
        "repeated": (torch.randn(3, WIDTH).repeat(300, 1), 3),
        "low rank": (torch.randn(900, 7) @ random_basis(WIDTH, 7).T, 7),
        "one channel": (torch.randn(900, 1) * torch.eye(1, WIDTH), 1),
    }[kind]
    result, warned = streamed(x, method, threshold=threshold)
    assert (result.basis.shape[1], warned) == (rank, False)
    assert rank == 0 or 1 - 1e-4 <= result.captured <= share(x, result.basis) + 1e-6
    again, warned = streamed(x, method, result.basis, threshold=threshold)
    assert same_bits(again.basis, result.basis)
    assert not warned


@each_method
def test_threshold_one_gives_the_numerical_rank_or_warns(method):
    x = (torch.randn(900, 5) * torch.tensor([1, 1, 1e-2, 1e-4, 1e-5])) @ random_basis(WIDTH, 5).T
    assert streamed(x, method, threshold=1.0)[0].basis.shape[1] == 5
    assert streamed(x + 1e-4 * torch.randn_like(x), method, threshold=1.0)[1]


@each_method
def test_one_dominant_channel_is_kept(method):
    x = torch.randn(600, WIDTH) * torch.tensor([1e3] + [1] * (WIDTH - 1))
    assert streamed(x, method)[0].basis.abs().argmax(dim=0).tolist() == [0]


@each_method
@settings(max_examples=12)
@given(scale=st.sampled_from([1e-33, 3e-5, 1, 7e33]), batch=st.sampled_from([1, 7, 256, 999]))
def test_scale_and_batches_change_only_the_rounding(method, scale, batch):
    torch.manual_seed(0)
    x = spectrum(600, 0.6)
    assert_same_span(
        streamed(x * scale, method, batch=batch)[0].basis, streamed(x, method)[0].basis
    )


@each_method
def test_batches_of_very_different_scale(method):
    parts = [size * spectrum(300, 0.5) for size in (0, 1e-30, 1e30, 1.0)]
    assert_same_span(streamed(torch.cat(parts), method)[0].basis, update_basis(parts[2]))


@each_method
def test_masks_empty_batches_and_refused_ones_leave_no_trace(method):
    x, keep = spectrum(900, 0.6), torch.rand(900) < 0.7
    builder = BasisBuilder(WIDTH, method=method, max_rank=RANK)
    for part, mask in zip(x.split(300), keep.split(300), strict=True):
        builder.add(part.masked_fill(~mask[:, None], torch.nan), mask)
        builder.add(part[:0])
        builder.add(part, mask & False)
        with pytest.raises(ValueError, match="BasisBuilder: samples have a NaN"):
            builder.add(part.index_fill(0, torch.tensor(299), torch.inf))
        result = builder.finish()
    assert result.samples == keep.sum()
    assert_same_span(result.basis, update_basis(x[keep]))


@each_method
def test_fp64_samples_after_others(method):
    x = spectrum(600, 0.6)
    builder = BasisBuilder(WIDTH, method=method, max_rank=RANK)
    builder.add(x[:300])
    builder.add(x[300:].double())
    assert_same_span(builder.finish().basis, update_basis(x.double()))
    builder = BasisBuilder(WIDTH, method=method, max_rank=RANK)
    builder.add(x * 0)
    builder.add(x.double() * 1e-65)
    assert_same_span(builder.finish().basis, update_basis(x.double()))
    with pytest.raises(ValueError, match="past the limit of 1e-70"):
        update_basis(x.double() * 1e-200, method=method)


@pytest.mark.slow
@each_method
@pytest.mark.filterwarnings("ignore::gpm_fast.CoverageWarning")
def test_200_updates_keep_the_basis_orthonormal_and_within_d(method):
    basis = torch.empty(150, 0)
    for _ in range(200):
        x = torch.randn(151, 1) @ torch.randn(1, 150) + 1e-3 * torch.randn(151, 150)
        basis = update_basis(x, basis, threshold=0.999, max_rank=basis.shape[1] + 2, method=method)
    assert 145 <= basis.shape[1] <= 150
    assert_orthonormal(basis)


@each_method
def test_a_long_stream_neither_gains_nor_loses_energy(method):
    x = spectrum(8192, 0.5)
    result, _ = streamed(x.repeat(25, 1), method, batch=8192, threshold=0.999)
    assert result.basis.shape == update_basis(x, threshold=0.999).shape
    assert result.captured == pytest.approx(share(x, result.basis), abs=2e-6)


@streaming
def test_it_repeats_and_leaves_the_global_generator_alone(method):
    x, state = spectrum(600, 0.9), torch.get_rng_state()
    assert same_bits(streamed(x, method)[0].basis, streamed(x, method)[0].basis)
    assert torch.equal(state, torch.get_rng_state())


@streaming
def test_without_max_rank_the_stated_width_applies_and_warns(method, monkeypatch):
    monkeypatch.setattr(methods, "STREAMED_DIRECTIONS", 9)
    builder = BasisBuilder(WIDTH, method=method)
    builder.add(torch.randn(500, WIDTH))
    with pytest.warns(CoverageWarning, match="streaming method's width .* at 9 columns"):
        assert builder.finish().method == method


def test_given_the_whole_matrix_the_sketch_widens_until_the_threshold_is_met(monkeypatch):
    monkeypatch.setattr("gpm_fast._bases.builder._FIRST_DIRECTIONS", 8)
    x = spectrum(900, 0.93, 600)
    basis = update_basis(x, method="randomized")
    assert share(x, basis) >= 0.97
    assert 16 < basis.shape[1] <= reference.update_basis(x).shape[1] + 1


def test_auto_is_exact_within_the_budget_and_says_what_it_took():
    x, needed = spectrum(600, 0.5), 8 * WIDTH**2
    taken = [streamed(x, "auto", memory_budget=size)[0].method for size in (needed, needed - 1)]
    assert taken == ["exact", "incremental"]


@pytest.mark.parametrize(
    ("max_rank", "budget", "widest_exact"),
    [(None, 2e9, 14_336), (None, 1e9, 4096), (None, 0, 1024), (64, 2e9, 1024), (64, 0, 100)],
)
def test_auto_weighs_memory_and_time(max_rank, budget, widest_exact):
    options = Settings(0.97, max_rank, "auto", False, None, budget)
    plans = [methods.MethodChoice.of(width, 0, options) for width in (4096, 1024, 14_336, 100)]
    for plan in map(methods.Budget(plans, budget).resolve, plans):
        assert plan.method == ("exact" if plan.width <= widest_exact else "incremental")


def test_a_request_that_cannot_fit_is_refused_before_it_is_allocated(monkeypatch):
    wide = torch.ones(1, 1).expand(3, 3_000_000)
    assert update_basis(wide, method="exact").shape == (3_000_000, 1)  # the samples' side fits
    monkeypatch.setattr(methods, "free_bytes", lambda device: 1e8)
    builder = BasisBuilder(3000, method="exact")
    with pytest.raises(MemoryError, match=r"needs 0.43 GB.* 0.10 GB free; method='incremental'"):
        builder.add(torch.ones(1, 3000).expand(3000, 3000))
    builder.add(torch.ones(2, 3000))
    assert builder.finish().samples == 2


@streaming
@pytest.mark.slow
@pytest.mark.host
def test_memory_at_the_widest_layers_is_bounded(method):
    program = f"""
import resource, warnings, torch, gpm_fast
warnings.simplefilter("ignore")
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
batch = torch.randn(600, 14_336, dtype=torch.bfloat16)
before = peak()
builder = gpm_fast.BasisBuilder(14_336, max_rank=256, method="{method}")
for _ in range(3):
    builder.add(batch.normal_())
print(builder.finish().basis.shape[1], peak() - before)
"""
    rank, nbytes = map(int, run_python("-c", program).stdout.split())
    assert rank == 256
    assert nbytes < 400e6


class Waits(TorchDispatchMode):
    """The operators that would make the host wait for a GPU."""

    NAMES = (
        "_local_scalar_dense",
        "nonzero",
        "aten.index.",
        "equal",
        "eigh",
        "svd",
        "check_errors",
    )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not any(name in str(func) for name in self.NAMES), func
        return func(*args, **(kwargs or {}))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in (samples, accumulator):
        monkeypatch.setattr(module, "is_free_to_read", lambda device: False)


@each_method
@pytest.mark.parametrize("old_rank", [0, 4])
def test_on_a_gpu_no_batch_waits(method, old_rank, as_on_a_gpu):
    x, keep, old = spectrum(1500, 0.6), torch.rand(1500) < 0.7, random_basis(WIDTH, old_rank)
    builder = BasisBuilder(WIDTH, old, method=method, max_rank=RANK + old_rank)
    builder.add(x[:300], keep[:300])  # sets up
    with Waits():
        for part in (slice(300, 310), slice(310, 900), slice(900, None)):
            builder.add(x[part].masked_fill(~keep[part, None], torch.nan), keep[part].long())
    assert_same_span(builder.finish().basis, update_basis(x[keep], old))


@each_method
@pytest.mark.parametrize("count", [5, 600])
@pytest.mark.parametrize(("sample", "mask", "cause"), [(torch.nan, 1, "NaN"), (1, 2, "mask has")])
def test_on_a_gpu_faults_come_out_at_the_end(method, count, sample, mask, cause, as_on_a_gpu):
    builder = BasisBuilder(WIDTH, method=method, max_rank=RANK)
    builder.add(torch.full((count, WIDTH), float(sample)), torch.full((count,), mask))
    builder.add(spectrum(count, 0.5))
    with pytest.raises(ValueError, match=cause):
        builder.finish()


@each_method
@pytest.mark.gpu
def test_on_a_real_gpu_no_batch_waits(method):
    x, old = spectrum(1500, 0.6).cuda(), random_basis(WIDTH, 4).cuda()
    builder, keep = BasisBuilder(WIDTH, old, method=method, max_rank=14), x[:, 0] > 0
    builder.add(x[:300], keep[:300])
    torch.cuda.set_sync_debug_mode("error")
    try:
        builder.add(x[300:], keep[300:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_span(builder.finish().basis.cpu(), update_basis(x[keep].cpu(), old.cpu()))


@pytest.mark.slow
@pytest.mark.host
def test_a_gpus_default_passes_over_a_kernel_that_disagrees(monkeypatch):
    def choose(by_rule):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: by_rule)
        return select.Chooser(None, torch.device("cpu")).for_bases(72, 512).name

    monkeypatch.setattr(select, "gpu_backends", lambda device: ["cpu", "triton"])
    monkeypatch.setattr(trials, "_GRAM_SHAPE", (70, 72, 24))
    forget = select.autotuner.cache_clear
    forget()
    assert choose(by_rule=True) == "cpu"
    forget()
    monkeypatch.setattr(CpuBackend, "add_gram", lambda self, job: None)
    with pytest.warns(GPMWarning, match="'cpu' is not used for bases") as caught:
        assert choose(by_rule=True) == "triton"
    assert len(caught) == 1
    assert choose(by_rule=False) in ("triton", "torch")
    forget()
