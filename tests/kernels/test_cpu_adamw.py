"""What only the `cpu` backend decides about the whole step."""

import pytest
import torch

from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Mode, Problem, packed_rows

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
        (torch.bfloat16, 300, "highest", None, "W M in bf16"),
    ],
    ids=str,
)
def test_the_advice_names_what_makes_three_steps_faster(
    monkeypatch, isa, dtype, rank, precision, in_fp32, with_bf16_products
):
    monkeypatch.setenv("GPM_FAST_CPU_ISA", isa)
    backend = CpuBackend(torch.device("cpu"))
    problem = Problem(packed_rows(3072, 768), dtype, True, rank, Mode.RESTORE)
    advice = backend.adamw_advice(problem, precision)
    wanted = with_bf16_products if isa == "avx512bf16" else in_fp32
    assert advice is None if wanted is None else wanted in advice
    assert backend.adamw_refusal(problem) is None  # stochastic rounding needs the kernel anyway


@pytest.mark.parametrize("isa", CpuBackend(torch.device("cpu")).instruction_sets)
def test_only_a_lower_precision_gives_fp32_weights_the_bf16_products(monkeypatch, isa):
    monkeypatch.setenv("GPM_FAST_CPU_ISA", isa)
    backend = CpuBackend(torch.device("cpu"))
    problem = Problem(packed_rows(8, 64), torch.float32, True, 4, Mode.RESTORE)
    exact = isa.removesuffix("bf16")
    assert backend.describe_adamw(problem, "highest") == f"cpu (fused C++, {exact})"
    assert backend.describe_adamw(problem, "high") == f"cpu (fused C++, {isa})"
