"""LoRA on base layers whose weights are quantised or offloaded."""

import copy

import peft
import pytest
import torch
import transformers as hf
from support import models, relative
from support.models import assert_promise, moved, recorded, tokens
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from gpm_fast import GPM, CoverageWarning, DriftWarning

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]

FORMATS = {
    "4 bits": lambda: hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "8 bits": lambda: hf.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: hf.TorchAoConfig(Int8WeightOnlyConfig()),
}
LORA = {"r": 4, "lora_alpha": 32, "target_modules": "all-linear"}


def loaded(folder, form):
    models.llama(hidden_size=64, intermediate_size=128).save_pretrained(folder)
    options = {"device_map": "cpu", "dtype": torch.float32}
    if form == "offloaded":
        places = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
        places |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
        options |= {"device_map": places, "offload_folder": folder / "offload"}
    else:
        options["quantization_config"] = FORMATS[form]()
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def output(model, x):
    """Stays in training mode, where bitsandbytes does not repack."""
    return model.train()(x).logits


def train(gpm, model, new):
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    gpm.attach(optimizer)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model.train()(new, labels=new).loss)
        losses[-1].backward()
        gpm.project_gradients()
        optimizer.step()
    return losses[0].item() - losses[-1].item()


@pytest.mark.parametrize("records_first", [False, True])
@pytest.mark.parametrize("form", [*FORMATS, "offloaded"])
def test_adapters_learn_and_keep_the_promise(tmp_path, form, records_first):
    model, old = loaded(tmp_path, form), tokens(2, 5)
    gpm = GPM(model, threshold=1.0)
    if records_first:
        gpm.consolidate([old], progress=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    if form == "offloaded":  # PEFT leaves an offloaded layer's adapter without values.
        assert any("meta device" in why for why in gpm.report().held_still.values())
        for layer in adapted.modules():
            if isinstance(layer, peft.tuners.lora.Linear) and layer.weight.is_meta:
                layer.lora_A.to_empty(device="cpu"), layer.lora_B.to_empty(device="cpu")
                layer.reset_lora_parameters("default", True)
    if not records_first:
        gpm.consolidate([old], progress=False)
    assert not model.training
    kept = output(adapted, old)
    assert train(gpm, adapted, tokens(4, 6)) > 0.2
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)
    # In 8 bits the activations are rounded too, so that a last bit can grow to one of 127 steps.
    assert relative(output(adapted, old) - kept, kept) < (1e-2 if form == "8 bits" else 1e-4)
    assert max(gpm.verify().values()) < 1e-5

    gpm.save(tmp_path / "memory")
    gpm.load(tmp_path / "memory")
    adapted.base_model.model.model.layers[1].mlp.up_proj.lora_A["default"].weight.data += 0.1
    with pytest.warns(DriftWarning, match=r"^model.layers.1.mlp.up_proj:adapters"):
        gpm.verify()


def test_a_recording_leaves_four_bit_weights_as_they_were_packed(tmp_path):
    model = loaded(tmp_path, "4 bits")
    layer = model.model.layers[0].mlp.up_proj
    layer.support_avx512bf16_for_cpu, packed = True, layer.weight.data.clone()
    recorded(model, tokens(2, 5))
    assert torch.equal(layer.weight.data, packed)
    assert not layer.training


@pytest.mark.parametrize(
    ("form", "is_recorded_plain"), [("torchao", True), ("torchao", False), ("offloaded", False)]
)
def test_a_memory_serves_the_weights_in_another_form_and_is_sealed_at_the_first_step(
    tmp_path, form, is_recorded_plain
):
    other, plain = loaded(tmp_path, form), hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    source, model = (plain, other) if is_recorded_plain else (other, plain)
    gpm = GPM(model)
    gpm.load_state_dict(recorded(source, tokens(2, 5)).state_dict())
    with pytest.warns(CoverageWarning, match=r"^model.layers.* cannot be checked"):
        gpm.verify()
    assert train(gpm, peft.get_peft_model(model, peft.LoraConfig(**LORA)), tokens(4, 6)) > 0.2
    assert max(gpm.verify().values()) < 1e-5
    model.model.layers[1].mlp.up_proj.lora_A["default"].weight.data += 0.1
    with pytest.warns(DriftWarning, match=r"^model.layers.1.mlp.up_proj"):
        gpm.verify()


def test_weights_that_are_quantised_after_the_recording_are_sealed_at_the_first_step():
    model = models.llama(hidden_size=64, intermediate_size=128)
    gpm = recorded(model, tokens(2, 5))
    quantize_(model.model.layers, Int8WeightOnlyConfig())
    train(gpm, peft.get_peft_model(model, peft.LoraConfig(**LORA)), tokens(4, 6))
    assert gpm.verify()["model.layers.1.mlp.up_proj:adapters"] < 1e-5


def test_weights_that_are_quantised_after_attach_are_sealed_at_the_first_step():
    model, new = models.llama(hidden_size=64, intermediate_size=128), tokens(4, 6)
    gpm = recorded(model, tokens(2, 5))
    peft.get_peft_model(model, peft.LoraConfig(**LORA))
    gpm.attach(optimizer := torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))
    quantize_(model, Int8WeightOnlyConfig(), lambda _, name: name.endswith("base_layer"))
    model(new, labels=new).loss.backward()
    optimizer.step()
    assert gpm.verify()["model.layers.1.mlp.up_proj:adapters"] < 1e-5


@pytest.mark.parametrize("is_recorded_plain", [True, False])
def test_steps_on_plain_weights_outdate_the_reading_of_their_adapters(tmp_path, is_recorded_plain):
    other, plain = loaded(tmp_path, "torchao"), hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    memory = recorded(plain if is_recorded_plain else other, tokens(2, 5)).state_dict()
    peft.get_peft_model(other, peft.LoraConfig(**LORA))
    for model in [other, plain]:
        gpm = GPM(model)
        gpm.load_state_dict(memory)
        train(gpm, model, tokens(4, 6))
        memory = gpm.state_dict()
    quantize_(plain.model.layers, Int8WeightOnlyConfig())
    with pytest.warns(CoverageWarning, match=r"^model.layers.* cannot be checked"):
        assert not any(name.endswith(":adapters") for name in gpm.verify())


def test_tensors_that_were_offloaded_join_the_seal_once_they_are_plain(tmp_path):
    other, plain = loaded(tmp_path, "offloaded"), hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    gpm = GPM(plain)
    gpm.load_state_dict(recorded(other, tokens(2, 5)).state_dict())
    train(gpm, plain, tokens(4, 6))
    assert gpm.verify().keys() == recorded(plain, tokens(2, 5)).verify().keys()
    plain.model.embed_tokens.weight.data.normal_()
    with pytest.warns(DriftWarning, match=r"^model.embed_tokens.weight"):
        gpm.verify()


def test_with_an_older_memory_the_adapters_stay_still_until_they_are_recorded(tmp_path):
    model, old = (
        peft.get_peft_model(loaded(tmp_path, "torchao"), peft.LoraConfig(**LORA)),
        tokens(2, 5),
    )
    gpm = GPM(model, threshold=1.0)
    gpm.load(models.format_1("quantised_lora"))
    with pytest.warns(CoverageWarning, match="nothing in the optimiser can move"):
        assert train(gpm, model, tokens(4, 6)) == 0
    with pytest.warns(CoverageWarning, match="first recording, and it frees what was held still"):
        gpm.consolidate([old], progress=False)
    assert train(gpm, model, tokens(4, 6)) > 0.2


def test_a_weight_in_a_buffer_is_recorded():
    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.in_features, self.out_features = 16, 8
            self.register_buffer("qweight", torch.randint(-9, 9, (8, 16), dtype=torch.int8))

        def forward(self, x):
            return x @ self.qweight.float().T

    config, old = peft.LoraConfig(r=2, lora_alpha=64, target_modules=["0"]), torch.randn(3, 16)
    config._register_custom_module({Packed: peft.tuners.lora.Linear})
    model = peft.get_peft_model(torch.nn.Sequential(Packed(), torch.nn.LayerNorm(8)), config)
    before = copy.deepcopy(model.state_dict())
    assert_promise(recorded(model, old), model, old, torch.randn(8, 16), rate=2e-2)
    assert len(moved(model, before)) == 2
