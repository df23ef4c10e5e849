"""Samples for the benchmark of bases: for each width, two tasks of 8,192."""

from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

_TOKENS, _CONTEXT = 8192, 128


def distilgpt2_samples(path: Path) -> list[Tensor]:
    """The inputs of a middle block's two MLP layers, on the start and on the end of a text."""
    text = path.read_text(encoding="utf-8-sig")
    if find_spec("transformers") is None:
        raise ValueError("--text needs the transformers package")
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    if len(ids) < 2 * _TOKENS:
        raise ValueError(f"{path} has {len(ids):,} tokens; the benchmark needs {2 * _TOKENS:,}")
    model = AutoModel.from_pretrained(name).eval()
    seen: dict[torch.nn.Module, list[Tensor]] = {}
    for layer in (model.h[3].mlp.c_fc, model.h[3].mlp.c_proj):
        layer.register_forward_pre_hook(lambda m, args: seen.setdefault(m, []).append(args[0]))
    with torch.no_grad():
        for batch in torch.tensor(ids[:_TOKENS] + ids[-_TOKENS:]).view(-1, 8, _CONTEXT):
            model(batch)
    return [torch.cat(parts).view(2, _TOKENS, -1) for parts in seen.values()]


def synthetic_samples(tiny: bool) -> list[Tensor]:
    """Energies fall as 1 / rank. The second task has its own order of the same directions."""
    generator, count = torch.Generator().manual_seed(0), 300 if tiny else _TOKENS
    tasks = []
    for width in (24, 150) if tiny else (768, 3072):
        axes = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
        sizes = torch.arange(1, width + 1).rsqrt()
        sizes = torch.stack([sizes, sizes.roll(width // 8)])[:, None]
        tasks.append(torch.randn(2, count, width, generator=generator) * sizes @ axes)
    return tasks
