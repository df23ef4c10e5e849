"""Calculate what GPM costs each process for a Hugging Face model, without loading it."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import accumulate, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases.settings import METHODS
from gpm_fast._cli import positive, require
from gpm_fast._cli.costs import Mesh, Shape, costs
from gpm_fast._model.layers.found import Layout
from gpm_fast._model.scan import Facts, classify, scan_model
from gpm_fast._model.sites import Site
from gpm_fast._utils import format_bytes, format_table
from gpm_fast._warnings import some

# These are the endings of older class names, each with the Auto classes that may now serve it.
_ANY_LANGUAGE_MODEL = ("ForSeq2SeqLM", "ForCausalLM", "ForMaskedLM")
_AUTO_CLASSES = {
    "LMHeadModel": _ANY_LANGUAGE_MODEL,
    "WithLMHead": _ANY_LANGUAGE_MODEL,
    "ForConditionalGeneration": ("ForSeq2SeqLM", "ForImageTextToText", "ForCausalLM"),
    "Model": ("",),
}
_ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}


class ModelShapes(NamedTuple):
    shapes: list[Shape]
    parameters: int
    sharing_is_known: bool
    architecture: str
    heads: int  # key-value heads, which tensor parallelism must divide; 0 if there are none
    uncounted: dict[str, int]  # These are the sizes of bare parameters that a recording may find.


def model_shapes(source: str) -> ModelShapes:
    """Build a model on the meta device, from a config.json, its folder or a name on the Hub."""
    import transformers

    if source.endswith(".json") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        with torch.device("meta"):
            model = _model_of(config)
    except Exception as error:  # Each architecture raises its own kinds of error.
        raise ValueError(f"{source} gives no model: {' '.join(str(error).split())}") from error
    structure = scan_model(model)
    # A matrix named `weight`, such as a router's, is taken to lie as a linear layer's does.
    matrices = (own for own in classify(structure).candidates if len(own.placement.shape) == 2)
    layouts = {n: Layout(1) for own in matrices for n in own.owners if n.endswith(".weight")}
    scan = classify(structure, Facts(layouts=layouts))
    sites = list(scan.sites)
    uncounted = {next(iter(own.owners)): own.placement.shape.numel() for own in scan.candidates}
    if not any(site.is_projected for site in sites):
        raise ValueError(f"{source} has no layer that can be projected")
    inputs = _observed_inputs(model, sites)  # These stay alive, so that no id is reused.
    *starts, parameters = accumulate((p.numel() for p in model.parameters()), initial=0)
    offsets = dict(zip(model.parameters(), starts, strict=True))
    shapes = [
        Shape(
            site,
            (tuple(map(id, inputs.get(site, ()))) or site.name, site.uses[0].part.name),
            _tp_splits(model.tp_plan or {}, site.name),
            offsets[site.weight],
            parameters,
        )
        for site in sites
    ]
    text = config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 0)
    return ModelShapes(shapes, parameters, bool(inputs), type(model).__name__, heads, uncounted)


def _model_of(config: Any) -> Any:
    """Build the class that a configuration names, or the one that has since taken its place."""
    import transformers

    name = config.architectures[0] if config.architectures else "Model"
    named = getattr(transformers, name, None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named(config)
    heads = next((own for ending, own in _AUTO_CLASSES.items() if name.endswith(ending)), None)
    for head in heads or [name[name.rfind("For") :]]:
        if auto := getattr(transformers, f"AutoModel{head}", None):
            with suppress(ValueError):  # This kind of model has no such head.
                return auto.from_config(config)
    raise ValueError(f"transformers has no {name}, nor a {config.model_type} model with its head")


def _tp_splits(plan: dict[str, str], name: str) -> str | None:
    style = next((style for pattern, style in plan.items() if fnmatchcase(name, pattern)), "")
    return "width" if "rowwise" in style else "outputs" if "colwise" in style else None


def _observed_inputs(model: Any, sites: list[Site]) -> dict[Site, list[Tensor]]:
    """Return each layer's inputs, or nothing if the model cannot run on meta tokens."""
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


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a config.json, its folder, or a name on the Hub")
    many: dict[str, Any] = {"action": "extend", "nargs": "+"}
    add("--rank", type=positive, default=[], metavar="K", help="of every basis", **many)
    add("--share", type=_share, default=[], help="each basis's rank, as a share of d", **many)
    add("--mesh", type=_mesh, help="such as ddp=2,fsdp=4,tp=8, or zero3=64; default: one", **many)
    add("--offload", action="store_true", help="ZeRO keeps the optimiser on the CPU")
    add("--dtype", choices=_ITEMSIZES, default="float32", help="of the weights, without ZeRO")
    add("--method", choices=METHODS, default="auto", help="of recording")
    add("--json", action="store_true", help="print it as JSON")


def run(arguments: Namespace) -> None:
    if not arguments.rank and not arguments.share:
        raise ValueError("give the bases' size, as --rank 256 or --share 0.4")
    require("transformers", "plan", extra="transformers")
    model = model_shapes(arguments.config)
    shapes, parameters, sharing_is_known, architecture, heads, uncounted = model
    meshes, itemsize = arguments.mesh or [Mesh()], _ITEMSIZES[arguments.dtype]
    if any(mesh.tp > 1 for mesh in meshes) and not any(shape.tp_splits for shape in shapes):
        raise ValueError(f"{arguments.config} has no tensor-parallel plan; leave tp out of --mesh")
    if uneven := [mesh.tp for mesh in meshes if heads % mesh.tp]:
        raise ValueError(f"tp={uneven[0]} does not divide the model's {heads} key-value heads")
    if arguments.offload and not all(mesh.zero for mesh in meshes):
        raise ValueError("--offload is for ZeRO; give it a --mesh such as zero2=8")
    sizes = {str(k): [min(k, shape.width) for shape in shapes] for k in arguments.rank}
    sizes |= {f"{s:g} d": [max(1, round(s * x.width)) for x in shapes] for s in arguments.share}
    rows = []
    for mesh, (label, ranks) in product(meshes, sizes.items()):
        found = costs(shapes, ranks, mesh, itemsize, arguments.method)._asdict()
        if arguments.offload:
            found["host_operations"] = costs(shapes, ranks, Mesh(), 4, arguments.method).operations
        rows.append((str(mesh), label, found))
    if uncounted:
        print(
            f"Bare parameters are not counted, since only a recording shows whether they are "
            f"projected: {some([*uncounted])}, with {sum(uncounted.values()) / parameters:.1%} of "
            "all parameters.",
            file=sys.stderr if arguments.json else sys.stdout,
        )
    if arguments.json:
        print(json.dumps([{"mesh": m, "k": k, **c} for m, k, c in rows], indent=1))
        return
    projected = sum(shape.outputs * shape.width for shape in shapes) / parameters
    print(
        f"Calculated for the busiest rank, not measured. {len(shapes)} projected layers hold "
        f"{projected:.0%} of {architecture}'s {parameters:,} {arguments.dtype} parameters."
    )
    if not sharing_is_known:
        print(
            "The model does not run without weights, so no layers are counted as sharing a basis."
        )
    header = ["mesh", "k", *(n.replace("all_", "all-").replace("_", " ") for n in rows[0][2])]
    print(format_table(header, ([mesh, k, *_cells(found)] for mesh, k, found in rows)))
    notes = ["The columns from operations on are for one step: a projection and a restore."]
    if any(mesh.zero for mesh in meshes):
        notes += ["ZeRO steps in fp32, with those all-reduces for each group or sub-group."]
    if arguments.offload:
        notes += [
            "Under offload, the host has the packed bases, the anchors and the step's work. Host "
            "operations are those of all processes together, since they share its cores."
        ]
    print(*notes, sep="\n")


def _cells(found: dict[str, int]) -> list[str]:
    cells = {
        name: format_bytes(value).replace("B", "FLOP" if name.endswith("operations") else "B")
        for name, value in found.items()
    }
    return list((cells | {"all_reduces": str(found["all_reduces"])}).values())


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < (share := float(text)) <= 1:
            return share
    raise ArgumentTypeError(f"{text!r} is not a share in (0, 1], such as 0.4")


def _mesh(text: str) -> Mesh:
    pairs = [part.strip().partition("=") for part in text.split(",")]
    axes = [axis for axis, _, _ in pairs]
    if len(set(axes) & set(Mesh._fields)) != len(axes):
        raise ArgumentTypeError(f"{text!r} is not like zero3=8 or ddp=2,fsdp=4,tp=8, each once")
    if axes[1:] and any(axis.startswith("zero") for axis in axes):
        raise ArgumentTypeError(f"{text!r} is not served: a stage of ZeRO takes all processes")
    return Mesh(**{axis: positive(size) for axis, _, size in pairs})
