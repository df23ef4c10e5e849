"""The shared suite for the kernels that sum samples: every case runs on every backend."""

import pytest
import torch
from support import each_dtype, random_basis, relative, same_bits

from gpm_fast import BasisBuilder
from gpm_fast._backends.registry import make_backend
from gpm_fast._bases.samples import Piece, rows_and_peaks

BOUND = 1e-6


def summed(target, rows, mask=None, probe=None, normalize=False):
    """The sums, which lie between guard zones, and each row's energy."""
    backend, width = make_backend(target.backend, torch.device(target.device)), rows.shape[1]
    columns = width if probe is None else probe.shape[1]
    whole = torch.zeros(width + 2, columns, dtype=torch.float64, device=target.device)
    probe = None if probe is None else probe.to(target.device, backend.gram_dtype)
    piece = Piece.scaled(
        *rows_and_peaks("test", rows.to(target.device), mask), normalize, backend.dtypes
    )
    energies = piece.add_to(backend, whole[1:-1], probe)
    assert not whole[[0, -1]].any()
    return (whole[1:-1].tril() if probe is None else whole[1:-1]).cpu(), energies.cpu()


def assert_summed(target, rows, mask=None, probe=None, normalize=False):
    x = (rows if mask is None else rows.where(mask[:, None], 0)).cpu().double()
    x = torch.nn.functional.normalize(x, eps=1e-300) if normalize else x
    expected = (x.T @ x).tril() if probe is None else x.T @ (x @ probe.double())
    sums, energies = summed(target, rows, mask, probe, normalize)
    assert relative(sums - expected, expected) <= BOUND
    torch.testing.assert_close(energies, x.square().sum(dim=1), rtol=BOUND, atol=0)


@each_dtype
@pytest.mark.parametrize("normalize", [False, True], ids=["plain", "normalized"])
@pytest.mark.parametrize(
    ("count", "width", "columns"), [(1, 1, None), (37, 141, None), (3, 5, 2), (131, 70, 133)]
)
def test_ragged_sizes_with_poison_around_and_under_the_mask(
    target, dtype, normalize, count, width, columns
):
    whole = torch.full((count, width + 3), torch.nan, dtype=dtype, device=target.device)
    rows, mask = whole[:, 1:-2], torch.arange(count) % 3 != 1
    rows.copy_(torch.randn(count, width).where(mask[:, None], torch.inf))
    rows[2:3] = 0
    probe = columns and torch.randn(width, columns)
    assert_summed(target, rows, mask.to(target.device), probe, normalize)


@pytest.mark.parametrize("columns", [None, 3])
def test_many_constant_rows(target, columns):
    assert_summed(target, torch.full((2100, 9), 1.37), probe=columns and torch.randn(9, columns))


def test_constant_rows_of_the_widest_layers(target):
    count = 14_336 if target.backend != "triton" or target.device != "cpu" else 2048
    assert_summed(target, torch.full((2, count), 1.37), probe=torch.randn(count, 8))


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 1e4), (torch.bfloat16, 3e37), (torch.float32, 1e-36)]
)
@pytest.mark.parametrize("normalize", [False, True], ids=["plain", "normalized"])
def test_squares_that_leave_the_dtype(target, dtype, size, normalize):
    assert_summed(target, (size * torch.randn(20, 12)).to(dtype), normalize=normalize)


def test_normalized_rows_may_differ_by_any_factor(target):
    rows = torch.randn(3, 10) * torch.tensor([[1e-35], [1.0], [1e35]])
    assert_summed(target, rows, probe=torch.randn(10, 4), normalize=True)


def test_the_product_alone(target):
    backend = make_backend(target.backend, torch.device(target.device))
    rows, matrix = (torch.randn(n, 70, dtype=backend.gram_dtype) for n in (135, 70))
    product = Piece.plain(rows.to(target.device)).times(backend, matrix.to(target.device))
    assert relative(product.cpu() - rows.double() @ matrix.double(), product.cpu()) <= BOUND


def test_the_same_call_gives_the_same_bits(target):
    rows, probe = torch.randn(140, 70), torch.randn(70, 9)
    first, _ = summed(target, rows, probe=probe)
    torch.set_num_threads(1 if target.backend == "cpu" else 2)
    assert same_bits(first, summed(target, rows, probe=probe)[0])


@pytest.mark.parametrize("method", ["exact", "randomized", "incremental"])
def test_a_later_task_through_each_method(target, method):
    axes = random_basis(150, 135)
    samples = torch.randn(260, 135) * torch.tensor([0.1] * 130 + [1] * 5) @ axes.T
    old, options = axes[:, :130].to(target.device), {"method": method, "backend": target.backend}
    builder = BasisBuilder(150, old, threshold=0.99, max_rank=138, **options)
    builder.add(samples.to(target.device))
    basis = builder.finish().basis.cpu()
    torch.testing.assert_close(basis @ basis.T, axes @ axes.T, atol=1e-5, rtol=0)
