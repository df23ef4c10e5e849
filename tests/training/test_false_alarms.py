"""What changes no protected output gives no warning, and its harmful twin still does."""

import pytest
import torch
from support import ROOT, models, relative
from support.scene import Scene
from torch import nn, optim

from gpm_fast import GPM, DriftWarning, GPMWarning

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpm_fast.PrivacyWarning", "ignore:.*of the trainable weights"
)


class Both(optim.Optimizer):
    """Steps one optimiser for the matrices and one for the rest, which `keep` holds in its way."""

    def __init__(self, parameters, keep=list, first=optim.RMSprop):
        parameters = list(parameters)
        matrices, rest = ([p for p in parameters if (p.ndim == 2) == own] for own in (True, False))
        parts = first(matrices, 1e-3), optim.AdamW(rest)
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts, self.steps = keep(parts), [part.step for part in parts]

    def step(self, closure=None):
        for step in self.steps:
            step()


@pytest.mark.parametrize("first", [optim.RMSprop, optim.AdamW])
@pytest.mark.parametrize("keep", [list, lambda parts: dict(enumerate(parts)), len])
def test_the_parts_of_an_attached_optimiser_need_no_attach(keep, first):
    scene = Scene().record()
    scene.train(scene.attached(lambda parameters: Both(parameters, keep, first)))
    scene.assert_protected_and_learning()


def test_a_part_that_steps_without_its_wrapper_is_said_aloud():
    scene = Scene().record()
    scene.train(optimizer := scene.attached(Both), steps=1)
    with pytest.warns(DriftWarning, match="this RMSprop .* is not attached"):
        scene.train(optimizer.parts[0], steps=1)


def test_a_part_with_weights_that_its_wrapper_lacks_is_said_aloud():
    scene = Scene().record()
    optimizer = Both(scene.model.parameters())
    del optimizer.param_groups[0]
    optimizer.add_param_group({"params": [scene.model[0].weight]})
    scene.gpm.attach(optimizer)
    with pytest.warns(DriftWarning, match="this RMSprop .* is not attached"):
        scene.train(optimizer, steps=1)


def test_parts_in_a_list_are_checked_for_half_precision():
    model = nn.Linear(8, 8, dtype=torch.float16)
    with pytest.raises(ValueError, match="has fp16 weights"):
        GPM(model).attach(Both(model.parameters()))
    (gpm := GPM(model.bfloat16())).consolidate([torch.randn(2, 8).bfloat16()], progress=False)
    model(torch.randn(2, 8).bfloat16()).sum().backward()
    gpm.attach(optimizer := Both(model.parameters(), first=optim.AdamW))
    optimizer.step()
    gpm.attach(optimizer := Both(model.parameters()))
    with pytest.warns(GPMWarning, match="loses small updates"):
        optimizer.step()


def trained_on_new_ids(table, last, **options):
    """Return the GPM, and how far the old outputs have moved."""
    model = nn.Sequential(table, nn.Linear(16, 16), last)
    old, gpm = torch.arange(6).view(3, 2), GPM(model, threshold=1.0, **options)
    with gpm.record():
        before = model(old)
    gpm.attach(optimizer := optim.AdamW(model.parameters(), 1e-2))
    for ids in torch.arange(6, 60).view(9, 3, 2):
        optimizer.zero_grad()
        model(ids).square().mean().backward()
        optimizer.step()
    return gpm, relative(model(old) - before, before)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.Embedding, {}), (nn.Embedding, {"new_tokens": [20, 21]}), (nn.EmbeddingBag, {})],
)
def test_max_norm_changes_no_lookup_and_hides_no_other_change(kind, options):
    table = kind(60, 16, max_norm=2.0, norm_type=1)
    gpm, change = trained_on_new_ids(table, nn.Identity(), **options)
    assert change < 1e-5
    assert max(gpm.verify().values()) < 1e-5
    table.weight.data[:6] *= 0.5
    with pytest.warns(DriftWarning, match=r"^0\.weight \(by .* The likely cause is a change"):
        gpm.verify()


def test_max_norm_under_a_tied_head_is_named_as_the_cause():
    table, head = nn.Embedding(60, 16, max_norm=1.0), nn.Linear(16, 60, bias=False)
    head.weight = table.weight
    with pytest.warns(DriftWarning, match="again and again .* max_norm rescales"):
        gpm, change = trained_on_new_ids(table, head)
    assert change > 0.1
    with pytest.warns(DriftWarning, match="have changed. An embedding's max_norm rescales"):
        gpm.verify()


def test_a_seal_of_format_2_has_the_rows_as_they_were():
    """Commit 9b96be0 wrote the file, after recording the first three ids."""
    model = nn.Sequential(nn.Embedding(20, 8, max_norm=0.01), nn.Linear(8, 2, bias=False))
    models.with_fixed_weights(model)(torch.arange(3))
    (gpm := GPM(model)).load(ROOT / "tests/data/max_norm_v2.safetensors")
    assert gpm.verify()["0.weight"] < 1e-6
    model(torch.arange(20))
    with pytest.warns(DriftWarning, match="have changed. An embedding's max_norm rescales"):
        gpm.verify()
    gpm.reanchor()
    assert gpm.verify()["0.weight"] < 1e-6
