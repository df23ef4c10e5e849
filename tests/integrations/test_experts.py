"""Fused experts and their routers keep the promise, and learn."""

import copy
import re

import peft
import pytest
import torch
from support import models, relative
from support.models import assert_promise, evaluate, moved, recorded, tokens
from support.scene import ThreeSteps
from torch import nn

from gpm_fast import GPM, CoverageWarning

pytestmark = [
    pytest.mark.host,
    pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning"),
    pytest.mark.filterwarnings("ignore:.*no input was seen:gpm_fast.CoverageWarning"),
]

BLOCK = "model.layers.1.mlp"


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("build", [models.mixtral, models.gpt_oss, models.deepseek])
def test_experts_and_routers_learn_and_keep_the_promise(build, implementation):
    model, old = build(experts_implementation=implementation), tokens(2, 5)
    gpm, before = recorded(model, old), copy.deepcopy(model.state_dict())
    assert_promise(gpm, model, old, tokens(6, 6), steps=8, rate=5e-3)
    router = "router" if build is models.gpt_oss else "gate"
    wanted = {
        f"{BLOCK}.{n}" for n in ("experts.gate_up_proj", "experts.down_proj", f"{router}.weight")
    }
    assert wanted <= moved(model, before)
    assert max(gpm.verify().values()) < 1e-5
    assert gpm.describe().count(f"{BLOCK}.experts") == 2


def test_each_expert_has_the_tokens_that_were_routed_to_it_and_no_padding():
    model, seen = models.mixtral(), []
    experts = model.get_submodule(f"{BLOCK}.experts")
    experts.register_forward_pre_hook(lambda _, args: seen.append(args))
    mask = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]])
    with pytest.warns(CoverageWarning, match=r"experts:gate_up_proj:\d.*no input was seen"):
        gpm = recorded(model, {"input_ids": tokens(2, 4), "attention_mask": mask})
    ((hidden, chosen, _),) = seen
    for expert in range(8):
        rows = hidden[(chosen == expert).any(dim=1) & mask.flatten().bool()]
        basis = gpm.bases[f"{BLOCK}.experts:gate_up_proj:{expert}"]
        assert (
            basis.shape[1] == gpm.bases[f"{BLOCK}.experts:down_proj:{expert}"].shape[1] == len(rows)
        )
        torch.testing.assert_close(rows @ basis @ basis.T, rows, atol=1e-5, rtol=0)


def test_a_named_backend_runs_its_kernel_on_each_expert():
    model, old = models.gpt_oss(), tokens(2, 5)
    gpm = recorded(model, old, backend="cpu")
    assert_promise(gpm, model, old, tokens(6, 6), steps=8, rate=5e-3)
    assert f"{BLOCK}.experts:down_proj:3: d=64" in gpm.describe()


@pytest.mark.parametrize("build", [models.mixtral, models.gpt_oss])
def test_wide_experts_take_the_fused_step_and_end_as_in_three_steps(build, fused_steps):
    def trained(kind):
        torch.manual_seed(0)
        model, old = build(hidden_size=96, intermediate_size=80, num_local_experts=12), tokens(1, 4)
        gpm, optimizer = recorded(model, old), kind(model.parameters(), 1e-2, eps=1e-3)
        gpm.attach(optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            model(new := tokens(6, 6), labels=new).loss.backward()
            optimizer.step()
        assert max(gpm.verify().values()) < 1e-5
        return model.state_dict(), gpm.describe()

    expected, _ = trained(ThreeSteps)
    assert not fused_steps
    weights, described = trained(torch.optim.AdamW)
    torch.testing.assert_close(weights, expected, atol=2e-5, rtol=1e-3)
    assert described.startswith("The whole step is fused for all")
    # Some experts saw no token of the four, and so have no basis.
    line = rf"{BLOCK}.experts:down_proj: d=80 k=0\.\.\d, a stack of 12 float32: cpu .* fused with"
    assert re.search(line, described)
    assert min(fused_steps) > 2 * 2 * 12


def test_the_seal_shows_a_change_to_one_expert():
    model = models.gpt_oss()
    gpm = recorded(model, tokens(2, 5))
    model.get_parameter(f"{BLOCK}.experts.down_proj").data[2] *= 1.1
    with pytest.warns(match=rf"^{BLOCK}.experts:down_proj \(by"):
        gpm.verify()


@pytest.mark.parametrize("build", [models.mixtral, models.gpt_oss])
def test_lora_on_all_linear_layers_and_on_experts(build):
    model, old = build(), tokens(2, 5)
    gpm, kept = recorded(model, old), evaluate(model, old)
    named = {"target_parameters": ["gate_up_proj", "down_proj"]} if build is models.gpt_oss else {}
    config = peft.LoraConfig(r=2, lora_alpha=16, target_modules="all-linear", **named)
    adapted = peft.get_peft_model(model, config)
    before = copy.deepcopy(adapted.state_dict())
    assert_promise(gpm, adapted, old, tokens(6, 6), steps=8, rate=1e-2)
    trained = {name for name, p in adapted.named_parameters() if p.requires_grad}
    assert sum("experts" in name for name in trained) == 8
    assert moved(adapted, before) == trained

    second = tokens(1, 4)
    gpm.consolidate([second], progress=False)
    with pytest.warns(CoverageWarning, match="already act on the protected inputs"):
        gpm.reanchor()
    kept_too = evaluate(adapted, second)
    assert_promise(gpm, adapted, old, tokens(6, 6), steps=8, rate=1e-2)
    merged = adapted.merge_and_unload()
    assert relative(evaluate(merged, old) - kept, kept) < 1e-4
    assert relative(evaluate(merged, second) - kept_too, kept_too) < 1e-4
    assert max(gpm.verify().values()) < 1e-4


def test_with_an_older_memory_they_stay_still_until_they_are_recorded():
    model, old = models.with_fixed_weights(models.mixtral()), models.STORED_TOKENS
    gpm, before = GPM(model, threshold=1.0), copy.deepcopy(model.state_dict())
    gpm.load(models.format_1("mixtral"))
    assert_promise(gpm, model, old, tokens(6, 6), steps=8, rate=5e-3)
    assert not any("mlp" in name for name in moved(model, before))
    assert gpm.report().held_still[f"{BLOCK}.experts.down_proj"] == "not recorded yet"
    with pytest.warns(CoverageWarning, match="first recording, and it frees what was held still"):
        gpm.consolidate([old], progress=False)
    assert_promise(gpm, model, old, tokens(6, 6), steps=8, rate=5e-3)
    assert f"{BLOCK}.experts.down_proj" in moved(model, before)


def test_a_router_that_does_more_to_its_weight_is_held_still():
    class Cosine(type(models.mixtral().model.layers[0].mlp.gate)):
        def forward(self, hidden):
            logits = nn.functional.linear(hidden, nn.functional.normalize(self.weight))
            return logits, *logits.softmax(-1).topk(2)

    model, old = models.mixtral(), tokens(2, 5)
    model.get_submodule(f"{BLOCK}.gate").__class__ = Cosine
    gpm = recorded(model, old)
    assert f"{BLOCK}.gate.weight" in gpm.report().held_still
    assert_promise(gpm, model, old, tokens(6, 6), steps=8, rate=5e-3)


def test_latent_attention_records_no_padding():
    batch = {"input_ids": tokens(2, 4), "attention_mask": torch.ones(2, 4).tril()}
    layers = recorded(models.deepseek(), batch).report().to_dict()["layers"]
    assert layers["model.layers.0.self_attn.kv_b_proj"]["samples"] == 3
