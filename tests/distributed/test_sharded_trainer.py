"""The README's two lines, with a Trainer that shards the model."""

import json
import os

import datasets
import pytest
import torch
import transformers as hf
from support import ROOT, models, relative, text, zero
from support.ranks import as_under_torchrun, run_on_ranks
from torch.distributed.tensor import DTensor

from gpm_fast import GPM
from gpm_fast._memory import file
from gpm_fast.integrations import transformers as integration

pytestmark = [pytest.mark.host, pytest.mark.slow]
CHATS = [{"messages": text.chat(f"{n} 8", "9 10")} for n in range(11, 35)]


def sharding(kind):
    """Returns the Trainer's settings. With `use_cpu`, Accelerate would ignore them."""
    from accelerate import DistributedType, PartialState

    as_under_torchrun()
    settings = {"accelerator_config": {"use_configured_state": True}}
    if kind == "fsdp":
        PartialState(backend="gloo")._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        return settings | {"fsdp": True, "fsdp_config": {"version": 2}}
    zero.started()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    hf.training_args.is_torch_bf16_gpu_available = lambda: True
    config = json.loads((ROOT / "examples/configs/zero3.json").read_text())
    config["zero_optimization"]["stage"] = int(kind[4])
    return settings | {"deepspeed": config, "bf16": "bf16" in kind}


def fine_tune(folder, output, kind, checkpoint=None):
    import peft
    from trl import SFTConfig, SFTTrainer

    steps = {"max_steps": 4, "save_steps": 2, "warmup_steps": 1, "gradient_accumulation_steps": 2}
    sizes = {"learning_rate": 1e-2, "weight_decay": 0.1, "per_device_train_batch_size": 2}
    options = {"bf16": False, "disable_tqdm": True} | steps | sizes | sharding(kind)
    arguments = SFTConfig(folder / output, **options)
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "start")
    assert (model.lm_head.weight.numel() == 0) == kind.startswith("zero3")
    lora = peft.LoraConfig(r=3, target_modules="all-linear") if "lora" in kind else None
    chats = datasets.Dataset.from_list(CHATS)
    trainer = SFTTrainer(model, arguments, train_dataset=chats, peft_config=lora)

    gpm = GPM(model, max_rank=24)
    trainer.add_callback(integration.GPMCallback(gpm, protect=True, record=True, tokens=200))

    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    weight = model.lm_head.weight
    assert isinstance(weight, DTensor) if kind == "fsdp" else trainer.is_deepspeed_enabled
    assert kind != "fsdp" or len(weight.to_local()) < len(weight)
    assert gpm.report().recordings == 2
    assert max(gpm.verify().values()) < 1e-10


def saved(folder, start):
    import peft

    if not (folder / "adapter_config.json").exists():
        return hf.AutoModelForCausalLM.from_pretrained(folder)
    base = hf.AutoModelForCausalLM.from_pretrained(start)
    return peft.PeftModel.from_pretrained(base, folder).merge_and_unload()


@pytest.mark.parametrize("kind", ["fsdp", "zero2", "zero3", "zero3 bf16", "zero3 lora"])
def test_protect_record_and_resume(tmp_path, kind):
    models.llama(intermediate_size=67, vocab_size=41).save_pretrained(start := tmp_path / "start")
    text.tokenizer().save_pretrained(start)
    checkpoint = tmp_path / "run" / "checkpoint-2"
    run_on_ranks(2, fine_tune, folder=tmp_path, output="run", kind=kind)
    (tmp_path / "run").rename(tmp_path / "whole")
    checkpoint.parent.mkdir()
    (tmp_path / "whole" / checkpoint.name).rename(checkpoint)
    run_on_ranks(2, fine_tune, folder=tmp_path, output="run", kind=kind, checkpoint=str(checkpoint))

    before, whole, resumed = (saved(tmp_path / n, start) for n in ("start", "whole", "run"))
    weights = [
        torch.nn.utils.parameters_to_vector(m.parameters()) for m in (before, whole, resumed)
    ]
    assert relative(weights[1] - weights[0], weights[0]) > 0.01
    # The masters agree to fp32's rounding, which in bf16 may tip a few weights the other way.
    within = 5e-3 if "bf16" in kind else 1e-4
    assert relative(weights[2] - weights[1], weights[1] - weights[0]) < within
    assert file.read(checkpoint).memory.recordings == 1
    assert file.read(tmp_path / "run").memory.recordings == 2
    (gpm := GPM(resumed)).load(checkpoint)  # The first recording holds, with no sharding.
    assert max(gpm.verify().values()) < (6e-3 if "bf16" in kind else 1e-5)
    for name, basis in gpm.bases.items():
        old, new = (model.get_submodule(name).weight.float() @ basis for model in (before, resumed))
        assert basis.shape[1]
        assert relative(new - old, old) < (6e-3 if "bf16" in kind else 1e-5)
