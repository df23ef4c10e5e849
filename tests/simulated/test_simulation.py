"""The simulated GPU refuses and waits where a real one does, or the tests on it prove nothing."""

import copy
from pathlib import Path

import pytest
import torch
from gpu_check.rows import counted_waits
from support import random_basis
from support.simulated_gpu import simulated_gpu
from torch import nn

import gpm_fast
from gpm_fast._backends.interface import Job, Mode, Problem, packed_rows
from gpm_fast._backends.registry import make_backend
from gpm_fast._torch_compat import memory_view

pytestmark = pytest.mark.host


def evaluate(expression, gpu):
    """In an expression, `x` is a matrix on the GPU, and `h` one on the host."""
    names = {"torch": torch, "copy": copy, "h": torch.eye(3), "x": torch.eye(3, device="cuda")}
    gpu.waits.clear()
    return eval(expression, names)


MIXED = [
    "x + h",
    "h @ x",
    "x[0, 0] * h",
    "h[0, 0].add_(x[0, 0])",
    "torch.add(x, x, out=h)",
    "torch.stack([x[0, 0], h[0, 0]])",
    "torch._foreach_add_([x], [h])",
    "h[x[0].long()]",
    "x.index_select(0, h[0].long())",
    "torch.nn.functional.layer_norm(x, [3], h[0])",
    "setattr(x, 'grad', h)",
    "x.normal_(generator=torch.Generator())",
    "torch.randn(3, generator=torch.Generator('cuda'))",
    "torch.inference_mode()(torch.matmul)(x, h)",
]
WAITING = [
    "x[0, 0].item()",
    "bool(x.any())",
    "x.tolist()",
    "x.cpu()",
    "h.cuda()",
    "h.to(x)",
    "x.copy_(h)",
    "h.copy_(x)",
    "x[x > 0]",
    "x[[0, 1]]",
    "x[: x[0, 0].long()]",
    "x.nonzero()",
    "x.equal(x)",
    "x.new_tensor([1.0])",
    "torch.tensor([1], device='cuda')",
    "torch.linalg.cholesky(x)",
    "torch.linalg.svdvals(x)",
    "torch.inference_mode()(torch.Tensor.item)(x[0, 0])",
    "torch.cuda.synchronize()",
]
ON_GPU_AT_ONCE = [
    "x * h[0, 0]",
    "x.T[1:].double()",
    "x.to('cuda:0', torch.half)",
    "h.pin_memory().to('cuda', non_blocking=True)",
    "torch.where(x > 0, 1.0, x)",
    "torch.zeros_like(h, device=x.device)",
    "torch.randn(3, device='cuda', generator=torch.Generator('cuda'))",
    "torch.mm(x.half(), x.half(), out_dtype=torch.float32)",
    "torch.linalg.cholesky_ex(x).L",
    "copy.deepcopy(x)",
]


def test_mixed_devices_raise(gpu):
    for expression in MIXED:
        with pytest.raises(RuntimeError, match=r"Expected .* device"):
            pytest.fail(f"{expression} gave {evaluate(expression, gpu)}")
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        evaluate("x.numpy()", gpu)


def test_each_wait_is_counted_once(gpu):
    for expression in WAITING:
        evaluate(expression, gpu)
        assert len(gpu.waits) == 1, (expression, gpu.waits)


def test_other_work_stays_on_its_device_and_does_not_wait(gpu):
    for expression in ON_GPU_AT_ONCE:
        assert evaluate(expression, gpu).device == torch.device("cuda", 0), expression
        assert not gpu.waits, expression
    for expression in ("x.new_zeros(3, device='cpu')", "torch.ones(3) * h", "h.tolist() and h"):
        assert evaluate(expression, gpu).is_cpu, expression
        assert not gpu.waits, expression


def test_a_view_of_an_address_is_on_the_device_that_it_names(gpu):
    x, host = torch.arange(6.0, device="cuda"), torch.arange(6.0)
    view = memory_view(x.data_ptr() + 8, 3, x.dtype, x.device)
    assert (view.is_cuda, view.tolist()) == (True, [2, 3, 4])
    assert memory_view(host.data_ptr(), 3, host.dtype, host.device).is_cpu


def test_torchs_debug_mode_reports_the_line_that_waits(gpu):
    x = torch.ones(2, device="cuda")
    with counted_waits() as waits:
        x.add_(1).tolist()
    assert [wait.partition(":")[0] for wait in waits] == [Path(__file__).name]
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        x.tolist()


def test_a_backward_pass_runs_on_the_device_and_its_hooks_are_checked(gpu):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3)), torch.randn(5, 4).requires_grad_()
    twin = copy.deepcopy(model).cuda()
    wanted = torch.autograd.grad(model(x)[1:, 0].sum(), [x, model[0].weight])
    twin(x.cuda())[1:, 0].sum().backward()
    assert x.grad.is_cpu
    assert all(parameter.grad.is_cuda for parameter in twin.parameters())
    torch.testing.assert_close((x.grad, twin[0].weight.grad.cpu()), wanted)
    twin[0].weight.register_hook(lambda grad: grad + torch.ones(4))
    with pytest.raises(RuntimeError, match="same device"):
        twin(x.cuda()).sum().backward()


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_kernel_cannot_take_memory_of_the_host(gpu, name):
    backend = make_backend(name, torch.device("cuda", 0))
    problem = Problem(packed_rows(4, 8), torch.float32, True, 2, Mode.REMOVE)
    job = Job(problem, backend.pack(random_basis(8, 2), problem), None)
    with pytest.raises((RuntimeError, ValueError), match="cpu"):
        backend.prepare([job])([torch.ones(4, 8, device="cuda")])
    assert not gpu.launched("cuda")


def test_it_leaves_no_trace():
    before = gpm_fast.available_backends("cuda"), gpm_fast.available_backends("cpu")
    if not torch.cuda.is_available():
        with simulated_gpu():
            assert {"cuda", "triton", "torch"} <= set(gpm_fast.available_backends("cuda"))
            assert "triton" not in gpm_fast.available_backends("cpu")
    assert (gpm_fast.available_backends("cuda"), gpm_fast.available_backends("cpu")) == before
