"""Projection inside PyTorch: autograd, functorch and the compiler."""

import pytest
import torch
from support import assert_projected, random_basis

import gpm_fast


@pytest.mark.parametrize("dim", [-1, 0])
def test_project_has_first_and_second_derivatives(dim):
    basis = random_basis(6, 2, torch.float64)
    g = torch.randn(6, 6, dtype=torch.float64, requires_grad=True)

    def project(g):
        return gpm_fast.project(g, basis, dim=dim)

    assert torch.autograd.gradcheck(project, g, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(project, g)


def test_the_gradient_of_a_sum_is_expanded_and_still_works(target):
    basis = random_basis(12, 4).to(target.device)
    g = torch.randn(5, 12, device=target.device, requires_grad=True)
    gpm_fast.project(g, basis, backend=target.backend).sum().backward()
    assert_projected(g.grad, torch.ones(5, 12), basis)


def test_autograd_follows_project_in_place_on_an_intermediate():
    basis, leaf = random_basis(12, 4), torch.randn(5, 12, requires_grad=True)
    upstream = torch.randn(5, 12)
    gpm_fast.project_(leaf * 1, basis).backward(upstream)
    assert_projected(leaf.grad, upstream, basis)


@pytest.mark.parametrize("write", ["project_", "Projector.project_", "restore_"])
def test_autograd_notices_a_write_to_a_saved_tensor(target, write):
    basis = random_basis(12, 4).to(target.device)
    projector = target.projector([basis])
    saved = torch.randn(5, 12, device=target.device)
    anchors = projector.anchors([saved])
    loss = (torch.randn_like(saved, requires_grad=True) * saved).sum()
    if write == "project_":
        gpm_fast.project_(saved, basis, backend=target.backend)
    elif write == "restore_":
        projector.restore_([saved], anchors)
    else:
        projector.project_([saved])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("dim", "batch_dim"), [(-1, 0), (0, 1), (0, 2)])
def test_vmap(dim, batch_dim):
    basis, g = random_basis(6, 2), torch.randn(3, 6, 6)
    project = torch.vmap(lambda x: gpm_fast.project(x, basis, dim=dim), in_dims=batch_dim)
    assert_projected(project(g.movedim(0, batch_dim)), g, basis, dim + (dim >= 0))


def test_inference_mode():
    basis = random_basis(12, 4)
    with torch.inference_mode():
        g = torch.randn(5, 12)
        assert_projected(gpm_fast.project_(g.clone(), basis), g, basis)
