"""Recording, the seal, files and resuming under DeepSpeed's ZeRO."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from support import models, relative, same_bits, text, zero
from support.ranks import collectives, on_ranks, run_on_ranks
from support.sharded import alone, assert_same_spans
from support.zero import assert_keeps_outputs, engine_of, old_tokens, train, uneven_llama
from torch import nn

from gpm_fast import GPM, CoverageWarning, DriftWarning
from gpm_fast.integrations.transformers import generated_batches

pytestmark = [pytest.mark.host, pytest.mark.slow]


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_processes_with_unequal_data_record_and_report_what_one_does(stage):
    batches = [zero.tokens(0, seed, 1) for seed in range(3)]
    single = GPM(model := uneven_llama(), max_rank=9, process_group=alone())
    single.consolidate(batches, progress=False)
    engine = engine_of(copy.deepcopy(model), stage)
    (gpm := GPM(engine, max_rank=9)).attach(engine.optimizer)
    gpm.consolidate([] if dist.get_rank() else batches, progress=False)
    assert_same_spans(gpm.bases, single.bases)
    assert gpm.coverage(batches[dist.get_rank() :: 2]) == pytest.approx(single.coverage(batches))
    ours, theirs = gpm.state_dict(), single.state_dict()
    assert all(ours[key] == theirs[key] for key in ("held_still", "parameters"))
    gpm.track_gradients()
    train(engine, 1)
    with collectives() as sent:
        shares = [layer.gradient_kept for layer in gpm.report().layers]
    assert not sent
    assert all(0 < share < 1 for share in filter(None, shares))
    assert sum(map(bool, shares)) > 4


@on_ranks(2)
def test_the_seal_gathers_no_weight_and_finds_a_change_in_any_shard():
    engine = engine_of(model := uneven_llama(), 3)
    gpm = models.recorded(model, old_tokens(dist.get_rank()))
    with collectives() as sent:
        drifts = gpm.verify()
    assert max(drifts.values()) < 1e-10
    assert sent == {"allreduce_": 1, "numbers": 65 * len(drifts)}
    for weight, name in [(model.lm_head.weight, "lm_head"), (model.model.norm.weight, "norm")]:
        with zero.started().zero.GatheredParameters(weight, modifier_rank=0):
            weight.detach()[-1] += 1
        with pytest.warns(DriftWarning, match=name):
            gpm.verify()
        gpm.reanchor()
    gpm.attach(engine.optimizer)
    train(engine, 2)
    assert max(gpm.verify().values()) < 1e-5


class Borrower(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(5, 5), nn.Linear(5, 5), use

    def forward(self, x):
        return self.use(self.second(self.first(x)), self.first.weight)


@on_ranks(2)
def test_a_weight_that_is_used_outside_its_module_is_still_noticed():
    for use in (lambda x, w: x @ w.T, lambda x, w: x @ w.data.T, nn.functional.linear):
        gpm = GPM(engine_of(Borrower(use), 3), threshold=0.5)
        gpm.consolidate([torch.randn(2, 5)], progress=False)
        assert [layer.samples for layer in gpm.report().layers] == [8, 4]
    for use in (lambda x, w: x @ w, lambda x, w: x @ w.data, lambda x, w: x + w[0]):
        gpm = GPM(engine_of(Borrower(use), 3))
        with pytest.warns(CoverageWarning, match="^first: the weight was not seen to only"):
            gpm.consolidate([torch.randn(2, 5)], progress=False)
        assert list(gpm.bases) == ["second"]


@on_ranks(2)
def test_each_process_may_generate_its_own_amount_before_the_first_step():
    engine, rank = engine_of(model := models.llama(), 3), dist.get_rank()
    options = {"tokens": 20 + 70 * rank, "seed": rank, "max_new_tokens": 6, "batch_size": 2}
    batches = generated_batches(model, text.tokenizer(), **options)
    assert sum(map(len, text.sequences(batches))) == options["tokens"]
    train(engine, 1)


def first_task(folder, stage):
    gpm = GPM(model := uneven_llama(), threshold=1.0)
    gpm.consolidate([old_tokens(dist.get_rank())], progress=False)  # This is before the engine.
    engine = engine_of(model, stage)
    gpm.attach(engine.optimizer)
    train(engine, 3)
    engine.save_checkpoint(folder)
    if dist.get_rank() == 1:
        gpm.save(folder / "memory.safetensors")
    middle = zero.weights(model)
    train(engine, range(3, 6))
    end = zero.weights(model)
    engine.load_checkpoint(folder)  # It goes back, after the anchors were taken.
    train(engine, range(3, 6))
    zero.assert_same_weights(zero.weights(model), end, middle)
    if dist.get_rank() == 0:
        torch.save((middle, end, dict(gpm.bases)), folder / "expected")


def resume(folder, stage):
    middle, end, _ = torch.load(folder / "expected")
    torch.manual_seed(1)
    engine = engine_of(model := type(uneven_llama())(uneven_llama().config), stage)
    (gpm := GPM(model)).load(folder / "memory.safetensors")
    gpm.attach(engine.optimizer)
    engine.load_checkpoint(folder)
    train(engine, range(3, 6))
    zero.assert_same_weights(zero.weights(model), end, middle)
    assert max(gpm.verify().values()) < 1e-5


def go_on_from_the_weights(folder, stage):
    middle, _, bases = torch.load(folder / "expected")
    (model := uneven_llama()).load_state_dict(middle)
    old = torch.cat([old_tokens(rank) for rank in range(2)])
    kept, engine = models.evaluate(model, old), stage and engine_of(model, stage)
    (gpm := GPM(model)).load(folder / "memory.safetensors")
    assert all(same_bits(gpm.bases[name], basis) for name, basis in bases.items())
    assert max(gpm.verify().values()) < 1e-5
    if engine:
        gpm.attach(engine.optimizer)
        train(engine, 3)
        assert relative(models.evaluate(model, old) - kept, kept) < 1e-4
    else:
        models.assert_promise(gpm, model, old, zero.tokens(0, 0))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_resumes_and_its_memory_loads_anywhere(tmp_path, stage):
    run_on_ranks(2, first_task, folder=tmp_path, stage=stage)
    run_on_ranks(2, resume, folder=tmp_path, stage=stage)
    run_on_ranks(4, go_on_from_the_weights, folder=tmp_path, stage=5 - stage)
    go_on_from_the_weights(tmp_path, None)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_weights_that_do_not_belong_to_a_loaded_memory_are_noticed_by_the_first_step(stage):
    state = models.recorded(uneven_llama(), old_tokens(dist.get_rank())).state_dict()
    (model := uneven_llama()).lm_head.weight.detach().mul_(2)
    engine, gpm = engine_of(model, stage), GPM(model)
    gpm.load_state_dict(state)
    gpm.attach(engine.optimizer)
    with pytest.warns(DriftWarning, match="^lm_head "):
        train(engine, 1)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_tasks_follow_one_another_with_one_engine_and_then_another(stage):
    engine, rank = engine_of(model := uneven_llama(), stage), dist.get_rank()
    (gpm := GPM(model, threshold=1.0)).attach(engine.optimizer)
    train(engine, 2)  # This leaves momentum in what will be held still.
    gpm.consolidate([old_tokens(rank)], progress=False)
    kept = models.evaluate(model, old_tokens(rank))
    train(engine, range(2, 4))
    with gpm.record():
        engine(second := zero.tokens(rank, 77, 1))
    kept_second = models.evaluate(model, second)
    train(engine, range(4, 6))
    engine.destroy()
    gpm.attach((engine := engine_of(model, stage)).optimizer)
    before = zero.weights(model)["lm_head.weight"]
    train(engine, range(6, 8))
    assert relative(zero.weights(model)["lm_head.weight"] - before, before) > 0.1
    assert_keeps_outputs(model, kept)
    assert relative(models.evaluate(model, second) - kept_second, kept_second) < 1e-4


@on_ranks(2)
def test_a_plain_optimiser_may_follow_an_engine():
    engine, rank = engine_of(model := uneven_llama(), 2), dist.get_rank()
    gpm = models.recorded(model, old_tokens(rank))
    gpm.attach(engine.optimizer)
    train(engine, 2)
    gpm.attach(torch.optim.SGD(model.parameters()))
    with pytest.raises(RuntimeError, match=r"another copy of .* than GPM protects"):
        train(engine, 1)
    engine.destroy()
    with warnings.catch_warnings(action="error", category=CoverageWarning):
        models.assert_promise(gpm, model, old_tokens(rank), zero.tokens(0, 0))


@pytest.mark.parametrize("is_copy", [False, True])
@on_ranks(2)
def test_a_loop_by_hand_protects_a_copy_or_what_an_engine_has_left(is_copy):
    engine, rank = engine_of(model := uneven_llama(), 2), dist.get_rank()
    gpm = models.recorded(model, old_tokens(rank))
    gpm.attach(engine.optimizer)
    train(engine, 1)
    engine.destroy()
    model, gpm = copy.deepcopy((model, gpm)) if is_copy else (model, gpm)
    optimizer, kept = zero.adamw(model), models.evaluate(model, old_tokens(rank))
    before = model.lm_head.weight.clone()
    for seed in range(3):
        zero.loss_on_tokens(model, 0, seed).backward()
        gpm.project_gradients()
        optimizer.step()
        gpm.restore_weights()
    assert relative(model.lm_head.weight - before, before) > 0.1
    assert_keeps_outputs(model, kept)


@on_ranks(2)
def test_a_plain_optimiser_is_refused_on_weights_that_stage_3_has_only_lent_out():
    gpm = models.recorded(engine := engine_of(uneven_llama(), 3), old_tokens(dist.get_rank()))
    gpm.attach(optimizer := torch.optim.SGD(engine.parameters()))
    lent = zero.started().zero.GatheredParameters(list(engine.parameters()), modifier_rank=0)
    with lent, pytest.raises(RuntimeError, match="another copy of"):
        optimizer.step()


@pytest.mark.parametrize("rows", [slice(8), slice(18, 23)], ids=["one shard", "the cut row"])
@pytest.mark.parametrize("is_tied", [False, True], ids=["head", "new tokens"])
@on_ranks(2)
def test_a_change_between_steps_is_kept_and_leaves_the_cut_row_whole(is_tied, rows):
    engine = engine_of(model := uneven_llama(tie_word_embeddings=is_tied), 3)
    old = old_tokens(dist.get_rank()) % 5 + 3
    gpm = models.recorded(model, old, new_tokens=range(8, 39) if is_tied else ())
    gpm.attach(engine.optimizer)
    train(engine, 3)
    with zero.started().zero.GatheredParameters(model.lm_head.weight, modifier_rank=0):
        model.lm_head.weight.detach()[rows] *= 1.5
    name = "model.embed_tokens.weight" if is_tied else "lm_head.weight"
    before = zero.weights(model)[name]
    train(engine, range(3, 5))
    moved = zero.weights(model)[name] - before
    assert moved[20].norm() > 0.01
    assert relative(moved @ gpm.bases["lm_head"], before @ gpm.bases["lm_head"]) < 1e-5


@on_ranks(2)
def test_one_process_may_move_its_anchors_to_another_kernel_as_after_a_late_trial():
    engine = engine_of(model := uneven_llama(), 3, optimizer=torch.optim.AdamW(model.parameters()))
    (gpm := models.recorded(model, old_tokens(dist.get_rank()))).attach(engine.optimizer)
    train(engine, 3)
    anchors = gpm._step.subspaces.by_layer(gpm._step.anchors)
    anchors.provisional |= dict.fromkeys(anchors.entries if dist.get_rank() else (), -1)
    train(engine, range(3, 5))
    assert not anchors.provisional
    assert max(gpm.verify().values()) < 1e-5
