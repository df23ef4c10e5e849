"""The `torch` backend does little more than `mm` + `addmm_`, and still keeps the error bounds."""

from collections import Counter

import pytest
import torch
from support import assert_projected, each_orientation, oriented, random_basis, relative
from torch.utils._python_dispatch import TorchDispatchMode

from gpm_fast import Projector, project
from gpm_fast._backends import pytorch
from gpm_fast._backends.interface import Job, Layout, Mode, Problem, packed_rows
from gpm_fast._backends.pytorch import TorchBackend

pytestmark = pytest.mark.host
CPU, META = torch.device("cpu"), torch.device("meta")
LLAMA_BLOCK = [*((m, 4096) for m in (4096, 1024, 1024, 4096, 14_336, 14_336)), (4096, 14_336)]


class Operations(TorchDispatchMode):
    """Counts the operations that a GPU would launch a kernel for."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self.counts[operation.overloadpacket.__name__] += 1
        return operation(*arguments, **options or {})


def operations(shapes, rank, dtype, transposed=False, device=META):
    """The operations of one steady projection."""
    backend, jobs, tensors = TorchBackend(device), [], []
    for count, width in shapes:
        layout = Layout(count, width, count if transposed else width, transposed)
        problem = Problem(layout, dtype, True, rank, Mode.REMOVE)
        jobs.append(
            Job(problem, backend.pack(torch.zeros(width, rank, device=device), problem), None)
        )
        tensors.append(torch.zeros(count * width, dtype=dtype, device=device))
    launch = backend.prepare(jobs)
    launch(tensors)
    with Operations() as counted:
        launch(tensors)
    return counted.counts


@pytest.fixture
def blas(monkeypatch):
    """Scripts the error that the probe finds for each product."""
    errors = {}
    pytorch.exact_product.cache_clear()
    monkeypatch.setattr(pytorch, "worst_error", lambda product, *_: errors.get(product, 1))
    yield errors
    pytorch.exact_product.cache_clear()


@pytest.mark.parametrize("transposed", [False, True])
def test_llama_takes_three_or_four_operations_for_a_layer_in_fp32(transposed):
    counts = operations(LLAMA_BLOCK * 2, 50, torch.float32, transposed)
    assert counts == dict.fromkeys(["bmm", "sum", "addmm_"], 14) | {"mul": 2}


def test_large_ranks_take_one_large_product_for_each_chunk(blas):
    blas[pytorch.accumulated] = 0
    counts = operations([(4096, 4096)], 1638, torch.float32)
    assert counts == {"mul": 1, "mm": 1, "addmm_": 16}


def test_tf32_and_bf16_take_the_plain_pair(monkeypatch):
    monkeypatch.setattr(pytorch, "allows_tf32", lambda device: True)
    monkeypatch.setattr(pytorch, "matrix_unit_dtypes", lambda device: (torch.bfloat16,))
    assert operations(LLAMA_BLOCK, 16, torch.float32) == {"mm": 7, "addmm_": 7}
    assert operations(LLAMA_BLOCK, 50, torch.bfloat16) == {"mm": 7, "addmm_": 7}


def test_a_cpu_takes_the_plain_pair_where_its_blas_is_exact_enough(blas):
    assert operations([(128, 128)], 16, torch.float32, device=CPU) == {"mm": 1, "addmm_": 1}
    blas[pytorch.plain] = 0
    assert operations([(1100, 3072)], 8, torch.float32, device=CPU) == {"mm": 1, "addmm_": 1}


def one_chain(matrix, basis):
    sums = matrix.new_zeros(len(matrix), basis.shape[1])
    for column, row in zip(matrix.T, basis, strict=True):
        sums.addr_(column, row)
    return sums


@pytest.mark.parametrize(("width", "is_exact"), [(256, True), (384, False)])
def test_the_probe_tells_a_chain_that_is_too_long(width, is_exact):
    error = pytorch.worst_error(one_chain, packed_rows(64, width), 16, CPU)
    assert (error <= pytorch._PROBE_BOUND) == is_exact


@pytest.mark.parametrize("product", [pytorch.accumulated, pytorch.batched])
@each_orientation
def test_each_product_takes_a_ragged_slice(product, dim):
    matrix = oriented(torch.randn(9, 600), dim).movedim(dim, -1)[2:7]
    basis = torch.randn(600, 3)
    expected = matrix.double() @ basis.double()
    assert relative(product(matrix, basis) - expected, expected) < 1e-6


@each_orientation
@pytest.mark.parametrize(("count", "rank"), [(300, 1), (300, 2), (1, 300), (1030, 16), (64, 50)])
def test_every_constant_vector_keeps_the_bound_on_this_blas(dim, count, rank):
    columns = torch.randn(1600, rank, dtype=torch.float64)
    columns[:, 0] = 1
    basis = torch.linalg.qr(columns).Q.float()
    g = oriented((1 + torch.rand(count, 1)).expand(count, 1600), dim)
    projector = Projector([basis], dims=dim, backend="torch")
    for threads in (2, 1):  # BLAS may sum in another way
        torch.set_num_threads(threads)
        projector.project_([out := g.clone()])
        assert (out.norm(dim=dim) / g.norm(dim=dim)).max() <= 5e-6


def test_a_lower_matmul_precision_does_not_reach_the_cpus_products(monkeypatch):
    seen, mm, setting = [], torch.mm, torch.backends.mkldnn.matmul
    monkeypatch.setattr(torch, "mm", lambda *a: seen.append(setting.fp32_precision) or mm(*a))
    basis, g = random_basis(64, 20), torch.randn(40, 64)
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        out = project(g, basis, backend="torch")
        assert (seen, setting.fp32_precision) == (["ieee"], "bf16")
    finally:
        setting.fp32_precision = before
    assert_projected(out, g, basis)


def test_the_cpus_precision_goes_on_following_torchs_global_switch():
    setting = torch.backends.mkldnn.matmul
    before, setting.fp32_precision = setting.fp32_precision, "none"
    try:
        torch.backends.fp32_precision = "tf32"
        project(torch.randn(40, 64), random_basis(64, 20), backend="torch")
        assert setting.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert setting.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision, setting.fp32_precision = "none", before
