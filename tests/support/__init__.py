"""What the test files share: the backends under test, inputs, and the error bounds."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import gpm_fast
from gpm_fast import reference
from gpm_fast._backends.cuda.config import MAX_RANK
from gpm_fast._backends.registry import find_backend
from support.interpreter import streamline_interpreter

ROOT = Path(__file__).parents[2]
EXTRA = Path(sys.prefix, "extra")  # where `make test` puts the oldest Triton, and CUTLASS
ON_TWIN = "GPM_FAST_TEST_TWIN" in os.environ
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448}
BOUNDS = {torch.float32: 5e-6, torch.bfloat16: 1.2e-2, torch.float16: 1.5e-3}

each_dtype = pytest.mark.parametrize("dtype", BOUNDS, ids=["fp32", "bf16", "fp16"])
each_orientation = pytest.mark.parametrize("dim", [-1, 0], ids=["rows", "columns"])


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    isa: str | None = None

    def __str__(self):
        return "-".join(filter(None, [self.backend, self.isa, self.device != "cpu" and "gpu"]))

    def require(self):
        found = find_backend(self.backend, torch.device(self.device))
        if isinstance(found, str):
            pytest.skip(f"{self}: {found}")
        if self.is_interpreted:
            streamline_interpreter()

    @property
    def is_interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    def fitting(self, rank):
        """The rank itself, or the largest that the backend takes."""
        return min(rank, MAX_RANK) if self.backend == "cuda" else rank

    def fitting_step(self, rank):
        """The rank itself, or the largest at which the backend takes the step of any layer."""
        return min(rank, 64) if self.backend == "triton" else rank

    def projector(self, bases, dims=None):
        bases = [basis.to(self.device) for basis in bases]
        return gpm_fast.Projector(bases, dims=dims, backend=self.backend)

    def project(self, g, basis, dim=-1):
        """Through a Projector, on a copy; the result comes back to the CPU."""
        out = g.to(self.device, copy=True)
        self.projector([basis], dim).project_([out])
        return out.cpu()


CUDA = Target("cuda", "cpu" if ON_TWIN else "cuda")


def targets():
    if ON_TWIN:
        return [CUDA]
    cpu = find_backend("cpu", torch.device("cpu"))
    instruction_sets = [None] if isinstance(cpu, str) else cpu.instruction_sets
    found = [Target("reference"), Target("torch"), Target("torch", isa="matrix")]
    found += [Target("cpu", isa=isa) for isa in instruction_sets]
    if torch.cuda.is_available():
        return [*found, Target("torch", "cuda"), Target("triton", "cuda"), CUDA]
    return [*found, Target("triton")]


def random_basis(width, rank, dtype=torch.float32):
    return torch.linalg.qr(torch.randn(width, rank, dtype=torch.float64)).Q.to(dtype)


def oriented(rows, dim):
    """The rows of a matrix as the vectors along `dim` of a contiguous one."""
    return rows.movedim(-1, dim).contiguous()


def exact(g, basis, dim=-1):
    columns = torch.linalg.qr(basis.cpu().double()).Q
    return reference.project(g.cpu().double(), columns, dim=dim)


def relative(error, g):
    return (error.double().norm() / g.double().norm()).item()


def assert_projected(out, g, basis, dim=-1):
    assert out.dtype == g.dtype
    assert out.shape == g.shape
    if g.numel():
        assert relative(out.cpu() - exact(g, basis, dim), g.cpu()) <= BOUNDS[g.dtype]


def assert_restored(weight, start, moved, basis, dim=-1):
    """The protected part is that of `start`, and the free part that of `moved`."""
    start, moved = start.cpu().double(), moved.cpu().double()
    expected = start + exact(moved - start, basis, dim)
    assert relative(weight.cpu() - expected, moved) <= BOUNDS[weight.dtype]


def same_bits(a, b):
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.cpu().view(integer), b.cpu().view(integer))


def run(*command, cwd=None, check=True, **env):
    """Run a program as a user would, without the interpreter switch that the tests set."""
    base = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON_INT", "GPM_FAST"))}
    done = subprocess.run(
        [str(word) for word in command], cwd=cwd, env=base | env, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
