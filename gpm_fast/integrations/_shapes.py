"""A Hugging Face configuration as the shapes of its projected layers. No weight is allocated."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from gpm_fast._training.costs import Shape
from gpm_fast._training.inventory import Site, take_inventory


class Outline(NamedTuple):
    shapes: list[Shape]
    parameters: int
    sharing_is_known: bool
    architecture: str
    heads: int  # the fewest that tensor parallelism must deal out; 0 if the model has none


def outline(source: str) -> Outline:
    """`source` is a config.json, its folder, or a name on the Hub."""
    if source.endswith(".json") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        named = config.architectures and getattr(transformers, config.architectures[0])
        with torch.device("meta"):
            model = named(config) if named else transformers.AutoModel.from_config(config)
    except Exception as error:  # each architecture has its own kinds
        raise ValueError(f"{source} gives no model: {' '.join(str(error).split())}") from error
    sites = take_inventory(model, (), ()).sites
    if not sites:
        raise ValueError(f"{source} has no layer that can be projected")
    inputs = _observed_inputs(model, sites)  # kept alive, so that no id is reused
    shapes = [
        Shape(
            site.region.select(site.weight).numel() // site.width,
            site.width,
            (tuple(map(id, inputs.get(site, ()))) or site.name, site.uses[0].part.name),
            "width" if site.region.dim == 0 else "outputs",
            _tp_cuts(model.tp_plan or {}, site.name),
        )
        for site in sites
    ]
    text = config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 0)
    return Outline(shapes, model.num_parameters(), bool(inputs), type(model).__name__, heads)


def _tp_cuts(plan: dict[str, str], name: str) -> str | None:
    style = next((style for pattern, style in plan.items() if fnmatchcase(name, pattern)), "")
    return "width" if "rowwise" in style else "outputs" if "colwise" in style else None


def _observed_inputs(model: Any, sites: list[Site]) -> dict[Site, list[Tensor]]:
    """Empty for a model that takes no tokens, or whose course depends on their values."""
    inputs: dict[Site, list[Tensor]] = {}
    for site in sites:
        for module in site.modules:
            module.register_forward_pre_hook(
                lambda _, args, site=site: inputs.setdefault(site, []).extend(args[:1])
            )
    tokens = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    try:
        with torch.no_grad():
            model.eval()(input_ids=tokens, **decoder)
    except Exception:
        return {}
    return inputs
