"""The check and the timing that a fused kernel must pass before a GPU uses it."""

import re
from functools import partial

import pytest
import torch
from support import BOUNDS, random_basis

from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Mode
from gpm_fast._backends.self_check import Scratch
from gpm_fast._projection import adamw_choice
from gpm_fast._projection.adamw_plan import shared_problem
from gpm_fast._projection.engine import Engine, LayerSpec

pytestmark = pytest.mark.host


class Forgetful(CpuBackend):
    """Its whole step leaves out the restore."""

    def prepare_adamw(self, jobs, precision):
        def launch(step):
            for job, weight in zip(jobs, step.weights, strict=True):
                anchoring = job.restore.problem._replace(mode=Mode.ANCHOR)
                self.prepare([job.restore._replace(problem=anchoring)])([weight])
            CpuBackend.prepare_adamw(self, jobs, precision)(step)

        return launch


@pytest.mark.parametrize("dtype", BOUNDS)
def test_the_check_before_use_on_a_gpu_passes_a_sound_kernel_and_no_other(dtype):
    cpu = torch.device("cpu")
    specs = [LayerSpec(str(dim), random_basis(200, 3), dim, cpu) for dim in (1, 0)]
    weights = [torch.zeros(40, 200, dtype=dtype), torch.zeros(200, 33, dtype=dtype)]
    pairs = zip(Engine(specs, None).layers, weights, strict=True)
    group = [(layer, shared_problem(layer, [weight] * 4)) for layer, weight in pairs]
    fusion = adamw_choice._by_autotuner(CpuBackend(cpu), group, "highest", False)
    assert re.match(r"checked, and fastest \[(cpu|three steps) .* ms, .* ms\]$", fusion.reason)
    with pytest.raises(ArithmeticError, match="past the bound"):
        adamw_choice._Trial(group).fused(Forgetful(cpu), "highest", False)


@pytest.mark.parametrize("dim", [1, 0])
def test_a_gpus_trial_has_every_layers_vectors_in_bounded_memory(monkeypatch, dim):
    class Counting(CpuBackend):
        def prepare_adamw(self, jobs, precision):
            vectors.append(sum(job.restore.problem.layout.count for job in jobs))
            return super().prepare_adamw(jobs, precision)

    def adamw(weights, *others, real=adamw_choice.adamw, **options):
        vectors.append(sum(map(len, weights)))
        assert weights[0].untyped_storage().nbytes() <= 64_000
        real(weights, *others, **options)

    monkeypatch.setattr(adamw_choice, "Scratch", partial(Scratch, scratch_bytes=64_000))
    monkeypatch.setattr(adamw_choice, "adamw", adamw)
    cpu, vectors, shapes = torch.device("cpu"), [], [(700, 16), (40, 24)] * 4
    specs = [LayerSpec(str(i), random_basis(d, 3), dim, cpu) for i, (_, d) in enumerate(shapes)]
    weights = [torch.zeros(shape if dim else shape[::-1]) for shape in shapes]
    pairs = zip(Engine(specs, None).layers, weights, strict=True)
    trial = adamw_choice._Trial([(x, shared_problem(x, [weight] * 4)) for x, weight in pairs])
    trial.fused(Counting(cpu), "highest", False)()
    trial.separate()()
    assert vectors == [4 * 740] * len(vectors)
    assert len(vectors) >= 3
    with pytest.raises(ArithmeticError, match="past the bound"):
        trial.fused(Forgetful(cpu), "highest", False)
