"""New rows of an embedding learn while the others stay, and a tied head is recorded."""

import copy

import peft
import pytest
import torch
from support import models, relative, same_bits
from support.models import WORDS, assert_promise, evaluate, moved, recorded, tokens
from torch import nn

from gpm_fast import GPM, AdamW, CoverageWarning, DriftWarning

pytestmark = [
    pytest.mark.host,
    pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning"),
    pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings"),
]

OLD, NAMED = models.STORED_TOKENS, [30, 35]
each_head = pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])


def train(gpm, model, ids, kind=torch.optim.AdamW):
    """Checks that the loss on sentences with these tokens falls, and that old logits stay."""
    new = torch.cat([tokens(4, 3), torch.tensor([ids] * 4), tokens(4, 2)], dim=1)
    kept, optimizer = evaluate(model, OLD), kind(model.parameters(), 1e-2, weight_decay=0.1)
    gpm.attach(optimizer)
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(model.train()(new, labels=new).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.02
    assert relative(evaluate(model, OLD) - kept, kept) < 1e-4
    assert max(gpm.verify().values()) < 1e-5


def changed_rows(model, before):
    return (model.get_input_embeddings().weight != before).any(dim=1).nonzero()[:, 0].tolist()


@each_head
@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW])
def test_added_and_named_rows_learn_and_the_others_stay(tied, kind):
    model = models.llama(tie_word_embeddings=tied)
    gpm = recorded(model, OLD, new_tokens=NAMED)
    before = model.resize_token_embeddings(WORDS + 2, mean_resizing=False).weight.detach().clone()
    train(gpm, model, [*NAMED, WORDS, WORDS + 1], kind)
    assert changed_rows(model, before) == [*NAMED, WORDS, WORDS + 1]
    assert gpm.report().held_still["model.embed_tokens.weight"] == "all rows but 4 new ones"

    model.get_input_embeddings().weight.data[20] += 0.1
    with pytest.warns(DriftWarning, match="embed_tokens.weight"):
        gpm.verify()


@each_head
def test_rows_that_are_added_after_attach_learn(tied):
    model = models.llama(tie_word_embeddings=tied)
    gpm, kept = recorded(model, OLD), evaluate(model, OLD)
    gpm.attach(optimizer := torch.optim.AdamW(model.model.parameters(), 1e-2))
    before = model.resize_token_embeddings(WORDS + 1, mean_resizing=False).weight.detach().clone()
    new = torch.tensor([[20, WORDS, 21]])
    model(new, labels=new).loss.backward()
    optimizer.step()
    assert changed_rows(model, before) == [WORDS]
    assert relative(evaluate(model, OLD)[..., :WORDS] - kept, kept) < 1e-4
    assert max(gpm.verify().values()) < 1e-5


@pytest.mark.parametrize("reanchors", [False, True])
def test_a_loop_that_only_restores_holds_or_warns_after_a_resize(reanchors):
    model = models.llama(tie_word_embeddings=True)
    gpm, kept = recorded(model, OLD), evaluate(model, OLD)
    gpm.reanchor()
    model.resize_token_embeddings(WORDS + 1, mean_resizing=False)
    if reanchors:
        gpm.reanchor()
    new = torch.tensor([[20, WORDS, 21]])
    model(new, labels=new).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    if reanchors:
        gpm.restore_weights()
        assert relative(evaluate(model, OLD)[..., :WORDS] - kept, kept) < 1e-4
    else:
        with pytest.warns(DriftWarning, match="embed_tokens"):
            gpm.restore_weights()


def test_added_rows_learn_after_a_resume_and_stay_after_the_next_recording():
    model = models.llama(tie_word_embeddings=True)
    state = recorded(model, OLD).state_dict()
    before = model.resize_token_embeddings(WORDS + 1, mean_resizing=False).weight.detach().clone()
    gpm = GPM(model, threshold=1.0, new_tokens={"*embed_tokens": torch.tensor(NAMED)})
    gpm.load_state_dict(state)
    train(gpm, model, [*NAMED, WORDS])
    gpm.reanchor()
    assert changed_rows(model, before) == [*NAMED, WORDS]

    other = GPM(model, threshold=1.0)
    other.load_state_dict(gpm.state_dict())
    other.consolidate([torch.tensor([[4, WORDS]])], progress=False)
    before = model.get_input_embeddings().weight.detach().clone()
    train(other, model, [*NAMED, WORDS])
    assert changed_rows(model, before) == []


def test_with_an_older_memory_the_embedding_stays_still():
    model = models.with_fixed_weights(models.llama(tie_word_embeddings=True))
    gpm = GPM(model, new_tokens=NAMED)
    gpm.load(models.format_1("tied_llama"))
    before = model.resize_token_embeddings(WORDS + 1, mean_resizing=False).weight.detach().clone()
    train(gpm, model, [*NAMED, WORDS])
    assert changed_rows(model, before) == []


def test_recording_a_named_token_warns_unless_it_is_padding():
    model, ids = models.llama(), torch.tensor([[4, 5, 30]])
    recorded(model, {"input_ids": ids, "attention_mask": ids < 30}, new_tokens=NAMED)
    with pytest.warns(CoverageWarning, match="embed_tokens.weight: the recorded data has tokens"):
        recorded(model, ids, new_tokens=NAMED)


@pytest.mark.parametrize("is_first_task", [False, True])
def test_recording_the_tokens_that_a_task_taught_warns_only_if_training_goes_on(is_first_task):
    model, ids = models.llama(), torch.tensor([[4, *NAMED]])
    gpm = GPM(model, new_tokens=NAMED) if is_first_task else recorded(model, OLD, new_tokens=NAMED)
    gpm.attach(optimizer := torch.optim.AdamW(model.parameters()))
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    gpm.consolidate([ids], progress=False)
    with pytest.warns(CoverageWarning, match="embed_tokens.weight: the recorded data has tokens"):
        optimizer.step()


def test_the_warnings_of_a_held_embedding_name_new_tokens():
    model = nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 2))
    with pytest.warns(CoverageWarning, match="held still.*never used learn only if new_tokens="):
        gpm = recorded(model, OLD)
    with pytest.warns(CoverageWarning, match="nothing in the optimiser can move.*new_tokens="):
        gpm.attach(torch.optim.AdamW(model[0].parameters()))
    recorded(model, OLD, new_tokens=range(400, 500))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (["<tool>"], TypeError, "convert_tokens_to_ids"),
        (7, TypeError, "expected a list of ids"),
        ([WORDS], ValueError, "has id 40, but model.embed_tokens has 40 rows"),
        ({"head": [1]}, ValueError, "'head' matches no embedding"),
    ],
)
def test_bad_new_tokens(given, error, message):
    with pytest.raises(error, match=message):
        GPM(models.llama(), new_tokens=given)


def test_a_sparse_embedding_in_a_model_of_ones_own():
    model = nn.Sequential(nn.Embedding(20, 16, sparse=True), nn.Linear(16, 16), nn.Linear(16, 16))
    gpm, before = recorded(model, OLD, new_tokens=[15]), model[0].weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gpm.attach(optimizer)
    model(torch.tensor([4, 15, 16])).sum().backward()
    optimizer.step()
    assert (model[0].weight != before).any(dim=1).nonzero().tolist() == [[15]]


@each_head
@pytest.mark.parametrize("records_first", [False, True])
def test_pefts_trainable_tokens(tied, records_first):
    model = models.llama(tie_word_embeddings=tied)
    gpm, before = GPM(model, threshold=1.0), model.get_input_embeddings().weight.detach().clone()
    if records_first:
        gpm.consolidate([OLD], progress=False)
    kept = evaluate(model, OLD)
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], trainable_token_indices=NAMED)
    adapted = peft.get_peft_model(model, config)
    if not records_first:
        gpm.consolidate([OLD], progress=False)
    train(gpm, adapted, NAMED)
    merged = adapted.merge_and_unload()
    assert changed_rows(merged, before) == NAMED
    assert relative(evaluate(merged, OLD) - kept, kept) < 1e-4
    assert max(gpm.verify().values()) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["adapter", "untied copy"],
)
def test_what_trains_on_a_tied_head_learns_and_keeps_the_promise(config):
    model = models.llama(tie_word_embeddings=True)
    gpm, table = recorded(model, OLD), model.get_input_embeddings().weight.detach().clone()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=32, **config))
    before = copy.deepcopy(adapted.state_dict())
    assert_promise(gpm, adapted, OLD, tokens(4, 6), steps=10, rate=1e-2)
    assert any("lm_head" in name for name in moved(adapted, before))
    assert same_bits(model.get_input_embeddings().weight, table)
    assert max(gpm.verify().values()) < 1e-5


def test_a_list_of_bases_must_include_the_tied_head():
    model = models.llama(tie_word_embeddings=True)
    bases = list(recorded(model, OLD).bases.values())
    gpm = GPM(model)
    with pytest.raises(ValueError, match="got 14 bases for 15 layers"):
        gpm.import_bases(bases[:-1])
    gpm.import_bases(bases)
    assert all(basis.shape[1] > 0 for basis in gpm.bases.values())


def test_new_rows_stay_still_under_a_head_that_is_no_module():
    class Tied(nn.Sequential):
        def forward(self, ids):
            return super().forward(ids) @ self[0].weight.T

    model = Tied(nn.Embedding(WORDS, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    with pytest.warns(CoverageWarning, match="0.weight: the embedding also serves as a head"):
        gpm = recorded(model, OLD, new_tokens=NAMED)
    assert_promise(gpm, model, OLD, tokens(4, 6), steps=10, rate=1e-2)


def test_a_tied_head_that_saw_nothing_is_named():
    model = models.llama(tie_word_embeddings=True)
    with pytest.warns(CoverageWarning, match="lm_head: no input was seen"):
        GPM(model, threshold=0.5).consolidate([OLD], forward=model.model, progress=False)


def test_a_heads_adapter_that_is_tied_to_the_embeddings_is_held_still():
    model = models.llama(tie_word_embeddings=True)
    gpm, targets = recorded(model, OLD), ["embed_tokens", "up_proj"]
    config = peft.LoraConfig(lora_alpha=32, target_modules=targets, ensure_weight_tying=True)
    assert_promise(gpm, peft.get_peft_model(model, config), OLD, tokens(4, 6), 10, 1e-2)
    assert "tied" in gpm.report().held_still["lm_head.lora_A.default.weight"]


def test_a_buffer_that_grows_with_the_vocabulary_has_not_drifted():
    model = models.bart()
    model.final_logits_bias.normal_()
    gpm = recorded(model, {"input_ids": OLD, "labels": OLD})
    model.resize_token_embeddings(WORDS + 2, mean_resizing=False)
    assert gpm.verify()["final_logits_bias"] == 0
