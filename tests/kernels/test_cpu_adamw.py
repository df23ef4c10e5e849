"""What only the `cpu` backend decides about the whole step."""

import pytest
import torch

from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Mode, Problem, packed_rows
from gpm_fast._backends.rule import UpdateKind
from gpm_fast._training.adamw import ADAMW

pytestmark = pytest.mark.host


@pytest.mark.parametrize("isa", CpuBackend(torch.device("cpu")).instruction_sets)
@pytest.mark.parametrize(
    ("dtype", "rank", "precision", "in_fp32", "with_bf16_products"),
    [
        (torch.float32, 16, "highest", None, None),
        (torch.float32, 384, "highest", None, None),
        (torch.float32, 460, "highest", "complement, of rank 308", "complement, of rank 308"),
        (torch.float32, 460, "medium", "complement", None),
        (torch.float32, 700, "medium", "complement", "complement"),
        (torch.half, 460, "medium", "complement", "complement"),
        (torch.bfloat16, 16, "highest", None, None),
        (torch.bfloat16, 300, "highest", None, None),
        (torch.bfloat16, 700, "highest", "complement", "complement"),
    ],
    ids=str,
)
def test_the_advice_names_what_makes_three_steps_faster(
    monkeypatch, isa, dtype, rank, precision, in_fp32, with_bf16_products
):
    monkeypatch.setenv("GPM_FAST_CPU_ISA", isa)
    backend = CpuBackend(torch.device("cpu"))
    problem = Problem(packed_rows(3072, 768), dtype, True, rank, Mode.RESTORE)
    advice = backend.update_advice(problem, UpdateKind(ADAMW, precision))
    wanted = with_bf16_products if isa == "avx512bf16" else in_fp32
    assert advice is None if wanted is None else wanted in advice
    assert backend.update_refusal(problem, UpdateKind(ADAMW)) is None


@pytest.mark.parametrize("isa", CpuBackend(torch.device("cpu")).instruction_sets)
def test_only_a_lower_precision_gives_fp32_weights_the_bf16_products(monkeypatch, isa):
    monkeypatch.setenv("GPM_FAST_CPU_ISA", isa)
    backend = CpuBackend(torch.device("cpu"))
    problem = Problem(packed_rows(8, 64), torch.float32, True, 4, Mode.RESTORE)
    exact = isa.removesuffix("bf16")
    assert (
        backend.describe_update(problem, UpdateKind(ADAMW, "highest"))
        == f"cpu (fused C++, {exact})"
    )
    assert backend.describe_update(problem, UpdateKind(ADAMW, "high")) == f"cpu (fused C++, {isa})"
