"""The operators, torch.compile and CUDA graphs."""

import pytest
import torch
from support import assert_projected, random_basis, same_bits

import gpm_fast
from gpm_fast import Projector

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def on_device(*tensors):
    return [tensor.to(DEVICE) for tensor in tensors]


@pytest.mark.parametrize("dim", [-1, 0])
def test_opcheck_of_the_one_off_operators(dim):
    basis, g = on_device(random_basis(8, 3), torch.randn(8, 8).T)
    results = [torch.library.opcheck(torch.ops.gpm_fast.project_, (g, basis, dim, None))]
    arguments = (g.requires_grad_(), basis, dim, None)
    results.append(torch.library.opcheck(torch.ops.gpm_fast.project, arguments))
    assert {verdict for result in results for verdict in result.values()} == {"SUCCESS"}


def test_opcheck_of_a_projectors_operators():
    projector = Projector(on_device(random_basis(8, 3), random_basis(8, 2), random_basis(6, 5)))
    first, last = on_device(torch.randn(4, 8), torch.randn(3, 6))
    anchors = projector.anchors([first + 1, None, last + 1])
    ops = torch.ops.gpm_fast
    for op, owner in [(ops.project_layers_, projector), (ops.restore_layers_, anchors)]:
        result = torch.library.opcheck(op, ([first, last], [True, False, True], owner._handle))
        assert set(result.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_whole_step_compiles_into_one_graph(compiler):
    bases = on_device(random_basis(16, 3), random_basis(12, 9), random_basis(4, 1))
    shapes = [(5, 16), (12, 7)]

    @torch.compile(fullgraph=True, backend=compiler)
    def step(projector, anchors, weights, grads):
        projector.project_([*grads, None])
        with torch.no_grad():
            for weight, grad in zip(weights, grads, strict=True):
                weight.mul_(0.9).sub_(grad)
        projector.restore_([*weights, None], anchors)

    for _ in range(3):  # as for several tasks: each has a Projector of its own
        bases = [basis.roll(1, 0) for basis in bases]
        projector = Projector(bases, dims=[1, 0, 0])
        starts, raw = (on_device(*map(torch.randn, shapes)) for _ in range(2))
        weights, grads = [torch.nn.Parameter(w.clone()) for w in starts], [g.clone() for g in raw]
        step(projector, projector.anchors([*weights, None]), weights, grads)
        for i, dim in enumerate([1, 0]):
            assert_projected(grads[i], raw[i], bases[i], dim)
            change = weights[i].detach() - starts[i]
            assert_projected(change, -0.1 * starts[i] - raw[i], bases[i], dim)


def test_the_one_off_calls_compile_with_their_gradient():
    basis, g, other = on_device(random_basis(16, 3), torch.randn(5, 16), torch.randn(5, 16))
    weights, before = other.clone(), other.clone()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss(g, other):
        gpm_fast.project_(other, basis)
        return (gpm_fast.project_(gpm_fast.project(g, basis) * 1, basis) * weights).sum()

    loss(g.requires_grad_(), other).backward()
    assert_projected(g.grad, weights, basis)
    assert_projected(other, before, basis)


def test_anchors_may_be_taken_inside_compiled_code():
    basis, weight = on_device(random_basis(16, 3), torch.randn(5, 16))
    projector, start = Projector([basis]), weight.clone()

    @torch.compile(backend="aot_eager")
    def step(weight):
        anchors = projector.anchors([weight])
        projector.restore_([weight.add_(1)], anchors)

    step(weight)
    assert_projected(weight - start, torch.ones(5, 16), basis)


def test_compiled_code_refuses_bad_input_too():
    projector = Projector(on_device(random_basis(8, 3)) * 2)
    step = torch.compile(lambda *tensors: projector.project_(tensors), backend="inductor")
    good, narrow = on_device(torch.randn(4, 8), torch.randn(4, 7))
    before = good.clone()
    for other, cause in [(narrow, "is dim right"), (good, "same tensor")]:
        with pytest.raises(ValueError, match=cause):
            step(good, other)
    assert same_bits(good, before)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "cuda", "triton", "torch"])
def test_a_step_is_captured_in_a_cuda_graph_and_never_waits(backend):
    basis, weight, g = on_device(random_basis(256, 20), torch.randn(96, 256), torch.randn(96, 256))
    projector, start = Projector([basis], backend=backend), weight.clone()
    anchors = projector.anchors([weight])

    def step():
        projector.project_([g])
        projector.restore_([weight], anchors)

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for rows in range(1, 12):  # pushes earlier schedules out, and reuses their memory
        projector.project_([torch.randn(8 * rows, 256, device="cuda")])
    raw = g.normal_().clone()
    weight.add_(raw)
    graph.replay()
    assert_projected(g, raw, basis)
    assert_projected(weight - start, raw, basis)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "cuda", "triton", "torch"])
def test_the_callers_stream_is_used(backend):
    basis, raw = on_device(random_basis(256, 20), torch.randn(96, 256))
    projector, g, stream = Projector([basis], backend=backend), raw * 0, torch.cuda.Stream()
    projector.project_([g])
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # on any other stream, the kernel would come too early
        projector.project_([g.copy_(raw)])
    stream.synchronize()
    assert_projected(g, raw, basis)


@pytest.mark.gpu
def test_inductors_own_cuda_graphs():
    basis, start = on_device(random_basis(256, 20), torch.randn(96, 256))
    projector, weight = Projector([basis]), torch.nn.Parameter(start.clone())
    anchors = projector.anchors([weight])

    @torch.compile(mode="reduce-overhead")
    @torch.no_grad()
    def step():
        projector.restore_([weight.add_(1)], anchors)

    for _ in range(4):
        step()
    assert_projected(weight.detach() - start, torch.full((96, 256), 4.0), basis)


@pytest.mark.gpu
def test_layers_on_several_devices():
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    basis, g = random_basis(64, 5), torch.randn(24, 64)
    outs = [g.to(device, copy=True) for device in devices]
    Projector([basis.to(device) for device in devices]).project_(outs)
    for out in outs:
        assert_projected(out, g, basis)
    with pytest.raises(ValueError, match="is on device cpu but its basis is on cuda:0"):
        Projector([basis.cuda()]).project_([g])
