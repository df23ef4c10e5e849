"""How backends are found, named and described, and what the C++ one promises besides results."""

import pytest
import torch
from support import each_dtype, each_orientation, oriented, random_basis, run_python, same_bits
from torch.profiler import ProfilerActivity, profile

import gpm_fast
from gpm_fast import Projector
from gpm_fast._backends.cpu import launcher


@pytest.fixture
def native_calls(monkeypatch):
    """The instruction set and the number of jobs of each call into the C++ kernels."""
    native, seen = launcher._native(), []
    run = native.run

    def watched(isa, jobs, *rest):
        seen.append((isa, len(jobs)))
        run(isa, jobs, *rest)

    monkeypatch.setattr(native, "run", watched)
    return seen


def test_available_backends():
    assert {"cpu", "torch", "reference"} <= set(gpm_fast.available_backends("cpu"))
    assert "cuda" not in gpm_fast.available_backends(torch.device("cpu"))
    assert gpm_fast.available_backends("cuda:99") == []


def test_the_default_makes_one_native_call_for_all_layers(native_calls):
    projector = Projector([random_basis(16, k) for k in (2, 5, 13)], dims=[-1, 0, -1])
    projector.project_([torch.randn(4, 16), torch.randn(16, 9).half(), torch.randn(16)])
    assert [jobs for _, jobs in native_calls] == [3]


def test_each_instruction_set_can_be_forced(native_calls, monkeypatch):
    instruction_sets = launcher._native().instruction_sets()
    for isa in instruction_sets:
        monkeypatch.setenv("GPM_FAST_CPU_ISA", isa)
        gpm_fast.project(torch.randn(4, 16), random_basis(16, 2), backend="cpu")
    assert [isa for isa, _ in native_calls] == instruction_sets
    monkeypatch.setenv("GPM_FAST_CPU_ISA", "sve")
    with pytest.raises(ValueError, match=r"GPM_FAST_CPU_ISA is 'sve'.*plain"):
        Projector([random_basis(16, 2)])


def test_the_environment_names_a_backend_and_the_argument_wins(monkeypatch):
    bases = [random_basis(8, 2)]
    monkeypatch.setenv("GPM_FAST_BACKEND", "torch")
    assert "torch (mm + addmm_); named by GPM_FAST_BACKEND" in Projector(bases).describe()
    assert "fused C++" in Projector(bases, backend="cpu").describe()
    monkeypatch.setenv("GPM_FAST_BACKEND", "fast")
    with pytest.raises(ValueError, match="GPM_FAST_BACKEND is 'fast'; expected one of cpu"):
        Projector(bases)


def test_a_named_backend_never_falls_back():
    basis = random_basis(8, 2)
    with pytest.raises(RuntimeError, match="backend 'cuda' cannot run on cpu"):
        Projector([basis], backend="cuda")
    with pytest.raises(TypeError, match=r"backend 'cpu' has no kernel for dtype torch\.float64"):
        gpm_fast.project(torch.randn(8).double(), basis, backend="cpu")


def test_describe_has_a_line_for_each_layer():
    projector = Projector([random_basis(8, k) for k in (0, 2, 6, 8, 2)])
    projector.project_([None] * 4 + [torch.randn(8).double()])
    expected = ["nothing is protected", "fused C++", "complement of rank 2", "every", "no fp64"]
    for line, words in zip(projector.describe().splitlines(), expected, strict=True):
        assert words in line


def test_a_basis_given_twice_is_packed_once(monkeypatch):
    packed, pack = [], launcher.CpuBackend.pack
    monkeypatch.setattr(launcher.CpuBackend, "pack", lambda *a: packed.append(1) or pack(*a))
    projector = Projector([random_basis(8, 2)] * 3, backend="cpu")
    for _ in range(2):
        projector.project_(list(torch.randn(3, 4, 8)))
    assert len(packed) == 1


@each_orientation
def test_the_bits_do_not_depend_on_the_threads(dim):
    basis, g = random_basis(300, 37), oriented(torch.randn(700, 300), dim)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(gpm_fast.project(g, basis, dim=dim, backend="cpu"))
    assert all(same_bits(results[0], other) for other in results[1:])


@pytest.fixture(scope="module")
def large():
    return torch.randn(4096, 1024), torch.eye(1024)[:, :400]


@each_dtype
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("view", [lambda g: g, lambda g: g.T, lambda g: g.view(-1, 2048)[:, ::2]])
def test_a_step_allocates_nothing_of_the_size_of_a_gradient(large, backend, dtype, view):
    g = view(large[0].to(dtype, copy=True))
    projector = Projector([large[1]], dims=g.shape.index(1024), backend=backend)
    anchors = projector.anchors([g])
    # The projection may pack a form of the basis of its own, once. A few vectors are enough for it.
    projector.project_([g.narrow(1 - g.shape.index(1024), 0, 32)])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        projector.project_([g])
        projector.restore_([g], anchors)
        torch.empty(100)  # shows that the profiler sees allocations
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) <= g.nbytes / 4


def test_import_and_a_cpu_step_load_nothing_heavy():
    program = (
        "import sys, torch, gpm_fast\n"
        "gpm_fast.Projector([torch.eye(4)[:, :1]]).project_([torch.ones(4)])\n"
        "print([name for name in ('triton', 'transformers', 'sklearn') if name in sys.modules],"
        " torch.cuda.is_initialized())"
    )
    assert run_python("-c", program).stdout.strip() == "[] False"
