"""The Trainer, Accelerate, Lightning and PEFT, each against the real library."""

import copy
import os
import shutil
import warnings

import peft
import pytest
import torch
import transformers as hf
from support import models, relative
from support.models import assert_promise, evaluate, recorded, tokens
from support.scene import Scene

from gpm_fast import GPM, AdamW, CoverageWarning, DriftWarning
from gpm_fast.integrations.transformers import GPMCallback

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]
MEMORY = "_gpm_memory.safetensors"


def trainer(model, folder, *callbacks, **options):
    options = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2} | options
    arguments = hf.TrainingArguments(
        folder, learning_rate=3e-3, use_cpu=True, disable_tqdm=True, **options
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 39).view(6, 6)]
    return hf.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks)
    )


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_trainer_protects_and_a_resumed_run_matches_an_unbroken_one(tmp_path, elsewhere):
    model, old = models.llama(), tokens(2, 5)
    fresh, kept = copy.deepcopy(model), evaluate(model, old)
    trainer(model, tmp_path / "a", GPMCallback(recorded(model, old))).train()
    assert relative(evaluate(model, old) - kept, kept) < 1e-4
    assert relative(model.lm_head.weight - fresh.lm_head.weight, fresh.lm_head.weight) > 0.1

    checkpoint = tmp_path / "a/checkpoint-3"
    callback = GPMCallback(GPM(fresh), resume_from=checkpoint if elsewhere else None)
    trainer(fresh, tmp_path / ("b" if elsewhere else "a"), callback).train(str(checkpoint))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


def test_resuming_without_the_memory_raises_unless_one_is_loaded(tmp_path):
    model = models.llama()
    gpm = recorded(model, tokens(2, 5))
    trainer(model, tmp_path, GPMCallback(gpm), max_steps=3).train()
    (tmp_path / "checkpoint-3" / MEMORY).unlink()
    with pytest.raises(FileNotFoundError, match=r"resumes at step 3.*resume_from"):
        trainer(model, tmp_path, GPMCallback(GPM(model))).train(True)
    assert trainer(model, tmp_path, GPMCallback(gpm)).train(True).global_step == 6


def test_resuming_keeps_a_memory_that_is_newer_than_the_checkpoints(tmp_path):
    model, old = models.llama(), tokens(2, 5)
    gpm = GPM(model, threshold=1.0)
    with pytest.warns(CoverageWarning, match="empty memory"):
        trainer(model, tmp_path, GPMCallback(gpm), max_steps=3).train()
    gpm.consolidate([old])
    kept = evaluate(model, old)
    trainer(model, tmp_path, GPMCallback(gpm)).train(True)
    assert relative(evaluate(model, old) - kept, kept) < 1e-4


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_the_file_is_there_before_the_old_checkpoint_is_deleted(tmp_path, monkeypatch, strategy):
    model, left, remove = models.llama(), [], shutil.rmtree

    def watched(path, *args, **kwargs):
        remove(path, *args, **kwargs)
        if "checkpoint-" in os.path.basename(path):
            left.append(len(list(tmp_path.glob(f"*/{MEMORY}"))))

    monkeypatch.setattr(shutil, "rmtree", watched)
    callback = GPMCallback(recorded(model, tokens(2, 5)))
    trainer(model, tmp_path, callback, save_total_limit=1, save_strategy=strategy).train()
    assert left == [1]


def test_checkpoints_of_the_best_model_have_it_too(tmp_path):
    model = models.llama()
    options = {"save_strategy": "best", "eval_strategy": "epoch", "metric_for_best_model": "loss"}
    trainer(model, tmp_path, GPMCallback(recorded(model, tokens(2, 5))), **options).train()
    assert {(folder / MEMORY).exists() for folder in tmp_path.glob("checkpoint-*")} == {True}


@pytest.mark.parametrize("strategy", ["steps", "no"])
def test_the_callback_checks_the_seal_at_each_checkpoint_and_at_the_end(tmp_path, strategy):
    class Meddler(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            model.lm_head.weight.data *= 1.5 if state.global_step == 2 else 1
            warned_by.append(len(caught))

    model, warned_by = models.llama(), []
    callbacks = (GPMCallback(recorded(model, tokens(2, 5))), Meddler())
    with pytest.warns(DriftWarning, match="lm_head .* drifted") as caught:
        trainer(model, tmp_path, *callbacks, save_strategy=strategy, max_steps=4).train()
    assert (warned_by[2] > warned_by[1]) == (strategy == "steps")


def test_an_optimiser_that_updates_during_backward_is_refused(tmp_path):
    class Lomo(torch.optim.SGD):
        def fused_backward(self, loss, lr):
            loss.backward()

    model = models.llama()
    run = trainer(model, tmp_path, GPMCallback(recorded(model, tokens(2, 5))))
    run.optimizer = Lomo(model.parameters())
    with pytest.raises(ValueError, match="Lomo changes the weights during the backward pass"):
        run.train()


def test_accelerates_wrapped_optimiser():
    from accelerate import Accelerator

    scene = Scene().record()
    inner = torch.optim.AdamW(scene.model.parameters(), 1e-2)
    _, optimizer = Accelerator(cpu=True).prepare(scene.model, inner)
    assert scene.gpm.attach(optimizer) is scene.gpm.attach(inner)
    scene.train(optimizer)
    scene.assert_protected_and_learning()


def test_lightning():
    scene = Scene().record()
    scene.fit_with_lightning(lambda _: scene.attached(), 40, max_steps=40, gradient_clip_val=1.0)
    scene.assert_protected_and_learning()


def with_lora(model, **options):
    is_gpt2 = isinstance(model, hf.GPT2LMHeadModel)
    defaults = {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": is_gpt2}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))


@pytest.mark.parametrize("make", [models.llama, models.gpt2])
def test_new_adapters_start_and_stay_orthogonal_and_merge_without_harm(make):
    model, old, new = make(), tokens(2, 5), tokens(2, 5)
    gpm, kept = recorded(model, old), evaluate(model, old)
    names = list(gpm.bases)
    for _ in range(2):
        adapted = with_lora(model, task_type="CAUSAL_LM", lora_dropout=0.1)
        gpm.attach(torch.optim.SGD(adapted.parameters())).remove()
        down = model.get_submodule(names[0]).lora_A.default.weight
        assert (down @ gpm.bases[names[0]]).abs().max() < 1e-6
        assert_promise(gpm, adapted, old, new, rate=1e-2)
        with gpm.record():
            adapted(new)
        model, new = adapted.merge_and_unload(), tokens(2, 5)
        assert relative(evaluate(model, old) - kept, kept) < 1e-4
    assert list(gpm.bases) == names


@pytest.mark.parametrize("history", ["continued", "non-zero"])
def test_an_adapter_that_acts_on_protected_inputs_is_anchored_with_a_warning(history):
    model, old = models.llama(), tokens(2, 5)
    if history == "continued":
        model = with_lora(model, init_lora_weights=False)
    gpm = recorded(model, old)
    if history == "non-zero":  # it takes its start out of the base weight, so outputs stay
        model = with_lora(model, init_lora_weights="pissa")
    with pytest.warns(CoverageWarning, match="merge them .* and add a new adapter") as caught:
        assert_promise(gpm, model, old, tokens(4, 5), rate=1e-2)
    assert len(caught) == 1


def test_an_orthogonal_adapter_resumes_as_it_was_and_a_loaded_one_is_noticed(tmp_path):
    model, old = models.llama(), tokens(2, 5)
    gpm = recorded(model, old)
    adapted = with_lora(model)
    assert_promise(gpm, adapted, old, tokens(4, 5), rate=1e-2)
    resumed = GPM(adapted)
    resumed.load_state_dict(gpm.state_dict())
    assert_promise(resumed, adapted, old, tokens(4, 5), rate=1e-2)
    optimizer = torch.optim.AdamW(adapted.parameters(), 1e-2)
    resumed.attach(optimizer)
    state = {k: torch.randn_like(v) / 9 for k, v in adapted.state_dict().items() if "lora" in k}
    adapted.load_state_dict(state, strict=False)
    protected = resumed.bases["model.layers.1.mlp.up_proj"].T
    before = evaluate(model.model.layers[1].mlp.up_proj, protected)
    adapted(old, labels=old).loss.backward()
    with pytest.warns(CoverageWarning, match="merge them"):
        optimizer.step()
    assert relative(evaluate(model.model.layers[1].mlp.up_proj, protected) - before, before) < 1e-5


def test_lora_on_convolutions_and_a_head_that_peft_copies():
    model, old = models.resnet(), torch.randn(1, 3, 8, 8)
    with warnings.catch_warnings(action="ignore"):
        gpm = recorded(model, old)
    adapted = with_lora(model, target_modules=["convolution"], modules_to_save=["classifier"])
    assert_promise(gpm, adapted, old, torch.randn(4, 3, 8, 8), rate=1e-2)
    assert gpm.bases["classifier.1"].shape == (24, 1)


def test_padding_under_peft_and_adapters_of_a_tied_head():
    model = with_lora(models.gpt2(), task_type="CAUSAL_LM", target_modules=["c_fc", "lm_head"])
    gpm = GPM(model, threshold=0.5)
    gpm.consolidate([{"input_ids": tokens(3, 5), "attention_mask": torch.ones(3, 5).tril()}])
    assert {layer.samples for layer in gpm.report().layers} == {6}
    assert "lm_head.lora_A.default.weight" not in gpm.report().held_still


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(use_dora=True), "DoRA"),
        (peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]), "layer replication"),
        (peft.IA3Config(), "ia3"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "loha"),
        (peft.AdaLoraConfig(total_step=9), "adalora"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuning"),
    ],
)
def test_methods_that_would_break_the_promise_are_refused(config, name):
    with pytest.raises(ValueError, match=f"PEFT's {name}.* would change the protected outputs"):
        GPM(peft.get_peft_model(models.llama(), config))


def test_a_refused_method_that_comes_later_is_refused_at_attach():
    model = models.llama()
    gpm = recorded(model, tokens(2, 5))
    adapted = peft.get_peft_model(model, peft.LoraConfig(use_dora=True))
    with pytest.raises(ValueError, match="DoRA"):
        gpm.attach(torch.optim.SGD(adapted.parameters()))


@pytest.mark.parametrize("has_adapters", [False, True])
def test_the_trainer_with_our_adamw_ends_where_it_ends_with_torchs(tmp_path, has_adapters):
    ends = []
    for kind in (torch.optim.AdamW, AdamW):
        torch.manual_seed(0)
        model = models.llama()
        gpm = recorded(model, tokens(2, 5))
        model = with_lora(model, target_modules="all-linear") if has_adapters else model
        options = {"max_steps": 3, "save_strategy": "no", "gradient_accumulation_steps": 2}
        run = trainer(model, tmp_path, GPMCallback(gpm), weight_decay=0.1, **options)
        run.optimizer_cls_and_kwargs = (kind, {"lr": 1e-2, "eps": 1e-3})
        run.train()
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, atol=2e-5, rtol=0)
    assert gpm.describe().count("fused with AdamW") == (14 if has_adapters else 15)
