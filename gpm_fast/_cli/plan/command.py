"""Calculate what GPM costs each process for a Hugging Face model, without loading it."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from gpm_fast._bases.settings import METHODS
from gpm_fast._cli.arguments import positive
from gpm_fast._cli.plan.costs import Costs, Mesh, costs
from gpm_fast._table import format_table

_ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}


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
    if find_spec("transformers") is None:
        raise ValueError("plan needs transformers: install this package's transformers extra")
    from gpm_fast._cli.plan.shapes import outline

    shapes, parameters, sharing_is_known, architecture, heads = outline(arguments.config)
    meshes, itemsize = arguments.mesh or [Mesh()], _ITEMSIZES[arguments.dtype]
    if any(mesh.tp > 1 for mesh in meshes) and not any(shape.tp_cuts for shape in shapes):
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


def _cells(found: Costs) -> list[object]:
    return [
        value if name == "all_reduces" else _scaled(value, "FLOP" if name == "operations" else "B")
        for name, value in found._asdict().items()
    ]


def _scaled(count: int, unit: str) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{float(f'{count / 1000**power:.3g}'):g} {' kMGTP'[power].strip()}{unit}"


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
