"""A Hugging Face configuration as the shapes of its projected layers. No weight is allocated."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from gpm_fast._cli.plan.costs import Shape
from gpm_fast._model.scan import scan_model
from gpm_fast._model.sites import Site

# These are the endings of older class names, each with the Auto classes that may now serve it.
_ANY_LANGUAGE_MODEL = ("ForSeq2SeqLM", "ForCausalLM", "ForMaskedLM")
_HEADS = {
    "LMHeadModel": _ANY_LANGUAGE_MODEL,
    "WithLMHead": _ANY_LANGUAGE_MODEL,
    "ForConditionalGeneration": ("ForSeq2SeqLM", "ForImageTextToText", "ForCausalLM"),
    "Model": ("",),
}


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
        with torch.device("meta"):
            model = _model_of(config)
    except Exception as error:  # each architecture has its own kinds
        raise ValueError(f"{source} gives no model: {' '.join(str(error).split())}") from error
    sites = list(scan_model(model, (), ()).sites)
    if not any(site.is_projected for site in sites):
        raise ValueError(f"{source} has no layer that can be projected")
    inputs = _observed_inputs(model, sites)  # kept alive, so that no id is reused
    shapes = [
        Shape(
            site.region.select(site.weight).numel() // site.width * site.is_projected,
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


def _model_of(config: Any) -> Any:
    """Build the class that a configuration names, or the one that has since taken its place."""
    name = config.architectures[0] if config.architectures else "Model"
    named = getattr(transformers, name, None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named(config)
    heads = next((own for ending, own in _HEADS.items() if name.endswith(ending)), None)
    for head in heads or [name[name.rfind("For") :]]:
        if auto := getattr(transformers, f"AutoModel{head}", None):
            with suppress(ValueError):  # This kind of model has no such head.
                return auto.from_config(config)
    raise ValueError(f"transformers has no {name}, nor a {config.model_type} model with its head")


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
