"""A call that looks like an earlier one reuses its plan, and must still be right or refused."""

import copy
import gc
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import assert_projected, assert_restored, random_basis, same_bits

from gpm_fast import Projector
from gpm_fast._backends.registry import make_backend
from gpm_fast._projection.layer import Layer


def test_a_repeated_call_is_checked_once(monkeypatch):
    checked, check = [], Layer.check
    monkeypatch.setattr(Layer, "check", lambda *a: checked.append(1) or check(*a))
    basis = random_basis(8, 3)
    projector = Projector([basis] * 2)
    for step in range(6):  # as two optimisers that take turns
        g = torch.randn(4, 8)
        out = g.clone()
        projector.project_([out, None] if step % 2 else [None, out])
        assert_projected(out, g, basis)
    assert len(checked) == 2


def test_a_repeat_still_notices_overlap_and_a_freed_storage():
    projector = Projector([random_basis(8, 3)] * 2)
    first, second = torch.randn(4, 8), torch.randn(4, 8)
    projector.project_([first, second])
    before = first.clone()
    with pytest.raises(ValueError, match="same tensor"):
        projector.project_([first, first])
    second.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="past its storage"):
        projector.project_([first, second])
    assert same_bits(first, before)


def test_a_repeat_still_notices_the_grad_mode():
    projector, leaf = Projector([random_basis(8, 3)]), torch.randn(4, 8, requires_grad=True)
    with torch.no_grad():
        projector.project_([leaf])
    with pytest.raises(ValueError, match="requires grad"):
        projector.project_([leaf])


def test_the_same_shape_at_another_alignment(target):
    basis, flat = random_basis(16, 3), torch.randn(200, device=target.device)
    projector = target.projector([basis])
    for offset in (0, 65, 132):
        g = flat[offset : offset + 64].view(4, 16)
        before = g.clone()
        projector.project_([g])
        assert_projected(g, before, basis)


def test_no_tensor_of_a_call_is_kept():
    projector, g = Projector([random_basis(8, 3)]), torch.randn(4, 8)
    anchors = projector.anchors([g])
    projector.project_([g])
    projector.restore_([g], anchors)
    seen = weakref.ref(g)
    del g
    assert seen() is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_outlives_its_original(duplicate):
    basis, g = random_basis(64, 3), torch.randn(4, 64)
    projector, out = Projector([basis]), g.clone()
    projector.project_([g.clone()])
    projector = duplicate(projector)
    gc.collect()
    projector.project_([out])
    assert_projected(out, g, basis)


def restore_in_place(projector, weight, anchors):
    projector.restore_([weight], anchors)


def test_a_used_projector_and_its_anchors_serve_a_spawned_process_and_the_parent():
    basis, start = random_basis(64, 3), torch.randn(8, 64)
    projector, weight = Projector([basis]), start.clone().share_memory_()
    anchors = projector.anchors([weight])
    projector.restore_([weight], anchors)
    child = torch.multiprocessing.get_context("spawn").Process(
        target=restore_in_place, args=(projector, weight.add_(1), anchors)
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    assert_restored(weight, start, start + 1, basis)
    restore_in_place(projector, own := start + 2, anchors)
    assert_restored(own, start, start + 2, basis)


@pytest.mark.parametrize("how", ["sent to a process", "moved in place"])
def test_no_launch_keeps_an_address_that_has_gone_stale(target, how, monkeypatch):
    jobs, backend = [], type(make_backend(target.backend, torch.device(target.device)))
    prepare = backend.prepare
    monkeypatch.setattr(backend, "prepare", lambda b, own: jobs.extend(own) or prepare(b, own))
    basis, g = random_basis(64, 3), torch.randn(8, 64)
    projector, weight = target.projector([basis]), g.to(target.device, copy=True)
    anchors = projector.anchors([weight])
    projector.project_([weight.clone()])
    projector.restore_([weight], anchors)
    operands = {
        tensor for job in jobs for tensor in (job.packed, job.anchors) if tensor is not None
    }
    if how == "moved in place":
        for tensor in operands:
            moved, old = tensor.clone(), tensor.detach()
            tensor.set_(moved)
            old.fill_(min(1e24, torch.finfo(old.dtype).max))
    elif target.device == "cpu":
        addresses = [tensor.data_ptr() for tensor in operands]
        ForkingPickler.dumps((projector, anchors))
        assert [tensor.data_ptr() for tensor in operands] == addresses
    projector.project_([out := weight.clone()])
    assert_projected(out.cpu(), g, basis)
    projector.restore_([weight.add_(1)], anchors)
    assert_restored(weight, g, g + 1, basis)
