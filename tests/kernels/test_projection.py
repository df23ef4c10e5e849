"""The shared suite for projection: every case runs on every backend."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BOUNDS,
    assert_projected,
    each_dtype,
    each_orientation,
    exact,
    oriented,
    random_basis,
    relative,
    same_bits,
)
from support.cases import costly_cases

import gpm_fast


@each_dtype
def test_worked_example(target, dtype):
    g = torch.tensor([[3.0, 1.0], [4.0, 0.0]], dtype=dtype)
    out = target.project(g, torch.full((2, 1), 0.5**0.5))
    assert relative(out - torch.tensor([[1, -1], [2, -2]]), g) <= BOUNDS[dtype]
    assert target.project(g, torch.eye(2)).tolist() == [[0, 0], [0, 0]]


@each_dtype
@each_orientation
@pytest.mark.parametrize(
    ("count", "width", "rank"),
    [
        (1, 2, 1),
        (7, 13, 3),
        (64, 128, 16),
        (67, 259, 17),
        (40, 192, 50),
        (33, 256, 128),
        (33, 300, 141),
        (35, 100, 51),
        (9, 100, 99),
        (8, 400, 250),
    ],
)
def test_matches_the_exact_projector(target, dtype, dim, count, width, rank):
    basis = random_basis(width, target.fitting(rank))
    g = oriented(torch.randn(count, width), dim).to(dtype)
    out = target.project(g, basis, dim)
    assert_projected(out, g, basis, dim)
    assert relative(out.movedim(dim, -1).double() @ basis.double(), g) <= BOUNDS[dtype]


@each_dtype
@each_orientation
@pytest.mark.parametrize("rank", [3, 80])
def test_the_span_vanishes_and_the_rest_stays(target, dtype, dim, rank):
    axes = random_basis(96, 96)
    basis = axes[:, :rank]
    inside = oriented(torch.randn(20, rank) @ basis.T, dim).to(dtype)
    assert_projected(target.project(inside, basis, dim), inside, basis, dim)
    once = target.project(oriented(torch.randn(20, 96), dim).to(dtype), basis, dim)
    assert_projected(target.project(once, basis, dim), once, basis, dim)


@given(data=st.data())
def test_any_view_is_projected_and_nothing_around_it(target, data):
    shape = data.draw(st.lists(st.integers(0, 9), max_size=2))
    width = data.draw(st.integers(1, 70))
    dim = data.draw(st.integers(0, len(shape)))
    shape.insert(dim, width)
    steps = [data.draw(st.sampled_from([1, 1, 2])) for _ in shape]
    margins = [data.draw(st.integers(0, 3)) for _ in shape]
    order = data.draw(st.permutations(range(len(shape))))
    dtype = data.draw(st.sampled_from(list(BOUNDS)))
    torch.manual_seed(width)
    basis = random_basis(width, data.draw(st.integers(0, width)))

    def view(whole):
        cuts = zip(shape, steps, margins, strict=True)
        return whole[tuple(slice(m, m + n * s, s) for n, s, m in cuts)]

    sizes = [n * s + 2 * m for n, s, m in zip(shape, steps, margins, strict=True)]
    whole = torch.empty_permuted(sizes, order, dtype=dtype, device=target.device)
    whole.fill_(torch.nan)  # a stray read would show in the result
    g = torch.randn(shape).to(dtype)
    view(whole).copy_(g)
    before = whole.clone()
    target.projector([basis], dim).project_([view(whole)])
    assert_projected(view(whole), g, basis, dim)
    view(whole).copy_(g)
    assert same_bits(whole, before)


@each_dtype
@each_orientation
@pytest.mark.parametrize("offset", [0, 1, 3])
def test_views_of_a_flat_buffer_leave_their_guard_zones(target, dtype, dim, offset):
    basis = random_basis(72, 9)
    flat = torch.randn(6000, device=target.device).to(dtype)
    before = flat.clone()
    inside = slice(1024 + offset, 1024 + offset + 40 * 72)
    shape = (40, 72) if dim else (72, 40)
    target.projector([basis], dim).project_([flat[inside].view(shape)])
    assert_projected(flat[inside].view(shape), before[inside].view(shape), basis, dim)
    flat[inside] = before[inside]
    assert same_bits(flat, before)


def test_layers_of_one_call_may_differ_in_everything(target):
    layers = [
        ((70, 48), -1, 5, torch.float32),
        ((48, 70), 0, 5, torch.float32),
        ((33, 64), 1, 7, torch.float32),
        ((100, 20), -1, 15, torch.float32),
        ((3, 40, 5), 1, 30, torch.bfloat16),
        ((0, 16), -1, 4, torch.float16),
        ((16,), 0, 4, torch.float16),
        ((5, 8), -1, 8, torch.bfloat16),
        ((70, 150), -1, 70, torch.float32),
        ((40, 300), -1, target.fitting(140), torch.float32),
        ((5, 8), -1, 0, torch.float32),
    ]
    bases = [random_basis(shape[dim], rank) for shape, dim, rank, _ in layers]
    dims = [dim for _, dim, _, _ in layers]
    projector = target.projector([*bases, bases[0]], [*dims, -1])
    for _ in range(2):  # each step brings tensors at new addresses
        grads = [torch.randn(shape).to(dtype) for shape, _, _, dtype in layers]
        outs = [g.to(target.device, copy=True) for g in grads]
        projector.project_([*outs, None])
        for out, g, basis, dim in zip(outs, grads, bases, dims, strict=True):
            assert_projected(out, g, basis, dim)


def test_a_layer_may_change_dtype_and_layout_between_calls(target):
    basis = random_basis(24, 5)
    projector = target.projector([basis])
    for g in (torch.randn(9, 24), torch.randn(24, 9).T, torch.randn(3, 24).half()):
        out = g.to(target.device, copy=True)
        projector.project_([out])
        assert_projected(out, g, basis)


@costly_cases(("dtype",), [(dtype,) for dtype in BOUNDS], interpreted=[])
def test_rows_at_a_rank_for_which_they_are_copied(target, dtype):
    basis = random_basis(1100, target.fitting(515))
    g = torch.randn(7, 1100).to(dtype)
    assert_projected(target.project(g, basis), g, basis, -1)


def basis_with_constant_column(width, rank):
    columns = torch.randn(width, rank, dtype=torch.float64)
    columns[:, 0] = 1
    return torch.linalg.qr(columns).Q.float()


@costly_cases(
    ("dim", "count", "rank"),
    [(dim, *shape) for dim in (-1, 0) for shape in [(4, 1), (1, 16), (20, 50)]],
    interpreted=[0, 5],
)
def test_constant_rows_of_the_widest_layers(target, dim, count, rank):
    basis = basis_with_constant_column(14_336, rank)
    g = oriented(torch.linspace(0.1, 1.37, count)[:, None].expand(count, 14_336), dim)
    assert_projected(target.project(g, basis, dim), g, basis, dim)


@pytest.mark.slow
@costly_cases(("dtype", "dim"), list(product(BOUNDS, (-1, 0))), interpreted=[0, 3, 4])
def test_random_rows_of_the_widest_layers(target, dtype, dim):
    basis = random_basis(14_336, 20)
    g = oriented(torch.randn(8, 14_336) + 50 * torch.randn(8, 20) @ basis.T, dim).to(dtype)
    assert_projected(target.project(g, basis, dim), g, basis, dim)


@costly_cases(("dim",), [(-1,), (0,)], interpreted=[0])
def test_constant_rows_as_wide_as_a_vocabulary(target, dim):
    basis = basis_with_constant_column(50_257, 2)
    g = oriented(torch.tensor([[0.1], [1.37]]).expand(2, 50_257), dim)
    assert_projected(target.project(g, basis, dim), g, basis, dim)


OVERFLOWING = [(torch.half, 1100), (torch.half, 4e4), (torch.bfloat16, 1e38), (torch.float32, 1e38)]


@costly_cases(
    ("dim", "dtype", "size"),
    [(dim, *case) for dim in (-1, 0) for case in OVERFLOWING],
    interpreted=[0, 2, 5, 7],
    slow=False,
)
def test_loss_scaled_rows_whose_coefficients_overflow_the_dtype(target, dim, dtype, size):
    basis = basis_with_constant_column(4096, 8)
    rows = size * (1 + 0.1 * torch.randn(5, 4096, dtype=torch.float64))
    g = oriented(rows, dim).to(dtype)
    assert (rows @ basis.double()).abs().max() > torch.finfo(dtype).max
    assert_projected(target.project(g, basis, dim), g, basis, dim)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float16, [1e-3, 1e4]), (torch.bfloat16, [1e-30, 1e30]), (torch.float32, [1e-30, 1e30])],
)
def test_a_small_row_beside_a_large_one_keeps_its_accuracy(target, dtype, sizes):
    basis = random_basis(64, 20)
    g = (torch.randn(2, 64) * torch.tensor(sizes)[:, None]).to(dtype)
    for out, row in zip(target.project(g, basis), g, strict=True):
        assert_projected(out, row, basis)


@each_dtype
def test_rank_zero_keeps_every_bit(target, dtype):
    g = torch.tensor([[1.5, -0.0, torch.nan, -torch.inf]], dtype=dtype)
    assert same_bits(target.project(g, torch.empty(4, 0)), g)


@each_dtype
def test_full_rank_gives_exact_zeros(target, dtype):
    g = torch.randn(5, 33).to(dtype)
    assert same_bits(target.project(g, random_basis(33, 33)), torch.zeros_like(g))


@each_dtype
@each_orientation
@pytest.mark.parametrize("rank", [0, 1, 18, 30, 37])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
def test_a_non_finite_row_stays_so_and_touches_no_other(target, dtype, dim, rank):
    # With unit vectors most products are by zero, which must not hide the fault.
    for basis in (random_basis(37, rank), torch.eye(37)[:, :rank]):
        clean = torch.randn(9, 37).to(dtype)
        dirty = clean.clone()
        dirty[1, 0], dirty[4, 36], dirty[8, 20] = torch.nan, torch.inf, -torch.inf
        expected, out = (
            target.project(oriented(g, dim), basis, dim).movedim(dim, -1) for g in (clean, dirty)
        )
        finite = out.isfinite().all(dim=1)
        assert (~finite).nonzero().flatten().tolist() == [1, 4, 8]
        assert same_bits(out[finite], expected[finite])


@each_orientation
def test_the_same_call_gives_the_same_bits(target, dim):
    basis, g = random_basis(200, 21), oriented(torch.randn(130, 200), dim)
    assert same_bits(target.project(g, basis, dim), target.project(g, basis, dim))


def test_autocast_does_not_lower_the_precision(target):
    basis, g = random_basis(300, 21), torch.randn(30, 300)
    with torch.autocast(target.device, dtype=torch.bfloat16):
        out = target.project(g, basis)
    assert_projected(out, g, basis)


@pytest.mark.parametrize("basis_dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rank", [10, 50])
def test_a_rounded_basis_is_made_orthonormal_again(target, basis_dtype, rank):
    basis, g = random_basis(64, rank, basis_dtype), torch.randn(10, 64)
    assert_projected(target.project(g, basis), g, basis)


@each_dtype
@pytest.mark.parametrize("rank", [0, 5, 20, 24])
def test_one_off_calls(target, dtype, rank):
    basis = random_basis(24, rank).to(target.device)
    g = torch.randn(3, 24, 2, device=target.device).to(dtype)
    before = g.clone()
    out = gpm_fast.project(g, basis, dim=1, backend=target.backend)
    assert_projected(out, g, basis, 1)
    assert same_bits(g, before)
    assert out.data_ptr() != g.data_ptr()
    assert gpm_fast.project_(g, basis, dim=1, backend=target.backend) is g
    assert same_bits(g, out)


def test_a_lazily_negated_view(target):
    basis = random_basis(12, 3)
    g = torch.randn(4, 12, dtype=torch.complex64, device=target.device).conj().imag
    before = g.clone()
    target.projector([basis]).project_([g])
    assert_projected(g, before, basis)


@pytest.mark.parametrize("backend", [None, "torch", "reference"])
@pytest.mark.parametrize("rank", [7, 33])
def test_fp64(backend, rank):
    basis, g = random_basis(40, rank), torch.randn(9, 40, dtype=torch.float64)
    out = g.clone()
    gpm_fast.Projector([basis], backend=backend).project_([out])
    assert relative(out - exact(g, basis), g) < 1e-14
