"""What cannot be protected under DeepSpeed is refused by name, on all processes."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import models, zero
from support.ranks import on_ranks
from support.sharded import alone
from support.zero import assert_keeps_outputs, engine_of, old_tokens, train, uneven_llama

from gpm_fast import GPM, CoverageWarning, DriftWarning, RowAdamW

pytestmark = [pytest.mark.host, pytest.mark.slow]
BF16 = {"bf16": {"enabled": True}}


def recorded(model):
    return models.recorded(model, old_tokens(dist.get_rank()))


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_a_master_that_differs_on_one_process_fails_the_proof_on_all(stage):
    engine = engine_of(model := uneven_llama(), stage, BF16)
    flats = getattr(engine.optimizer, "fp32_partitioned_groups_flat", None)
    flat = (flats or engine.optimizer.single_partition_of_fp32_groups)[1].detach()
    flat[5] += dist.get_rank()
    with pytest.raises(ValueError, match=r"weight differs at attach from .* master copy"):
        GPM(model).attach(engine.optimizer)


@on_ranks(2)
def test_a_cast_that_comes_before_the_restore_fails_the_proof_after_the_first_real_step():
    class Hasty(torch.optim.AdamW):
        def copy_supported(self):
            return True

    engine = engine_of(model := uneven_llama(), 3, BF16, zero.adamw(model, Hasty))
    inner, outer = engine.optimizer.optimizer, engine.optimizer
    recorded(model).attach(outer)
    assert not inner.copy_supported()

    def cast(*_):
        pairs = zip(outer.fp16_partitioned_groups_flat, outer.fp32_partitioned_groups_flat)  # noqa: B905
        for half, master in pairs:
            if any(master is own for group in inner.param_groups for own in group["params"]):
                half.copy_(master.detach())

    hook = inner.register_step_post_hook(cast)
    inner._optimizer_step_post_hooks.move_to_end(hook.id, last=False)
    outer._reassign_or_swap_out_partitioned_parameters = lambda _: None
    for rate in (0.0, 0.0, 1e-2):  # The first steps of a warm-up show nothing.
        outer.set_lr(rate)
        train(engine, 1)
    with pytest.raises(ValueError, match="weight differs at a step"):
        train(engine, 1)


@on_ranks(2)
def test_the_proof_passes_over_what_is_excluded():
    engine = engine_of(model := uneven_llama(), 2)
    model.model.embed_tokens.max_norm = 0.1  # Each call changes the model's copy alone.
    gpm = models.recorded(model, old_tokens(dist.get_rank()), exclude="model.embed_tokens")
    gpm.attach(engine.optimizer)
    train(engine, 3)
    assert max(gpm.verify().values()) < 1e-5


@on_ranks(2)
def test_a_change_that_reanchor_accepts_must_be_made_to_both_copies():
    from deepspeed.utils import safe_set_full_fp32_param

    def change_master(weight, values):
        safe_set_full_fp32_param(weight, values)

    def change_model(weight, values):
        weight.detach().copy_(values)

    for changes in ([change_master], [change_model], [change_master, change_model]):
        engine = engine_of(model := uneven_llama(), 2)
        (gpm := recorded(model)).attach(engine.optimizer)
        train(engine, 2)
        doubled = 2 * model.lm_head.weight.detach()
        for change in changes:
            change(model.lm_head.weight, doubled)
        gpm.reanchor()
        if len(changes) == 1:
            with pytest.raises(ValueError, match=r"lm_head.weight differs at a step.*both copies"):
                train(engine, 1)
    train(engine, 2)
    assert max(gpm.verify().values()) < 1e-5


@on_ranks(2)
def test_unknown_classes_and_unserved_settings():
    def refused(cause, engine, **settings):
        with pytest.raises(ValueError, match=cause):
            GPM(engine, **settings).attach(engine.optimizer)

    refused("stage 0 in half precision", engine_of(uneven_llama(), 0, BF16))
    engine = engine_of(uneven_llama(), 2)
    refused("process_group must have all", engine, process_group=alone())
    with pytest.raises(ValueError, match="none of this model's parameters"):
        GPM(uneven_llama()).attach(engine.optimizer)
    engine.optimizer.__class__ = type("Tuned", (type(engine.optimizer),), {})
    refused("the optimiser Tuned", engine)
    halves = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}
    halves["bf16"]["bf16_optimizer_states"] = True
    refused("master weights in half precision", engine_of(uneven_llama(), 2, halves))
    muon = zero.config(2, {"optimizer": {"type": "Muon", "params": {"torch_adam": True}}})
    muon["zero_optimization"]["reduce_scatter"] = False
    refused("Muon", zero.started().initialize(model=uneven_llama(), config=muon)[0])

    # These need a GPU or libaio, so an engine gets the marks that they leave. One process will do.
    marks = {"swap_optimizer": "NVMe", "zenflow": "ZenFlow", "has_moe_layers": "expert, tensor"}
    for mark, cause in marks.items():
        engine = engine_of(uneven_llama(), 3)
        setattr(engine.optimizer, mark, dist.get_rank() == 1)
        refused(cause, engine)
    engine = engine_of(uneven_llama(), 2)
    engine.optimizer.real_dp_process_group[1] = alone()
    refused("tensor or pipeline", engine)
    (engine := engine_of(uneven_llama(), 3)).module.lm_head.weight.nvme_swapper = object()
    refused("NVMe", engine)


@on_ranks(2, seconds=450)  # DeepSpeed compiles its optimiser, which is slow on a busy machine.
def test_deepspeeds_own_adam_under_offload_is_served_unless_the_offload_is_partial(tmp_path):
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"  # It is built with ninja.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(tmp_path)

    def offloaded(**options):
        own = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "weight_decay": 0.1}}}
        config = zero.config(3, own, offload_optimizer={"device": "cpu"} | options)
        return zero.started().initialize(model=uneven_llama(), config=config)[0]

    engine = offloaded()
    assert type(engine.optimizer.optimizer).__name__ == "DeepSpeedCPUAdam"
    recorded(engine).attach(engine.optimizer)
    kept, start = models.evaluate(engine.module, old_tokens(dist.get_rank())), zero.weights(engine)
    train(engine, 4)
    assert_keeps_outputs(engine.module, kept)
    assert len([n for n, w in zero.weights(engine).items() if not w.equal(start[n])]) == 15
    engine = offloaded(ratio=0.5)
    with pytest.raises(ValueError, match="a partial offload"):
        GPM(engine).attach(engine.optimizer)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_what_is_not_attached_as_deepspeed_needs_it_says_how(stage):
    cure = r"gpm.attach\(engine.optimizer\) after deepspeed.initialize"
    gpm = recorded(model := uneven_llama())
    kept = models.evaluate(model, old_tokens(dist.get_rank()))
    gpm.attach(optimizer := zero.adamw(model))
    engine = engine_of(model, stage, optimizer=optimizer)
    for call in (gpm.project_gradients, gpm.restore_weights):
        with pytest.raises(RuntimeError, match=cure):
            call()
    with pytest.raises(ValueError, match=cure):
        gpm.attach(optimizer)
    handle = gpm.attach(engine.optimizer)
    assert gpm.attach(engine.optimizer) is handle
    train(engine, 2)
    assert_keeps_outputs(model, kept)
    train(engine_of(uneven_llama(), stage), 1)  # Another model's steps are no cause for alarm.
    handle.remove()
    train(engine, 1)
    with pytest.warns(DriftWarning, match="drifted"):
        gpm.verify()

    gpm = recorded(model := uneven_llama())
    with pytest.warns(DriftWarning, match=f"not attached to it.*{cure}"):
        train(engine_of(model, stage), 1)

    gpm = recorded(model := uneven_llama())
    gpm.attach(optimizer := zero.adamw(model))
    with pytest.raises(ValueError, match=cure):
        train(engine_of(model, stage, optimizer=optimizer), 1)


@on_ranks(2)
def test_stage_0_in_half_precision_warns_at_its_first_real_step():
    gpm = recorded(model := uneven_llama().bfloat16())
    train(engine_of(uneven_llama(), 0, BF16), 1)
    engine = engine_of(model, 0, BF16)  # It takes a step to make the optimiser's state.
    with pytest.warns(DriftWarning, match="not attached to it"):
        train(engine, 1)
    with pytest.warns(DriftWarning, match="drifted"):
        gpm.verify()


@on_ranks(2)
def test_row_adamw_is_refused():
    gpm = recorded(model := uneven_llama())
    engine = engine_of(model, 2, optimizer=RowAdamW(model.parameters(), gpm))
    with pytest.raises(ValueError, match=r"RowAdamW needs whole rows.*use AdamW"):
        gpm.attach(engine.optimizer)


@on_ranks(2)
def test_weights_outside_the_gpms_model_are_warned_of():
    engine = engine_of(model := uneven_llama(), 3)
    gpm = GPM(model.model)
    with gpm.record():
        engine(old_tokens(dist.get_rank()))
    gpm.attach(engine.optimizer)
    with pytest.warns(CoverageWarning, match="also trains 1 parameters that are not in GPM's"):
        train(engine, 1)


@on_ranks(2)
def test_stage_0_in_fp32_is_a_plain_optimiser():
    zero.as_in_one_process(uneven_llama(), lambda model: engine_of(model, 0))
