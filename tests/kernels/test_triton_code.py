"""The code that the Triton kernels compile to, for chips that need not be present.

A kernel takes seconds to compile, so each configuration meets one or two toolchains, in a rotation.
"""

import json
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import pytest
import torch
from support import EXTRA, ROOT, SHARED_MEMORY, run_python, sass

from gpm_fast._backends.triton.config import (
    WIDEST_BLOCK,
    choose_adamw_config,
    choose_config,
    choose_row_config,
    largest_adamw_rank,
)
from gpm_fast._backends.triton.table import WORD_COUNTS

pytestmark = pytest.mark.host

OPERANDS = {"float32": "f16", "bfloat16": "bf16", "float16": "f16"}
TOOLCHAINS = [("installed", 90), ("installed", 80), ("oldest", 90), ("installed", 89)]
RANKS = (16, 32, 64, 128, 300)
KINDS = ["project", "adamw", "row_adamw"]


class Case(NamedTuple):
    kind: str
    arch: int
    dtype: str
    transposed: bool = False
    aligned: bool = True
    rank: int = 1
    precision: str = "highest"

    def config(self):
        """Return the configuration, or None if the layer is refused."""
        layer = (self.rank, getattr(torch, self.dtype), self.transposed, self.aligned)
        if self.kind == "project":
            return choose_config(*layer, self.arch)
        choose, largest = choose_row_config, WIDEST_BLOCK
        if self.kind == "adamw":
            choose = choose_adamw_config
            largest = largest_adamw_rank(layer[1], self.aligned, self.arch)
        if self.rank > largest:
            return None
        return choose(*layer, self.precision == "highest", self.arch)


def distinct_cases(kind, arch, ranks=RANKS):
    both = (False, True)
    layers = product(OPERANDS, both, both, ranks, ("highest", "high"))
    cases = {}
    for layer in layers:
        case = Case(kind, arch, *layer)
        cases.setdefault(case.config(), case)
    cases.pop(None, None)
    return cases


def covering(kind):
    """Return (version, case) pairs in which every configuration of every chip appears."""
    pairs = []
    cases = sorted(distinct_cases(kind, 90).values(), key=lambda case: (case.aligned, case.dtype))
    for number, case in enumerate(cases):
        # The extra turn after each round keeps a rank from always meeting one toolchain.
        version, arch = TOOLCHAINS[(number + number // 4) % 4]
        is_there = case._replace(arch=arch).config() == case.config()
        pairs.append((version, case._replace(arch=arch if is_there else 90)))
    # Llama's layers always meet the H100 with the oldest Triton, which rented machines have.
    llama = [case for _, case in pairs if case[2:5] == ("bfloat16", False, True)]
    pairs += [("oldest", case._replace(arch=90)) for case in llama]
    high = ("float32", False, True, 128, "high")
    pairs += [("oldest", case._replace(arch=90)) for _, case in pairs if case[2:] == high]
    seen = {case.config() for _, case in pairs}
    only_older = [case for config, case in distinct_cases(kind, 80).items() if config not in seen]
    pairs += [("installed", c._replace(arch=(80, 89)[i % 2])) for i, c in enumerate(only_older)]
    return list(dict.fromkeys(pairs))


def all_cases():
    pairs = [pair for kind in KINDS for pair in covering(kind)]
    pairs += [("oldest", Case("write", 90, "int64")), ("oldest", Case("race", 90, "bfloat16"))]
    dtypes = ["bfloat16", "float16", "bfloat16", "float32"]
    for (version, arch), dtype in zip(TOOLCHAINS, dtypes, strict=True):
        pairs.append((version, Case("gram", arch, dtype)))
    return pairs


@pytest.mark.parametrize("kind", KINDS)
def test_the_rotation_covers_every_configuration_and_each_dtype_on_each_toolchain(kind):
    pairs = covering(kind)
    for arch in SHARED_MEMORY:
        everything = distinct_cases(kind, arch, ranks=range(1, 300))
        assert everything.keys() <= {case.config() for _, case in pairs}
    for feature, values in [("dtype", OPERANDS), ("transposed", (0, 1)), ("aligned", (0, 1))]:
        met = {((version, case.arch), getattr(case, feature)) for version, case in pairs}
        assert met == set(product(TOOLCHAINS, values))


def expected_loads(case, config):
    """Return each kernel's name, and the number of loads in each of its sweeps."""
    is_fp32 = case.dtype == "float32"
    whole = 1 + is_fp32  # the basis's parts in W M, and below in the other products
    basis = 1 if config.rounded else whole
    if case.kind == "row_adamw":  # the second kernel has a form that restores
        restoring = [3 + basis, 1 + basis] if is_fp32 else [4]
        sums = [1 + whole, 1 + basis]
        return [("row_sums", sums), ("row_update", [3 + basis]), ("row_update", restoring)]
    if config.tiled:  # in fp16 a patch also loads its rows' scales
        return [("coefficients", [1 + basis]), ("update", [2 * basis + (case.dtype != "bfloat16")])]
    if not config.rule:
        return [("project", [1 + basis] * 2)]
    apart = is_fp32 and (config.block_k > 32 or not case.aligned)
    last = 1 + basis if is_fp32 else 5
    return [("adamw", [1 + basis, 4 + basis, *[1 + whole] * apart, last])]


def check_layer_kernels(case, kernels):
    config = case.config()
    expected = expected_loads(case, config)
    names = [f"{name}_kernel" for name, _ in expected]
    assert [kernel["name"] for kernel in kernels] == names, "a call compiled a kernel anew"
    for kernel, (kind, loads) in zip(kernels, expected, strict=True):
        operand = OPERANDS[case.dtype]
        assert kernel["mma"]
        assert all(f".f32.{operand}.{operand}" in name for name in kernel["mma"])
        if case.arch == 90 and (case.aligned or not config.rule or case.dtype != "float32"):
            assert all(name.startswith("wgmma") for name in kernel["mma"])
            assert kernel["wgmmas"], "the check for races has found no wgmma"
        if case.aligned:
            assert kernel["sweeps"] == [{"async": n, "waiting": 0} for n in loads]
            # Narrower accesses remain for the tables, the anchors and fp16's scales.
            has_scales = kind == "update" and operand == "f16"
            # The smallest blocks of the basis have only 8 bytes for each thread.
            block_d = config.tiling.block_d
            if kind == "row_sums" and case.dtype != "float32":
                block_d = max(block_d, 64)
            basis_bytes = block_d * config.block_k * 2
            sizes = {16, min(16, basis_bytes // (32 * config.tiling.num_warps))}
            assert set(kernel["async_bytes"]) == sizes | ({4} if has_scales else set())
            assert not any(name.endswith("b16") for name in kernel["accesses"])
            assert any(name.startswith("st.global.v4") for name in kernel["accesses"])


def check(case, kernels):
    for kernel in kernels:
        assert kernel["spilled"] == 0
        assert kernel["shared"] <= SHARED_MEMORY[case.arch]
        assert bool(kernel["races"]) == (case.kind == "race")
    if case.kind == "write":
        assert len(kernels) == len(WORD_COUNTS)
    elif case.kind == "gram":
        # Without a probe, the first of the two kernels only measures.
        in_tf32 = [any(".f32.tf32.tf32" in name for name in kernel["mma"]) for kernel in kernels]
        assert in_tf32 == [False, True, True, True]
        # X P has none. Xᵀ X sums down the rows of the caller's matrix, and cannot avoid them.
        stores = [bool(kernel["transposing_stores"]) for kernel in kernels]
        assert stores == [False, case.arch == 90] * 2
    elif case.kind != "race":
        check_layer_kernels(case, kernels)


@pytest.mark.parametrize(
    ("write", "left_in_flight", "is_race"),
    [
        ("LDSM.16.M88.4 R4, [R2]", 1, True),
        ("LDSM.16.M88.4 R4, [R2]", 0, False),
        ("IMAD.WIDE R3, R0, R1, R2", 1, True),
        ("IMAD R3, R0, R1, R2", 1, False),
        ("LOP3.LUT P0, R31, R0, R1, RZ, 0xc0, !PT", 1, True),
        ("STS [R2], R4", 1, False),
    ],
)
def test_a_write_to_a_wgmma_in_flight_is_found_across_turns(write, left_in_flight, is_race):
    lines = [
        write,
        "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_in_flight:#x}",
        "@P1 BRA 0x0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "MOV R4, RZ",
        "EXIT",
    ]
    listing = "".join(f"/*{16 * n:04x}*/ {x} ;\n /* 0x{0:016x} */\n" for n, x in enumerate(lines))
    assert [one.address for one in sass.wgmma_races(sass.instructions(listing))] == [0] * is_race


@pytest.mark.compiles
@pytest.mark.longest
@pytest.mark.parametrize("version", ["installed", "oldest"])
def test_every_configuration_compiles_once_and_to_the_intended_code(version):
    if not (find_spec("triton") if version == "installed" else any(EXTRA.glob("triton-3.6*"))):
        pytest.skip(f"needs the {version} Triton, which `make test-slow` fetches")
    folders = [ROOT, ROOT / "tests"] if version == "installed" else [EXTRA, ROOT, ROOT / "tests"]
    # Line numbers change no instruction, and take a seventh of the time.
    variables = {"PYTHONPATH": ":".join(map(str, folders)), "TRITON_DISABLE_LINE_INFO": "1"}
    cases = [case for wanted, case in all_cases() if wanted == version]
    done = run_python(ROOT / "tests/kernels/compile_triton.py", json.dumps(cases), **variables)
    faults = []
    for case, kernels in zip(cases, json.loads(done.stdout), strict=True):
        try:
            check(case, kernels)
        except AssertionError as error:
            faults.append(f"{case}: {error}\n{kernels}")
    assert not faults, "\n\n".join(faults)
