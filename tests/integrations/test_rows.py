"""`RowAdamW` under the Trainer, Lightning and PEFT, and with new tokens."""

import copy

import peft
import pytest
import torch
import transformers as hf
from support import models, relative
from support.models import evaluate, recorded, tokens
from support.scene import Scene

from gpm_fast import GPM, RowAdamW
from gpm_fast.integrations.transformers import GPMCallback

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]
TEXT = torch.arange(3, 39).view(6, 6)


def trainer(model, gpm, folder, way):
    options = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2}
    arguments = hf.TrainingArguments(
        folder, weight_decay=0.01, use_cpu=True, disable_tqdm=True, **options
    )
    by_class = (
        {"optimizer_cls_and_kwargs": (RowAdamW, {"gpm": gpm, "lr": 3e-3})} if way == "class" else {}
    )
    data = [{"input_ids": ids, "labels": ids} for ids in TEXT]
    own = hf.Trainer(model, arguments, train_dataset=data, callbacks=[GPMCallback(gpm)], **by_class)
    if not by_class:
        own.optimizer = RowAdamW(model.parameters(), gpm, lr=3e-3)
    return own


@pytest.mark.parametrize("way", ["class", "object"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_trainer_matches_an_unbroken_one(tmp_path, fused_steps, way, dtype):
    model, old = models.llama().to(dtype), tokens(2, 5)
    fresh, kept, is_half = copy.deepcopy(model), evaluate(model, old), dtype == torch.bfloat16
    trainer(model, recorded(model, old), tmp_path, way).train()
    assert fused_steps == [15] * 6
    assert relative(evaluate(model, old) - kept, kept) < (2e-2 if is_half else 1e-4)
    assert relative(model.lm_head.weight - fresh.lm_head.weight, fresh.lm_head.weight) > 0.1
    trainer(fresh, GPM(fresh), tmp_path, way).train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


def learn(model, optimizer, text=TEXT):
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(model.train()(text, labels=text).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("make", [models.llama, models.gpt2])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_that_is_added_after_the_recording(make):
    model, old = make(), tokens(2, 5)
    gpm, kept = recorded(model, old), evaluate(model, old)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    learn(model, optimizer := RowAdamW(model.parameters(), gpm, 1e-2))
    assert all("exp_avg_sq_row" in state for state in optimizer.state.values())
    assert "fused with RowAdamW" in gpm.describe()
    assert relative(evaluate(model, old) - kept, kept) < 1e-4
    assert max(gpm.verify().values()) < 1e-5


def test_new_tokens_of_a_tied_embedding_take_adamws_rule():
    model, old = models.llama(tie_word_embeddings=True), tokens(2, 5)
    gpm, kept = recorded(model, old), evaluate(model, old)
    table = model.resize_token_embeddings(models.WORDS + 4, mean_resizing=False).weight
    before, optimizer = table.detach().clone(), RowAdamW(model.parameters(), gpm, 1e-2)
    learn(model, optimizer, TEXT + 5)
    assert optimizer.state[table]["exp_avg_sq"].shape == table.shape
    assert (table != before).any(dim=1).tolist() == [False] * models.WORDS + [True] * 4
    assert relative(evaluate(model, old)[..., : models.WORDS] - kept, kept) < 1e-4


def test_lightning_with_accumulation_and_clipping():
    scene = Scene().record()
    options = {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    scene.fit_with_lightning(lambda weights: RowAdamW(weights, scene.gpm, 1e-2), 60, **options)
    scene.assert_protected_and_learning()
    assert scene.gpm.describe().count("fused with RowAdamW") == 3
