"""Each private torch name that the package uses still does what it is used for."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpm_fast import _torch_compat as compat

pytestmark = pytest.mark.host


def test_a_memory_view_shows_a_tensors_own_memory():
    tensor = torch.arange(9.0)
    view = compat.memory_view(tensor[2:].data_ptr(), 4, tensor.dtype, tensor.device)
    tensor += 1
    assert view.tolist() == [3, 4, 5, 6]


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="it needs Linux's list of flags")
def test_bf16_products_follow_the_processors_flags():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert compat.cpu_multiplies_bf16() == bool(flags & {"amx_tile", "avx512_bf16"})


def test_a_function_mode_can_be_left_for_a_block():
    with torch.device("meta"):
        with compat.without_function_modes():
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta


def test_a_dispatch_mode_can_leave_the_stack():
    class Counting(compat.DispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **kwargs or {})

    mode, x = Counting(), torch.ones(1)
    mode.put_on_stack()
    x.neg()
    assert (mode.lift(), mode.lift()) == (True, False)
    x.neg()
    assert mode.calls == 1


def test_a_tensors_version():
    assert compat.version_of(torch.ones(1).add_(1)) == 1
    with torch.inference_mode():
        assert compat.version_of(torch.ones(1)) is None


def test_an_optimisers_hooks():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert compat.fires_step_hooks(optimizer)
    assert not compat.fires_step_hooks(object.__new__(torch.optim.SGD))
    with optimizer.register_step_pre_hook(print), register_optimizer_step_post_hook(len):
        every = (*compat.GLOBAL_STEP_HOOKS, *compat.step_hooks(optimizer))
        assert {print, len} <= {hook for hooks in every for hook in hooks.values()}


def test_the_parts_of_adamws_step():
    weight = nn.Parameter(torch.ones(2))
    optimizer, weight.grad = torch.optim.AdamW([weight]), torch.ones(2)
    compat.make_adam_state(optimizer, optimizer.param_groups[0], weight)
    state = optimizer.state[weight]
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
    compat.foreach_add_([state["step"]], [torch.tensor(2.0)])
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("usual"))
    compat.register_first_post_hook(optimizer, lambda *_: calls.append("first"))
    optimizer.step()
    assert calls == ["first", "usual"]
    assert state["step"] == 3


def test_modules_insides():
    norm, linear = nn.BatchNorm1d(2), nn.Linear(2, 2)
    assert compat.base_of(linear.weight[0]) is linear.weight
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    assert compat.persistent_buffers(norm).keys() == norm.state_dict().keys() - {"weight", "bias"}
    assert [name for name, _ in compat.children(nn.Sequential(linear, linear))] == ["0", "1"]
    modern = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)).parametrizations.weight[0]
    norms = [norm, modern, nn.utils.spectral_norm(nn.Linear(2, 2))]
    assert all(map(compat.has_running_statistics, norms))
    assert not any(map(compat.has_running_statistics, [linear, nn.InstanceNorm1d(2)]))
