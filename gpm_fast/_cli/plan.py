"""Calculate what GPM costs each process for a Hugging Face model, without loading it."""

import json
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases.budget import Budget, MethodChoice
from gpm_fast._bases.settings import DEFAULT_MEMORY_BUDGET, METHODS
from gpm_fast._cli import positive, require
from gpm_fast._model.scan import classify, scan_model
from gpm_fast._model.sites import Site
from gpm_fast._utils import format_bytes, format_table

_FP32 = 4
# These are the endings of older class names, each with the Auto classes that may now serve it.
_ANY_LANGUAGE_MODEL = ("ForSeq2SeqLM", "ForCausalLM", "ForMaskedLM")
_AUTO_CLASSES = {
    "LMHeadModel": _ANY_LANGUAGE_MODEL,
    "WithLMHead": _ANY_LANGUAGE_MODEL,
    "ForConditionalGeneration": ("ForSeq2SeqLM", "ForImageTextToText", "ForCausalLM"),
    "Model": ("",),
}
_ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}


class Mesh(NamedTuple):
    """The number of processes along each axis of parallelism."""

    ddp: int = 1
    fsdp: int = 1
    tp: int = 1

    def __str__(self) -> str:
        return ",".join(f"{axis}={n}" for axis, n in self._asdict().items() if n > 1) or "ddp=1"


class Shape(NamedTuple):
    """The sizes of a layer that has a basis."""

    outputs: int  # 0 for a tied head, which is only recorded
    width: int
    source: Hashable  # equal for layers that read the same tensor
    fsdp_splits: str  # "outputs" or "width"
    tp_splits: str | None


class Costs(NamedTuple):
    """Costs in bytes, except `operations` and `all_reduces`. The last four are for one step."""

    whole_bases: int
    packed_bases: int
    anchors: int
    recording: int
    operations: int
    memory_traffic: int
    all_reduces: int
    all_reduced: int


def costs(
    shapes: Sequence[Shape], ranks: Sequence[int], mesh: Mesh, itemsize: int, method: str
) -> Costs:
    """Return what GPM costs the busiest process of the mesh."""
    packed: dict[Hashable, int] = {}
    splitting: set[str] = set()
    anchors = operations = traffic = reduced = 0
    for shape, k in zip(shapes, ranks, strict=True):
        if not shape.outputs:
            continue
        sizes, split_by = {"outputs": shape.outputs, "width": shape.width}, set()
        for axis, side in (("tp", shape.tp_splits), ("fsdp", shape.fsdp_splits)):
            if side and (parts := getattr(mesh, axis)) > 1:
                sizes[side] = math.ceil(sizes[side] / parts)
                split_by |= {axis} if side == "width" else set()
        m, d = sizes.values()
        if k == shape.width:  # No kernel runs: the gradient is cleared and the weight copied back.
            anchors, traffic = anchors + m * d * itemsize, traffic + 4 * m * d * itemsize
            continue
        projecting = k if split_by else min(k, d - k)
        packed[shape.source, d] = d * (k if projecting == k else d) * itemsize
        passes = 3 if split_by else 2  # A split layer is read once more, before the all-reduce.
        anchors += m * k * _FP32
        operations += 2 * passes * m * d * (projecting + k)
        traffic += (2 * passes * m + projecting + k) * d * itemsize + m * k * _FP32
        reduced += 2 * len(split_by) * m * k * _FP32
        splitting |= split_by
    whole = {shape.source: shape.width * k * _FP32 for shape, k in zip(shapes, ranks, strict=True)}
    recording = _recording_bytes(shapes, ranks, math.prod(mesh), method)
    step = (operations, traffic, 2 * len(splitting), reduced)
    return Costs(sum(whole.values()), sum(packed.values()), anchors, recording, *step)


def _recording_bytes(shapes: Sequence[Shape], ranks: Sequence[int], world: int, method: str) -> int:
    """Return a first task's peak: its statistics, one round's messages and one eigenproblem."""
    wanted = {
        s.source: MethodChoice(method, s.width, k) for s, k in zip(shapes, ranks, strict=True)
    }
    budget = Budget((wanted[shape.source] for shape in shapes), DEFAULT_MEMORY_BUDGET)
    plans = [  # Only a single process counts sharing toward the budget.
        budget.resolve(wanted[source]) if world > 1 else budget.take(wanted[source], readers)
        for source, readers in Counter(shape.source for shape in shapes).items()
    ]
    kept = sum(p.kept_bytes for p in plans) + sum(p.shared_bytes for p in set(plans))
    messages = sorted((8 * p.width * (p.width if p.uses_gram else p.columns), p) for p in plans)
    copied = [size for size, p in messages if p.method == "incremental" and not p.uses_gram]
    sent = messages[-1][0] + sum(copied[-world:]) if world > 1 else 0
    return kept + sent + max(plan.finishing_bytes for plan in plans)


class ModelShapes(NamedTuple):
    shapes: list[Shape]
    parameters: int
    sharing_is_known: bool
    architecture: str
    heads: int  # key-value heads, which tensor parallelism must divide; 0 if there are none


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
    sites = list(classify(scan_model(model)).sites)
    if not any(site.is_projected for site in sites):
        raise ValueError(f"{source} has no layer that can be projected")
    inputs = _observed_inputs(model, sites)  # These stay alive, so that no id is reused.
    shapes = [
        Shape(
            site.region.count(site.weight) * site.is_projected,
            site.width,
            (tuple(map(id, inputs.get(site, ()))) or site.name, site.uses[0].part.name),
            "width" if site.region.dim == 0 else "outputs",
            _tp_splits(model.tp_plan or {}, site.name),
        )
        for site in sites
    ]
    text = config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 0)
    return ModelShapes(shapes, model.num_parameters(), bool(inputs), type(model).__name__, heads)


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
    add("--mesh", type=_mesh, help="such as ddp=2,fsdp=4,tp=8; default: one process", **many)
    add("--dtype", choices=_ITEMSIZES, default="float32", help="of the optimiser's weights")
    add("--method", choices=METHODS, default="auto", help="of recording")
    add("--json", action="store_true", help="print it as JSON")


def run(arguments: Namespace) -> None:
    if not arguments.rank and not arguments.share:
        raise ValueError("give the bases' size, as --rank 256 or --share 0.4")
    require("transformers", "plan", extra="transformers")
    shapes, parameters, sharing_is_known, architecture, heads = model_shapes(arguments.config)
    meshes, itemsize = arguments.mesh or [Mesh()], _ITEMSIZES[arguments.dtype]
    if any(mesh.tp > 1 for mesh in meshes) and not any(shape.tp_splits for shape in shapes):
        raise ValueError(f"{arguments.config} has no tensor-parallel plan; leave tp out of --mesh")
    if uneven := [mesh.tp for mesh in meshes if heads % mesh.tp]:
        raise ValueError(f"tp={uneven[0]} does not divide the model's {heads} key-value heads")
    sizes = {str(k): [min(k, shape.width) for shape in shapes] for k in arguments.rank}
    sizes |= {f"{s:g} d": [max(1, round(s * x.width)) for x in shapes] for s in arguments.share}
    rows = [
        (str(mesh), label, costs(shapes, ranks, mesh, itemsize, arguments.method))
        for mesh in meshes
        for label, ranks in sizes.items()
    ]
    if arguments.json:
        print(json.dumps([{"mesh": m, "k": k, **c._asdict()} for m, k, c in rows], indent=1))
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
    header = ["mesh", "k", *(n.replace("all_", "all-").replace("_", " ") for n in Costs._fields)]
    print(format_table(header, ([mesh, k, *_cells(found)] for mesh, k, found in rows)))
    print("The last four columns are for one step: a projection and a restore.")


def _cells(found: Costs) -> list[str]:
    cells = {name: format_bytes(value) for name, value in found._asdict().items()}
    cells["operations"] = cells["operations"].replace("B", "FLOP")
    cells["all_reduces"] = str(found.all_reduces)
    return list(cells.values())


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < (share := float(text)) <= 1:
            return share
    raise ArgumentTypeError(f"{text!r} is not a share in (0, 1], such as 0.4")


def _mesh(text: str) -> Mesh:
    pairs = [part.strip().partition("=") for part in text.split(",")]
    axes = [axis for axis, _, _ in pairs]
    if len(set(axes) & set(Mesh._fields)) != len(axes):
        raise ArgumentTypeError(f"{text!r} is not like ddp=2,fsdp=4,tp=8, with each at most once")
    return Mesh(**{axis: positive(size) for axis, _, size in pairs})
