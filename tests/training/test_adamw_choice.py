"""The check and the timing that a fused kernel must pass before a GPU uses it."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import BOUNDS, random_basis

from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Mode
from gpm_fast._backends.rule import UpdateKind
from gpm_fast._backends.self_check import Scratch
from gpm_fast._projection import adamw_choice
from gpm_fast._projection.engine import Engine, LayerSpec
from gpm_fast._training.adamw import ADAMW

pytestmark = pytest.mark.host


class Forgetful(CpuBackend):
    """Its whole step leaves out the restore."""

    def prepare_update(self, jobs, precision):
        def launch(step):
            for job, weight in zip(jobs, step.weights, strict=True):
                anchoring = job.restore.problem._replace(mode=Mode.ANCHOR)
                self.prepare([job.restore._replace(problem=anchoring)])([weight])
            CpuBackend.prepare_update(self, jobs, precision)(step)

        return launch


@pytest.mark.parametrize("dtype", BOUNDS)
def test_the_check_before_use_on_a_gpu_passes_a_sound_kernel_and_no_other(dtype):
    cpu = torch.device("cpu")
    specs = [LayerSpec(str(dim), random_basis(200, 3), dim, cpu) for dim in (1, 0)]
    weights = [torch.zeros(40, 200, dtype=dtype), torch.zeros(200, 33, dtype=dtype)]
    pairs = zip(Engine(specs, None).layers, weights, strict=True)
    group = [(layer, layer.problem(weight, Mode.RESTORE)[0]) for layer, weight in pairs]
    fusion = adamw_choice._by_autotuner(CpuBackend(cpu), group, UpdateKind(ADAMW))
    assert re.match(
        r"checked, and fastest \[(cpu|three steps) .* ms, .* ms\]$",
        getattr(fusion, "reason", fusion),
    )
    with pytest.raises(ArithmeticError, match="past the bound"):
        adamw_choice._Trial(group, UpdateKind(ADAMW)).fused(Forgetful(cpu), False)


@pytest.mark.parametrize("dim", [1, 0])
def test_a_gpus_trial_has_every_layers_vectors_in_bounded_memory(monkeypatch, dim):
    class Counting(CpuBackend):
        def prepare_update(self, jobs, precision):
            vectors.append(sum(job.restore.problem.layout.count for job in jobs))
            return super().prepare_update(jobs, precision)

    def adamw(update, options):
        weights = update.weights
        vectors.append(sum(map(len, weights)))
        assert weights[0].untyped_storage().nbytes() <= 64_000
        ADAMW.unfused_step(update, options)

    monkeypatch.setattr(adamw_choice, "Scratch", partial(Scratch, scratch_bytes=64_000))
    kind = UpdateKind(replace(ADAMW, unfused_step=adamw))
    cpu, vectors, shapes = torch.device("cpu"), [], [(700, 16), (40, 24)] * 4
    specs = [LayerSpec(str(i), random_basis(d, 3), dim, cpu) for i, (_, d) in enumerate(shapes)]
    weights = [torch.zeros(shape if dim else shape[::-1]) for shape in shapes]
    pairs = zip(Engine(specs, None).layers, weights, strict=True)
    trial = adamw_choice._Trial([(x, x.problem(w, Mode.RESTORE)[0]) for x, w in pairs], kind)
    trial.fused(Counting(cpu), False)()
    trial.separate()()
    assert vectors == [4 * 740] * len(vectors)
    assert len(vectors) >= 3
    with pytest.raises(ArithmeticError, match="past the bound"):
        trial.fused(Forgetful(cpu), False)
