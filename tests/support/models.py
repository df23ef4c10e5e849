"""Tiny real architectures, and the promise that each must keep."""

from zlib import crc32

import numpy as np
import torch
import transformers as hf
from torch import nn

from gpm_fast import GPM
from support import ROOT, relative

WORDS = 40
STORED_TOKENS = torch.arange(3, 13).view(2, 5)
_LAYERS = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TOKENS = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(n_positions=16, n_embd=48, n_layer=2, n_head=2, **_TOKENS)
    )


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_LAYERS | _TOKENS | options))


def opt():
    return hf.OPTForCausalLM(hf.OPTConfig(ffn_dim=64, word_embed_proj_dim=48, **_LAYERS, **_TOKENS))


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(num_labels=5, **_LAYERS, **_TOKENS))


def t5():
    sizes = {"d_model": 48, "d_ff": 64, "d_kv": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes, **_TOKENS))


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    return hf.BartForConditionalGeneration(
        hf.BartConfig(d_model=48, max_position_embeddings=16, **sizes, **_TOKENS)
    )


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    sound = {"num_mel_bins": 16, "max_source_positions": 4, "decoder_start_token_id": 1}
    return hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(d_model=48, **sound, **sizes, **_TOKENS)
    )


def mixtral(**options):
    options = {"num_local_experts": 8, "num_key_value_heads": 2} | options
    return hf.MixtralForCausalLM(hf.MixtralConfig(**_LAYERS | options, **_TOKENS))


def gpt_oss(**options):
    """Its experts are transposed and interleaved, and have biases."""
    options = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 24} | options
    return hf.GptOssForCausalLM(
        hf.GptOssConfig(num_key_value_heads=2, **_LAYERS | options, **_TOKENS)
    )


def deepseek(**options):
    """Its router multiplies by a cast of its weight."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    routing = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    heads = {"num_key_value_heads": 2, "kv_lora_rank": 24, "q_lora_rank": None}
    sizes = experts | routing | heads | _LAYERS | _TOKENS
    return hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**sizes, **options))


def falcon():
    return hf.FalconForCausalLM(hf.FalconConfig(**_LAYERS | _TOKENS))


def jetmoe():
    """It takes each expert's matrix from a stack, for the tokens that it has gathered."""
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1, "kv_channels": 12}
    return hf.JetMoeForCausalLM(
        hf.JetMoeConfig(num_key_value_heads=2, num_local_experts=4, **sizes, **_TOKENS)
    )


def llama4():
    """Each of its experts gets all tokens, with zeros for those of the others."""
    sizes = {"intermediate_size_mlp": 64, "num_key_value_heads": 2, "head_dim": 24}
    return hf.Llama4ForCausalLM(
        hf.Llama4TextConfig(num_local_experts=4, **sizes, **_LAYERS, **_TOKENS)
    )


def wavlm():
    """It hands its layers' weights to torch's function for attention."""
    front = {"conv_dim": (24,), "conv_stride": (8,), "conv_kernel": (8,), "mask_time_prob": 0}
    positions = {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 2}
    return hf.WavLMForCTC(hf.WavLMConfig(layerdrop=0, **front, **positions, **_LAYERS, **_TOKENS))


def mamba():
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "state_size": 4, "time_step_rank": 8}
    return hf.MambaForCausalLM(hf.MambaConfig(conv_kernel=8, **sizes, **_TOKENS))


class _TwoKinds(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
        self.mixtral = mixtral(num_local_experts=2, **sizes).model
        self.lstm = nn.LSTM(16, 16, bias=False, batch_first=True)

    def forward(self, ids):
        hidden = self.mixtral(ids).last_hidden_state
        return hidden + self.lstm(hidden)[0]


def two_kinds():
    """Return the model of tests/data/router_and_lstm_v2, which commit 9b96be0 wrote."""
    return _TwoKinds()


def vit():
    return hf.ViTForImageClassification(
        hf.ViTConfig(image_size=8, patch_size=4, num_labels=5, **_LAYERS)
    )


def resnet():
    sizes = {
        "embedding_size": 16,
        "hidden_sizes": [16, 24],
        "depths": [1, 1],
        "layer_type": "basic",
    }
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=5, **sizes))


def tokens(*shape):
    return torch.randint(3, WORDS, shape)


def call(model, x):
    output = model(**x) if isinstance(x, dict) else model(x)
    return getattr(output, "logits", output)


@torch.no_grad()
def evaluate(model, x):
    return call(model.eval(), x)


def recorded(model, old, **options):
    gpm = GPM(model, threshold=1.0, **options)
    gpm.consolidate([old], progress=False)
    return gpm


def assert_promise(gpm, model, old, new, steps=30, rate=2e-3):
    """After hard training the old output is unchanged to rounding, and the new loss has fallen."""
    kept, start = evaluate(model, old), evaluate(model, new)
    labels = start + start.std() * torch.randn_like(start)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], rate, weight_decay=0.1
    )
    gpm.attach(optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(call(model.train(), new), labels).backward()
        optimizer.step()
    assert relative(evaluate(model, old) - kept, kept) < 1e-4
    assert (evaluate(model, new) - labels).norm() < 0.97 * (start - labels).norm()


def with_fixed_weights(model):
    """Give the model weights that depend on no release of torch, so that a stored memory fits it.

    tests/data/mixtral_v1 and tied_llama_v1 hold `recorded(model, STORED_TOKENS)` of such models.
    """
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            values = np.random.RandomState(crc32(name.encode())).normal(0, 0.02, parameter.shape)
            parameter.data.copy_(torch.from_numpy(values))
    return model


def format_1(name):
    """Return the path of a memory that the last code of format 1, commit e0600ee, wrote."""
    return ROOT / f"tests/data/{name}_v1.safetensors"


def moved(model, before):
    """Returns the names of the parameters that differ from those in a copy of the state dict."""
    return {n for n, p in model.named_parameters() if not torch.equal(p, before[n])}
