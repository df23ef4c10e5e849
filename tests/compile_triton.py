"""Compiles each configuration of a Triton kernel for one chip, and prints its facts.

A program of its own, since a process that interprets Triton cannot compile it.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpm_fast._backends.triton import kernel, moments
from gpm_fast._backends.triton.config import choose_config
from gpm_fast._backends.triton.table import Phase


def projection_facts(config, phase, arch):
    constants = kernel.constants(config, phase)
    signature = {"table": "*i64", "addresses": "*i64", "scratch": "*fp32", "parts": "*fp32"}
    signature |= dict.fromkeys(["layers", "tiles", "slice_units"], "i32")
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}  # as at a launch
    source = ASTSource(kernel.project_kernel, signature, constants, aligned)
    named = {"config": f"{config} {phase.name}", "aligned": config.aligned}
    return named | facts(source, kernel.options(config), arch)


def moment_facts(function, dtype, is_gram, arch):
    """As they compile for aligned tensors whose sizes are multiples of 16."""
    known = {
        "x": f"*{dtype}",
        "sums": "*fp64",
        "gain": "*fp64",
        "stride": "i64",
        "GRAM": "constexpr",
    }
    known |= dict.fromkeys(["count", "width", "columns", "normalize"], "i32")
    signature = {name: known.get(name, "*fp32") for name in function.arg_names}
    hinted = [i for i, name in enumerate(signature) if name not in ("count", "normalize", "GRAM")]
    source = ASTSource(
        function, signature, {"GRAM": is_gram}, {(i,): [["tt.divisibility", 16]] for i in hinted}
    )
    return {"config": f"{function.__name__} {dtype} {is_gram=}"} | facts(
        source, moments.OPTIONS, arch
    )


def facts(source, options, arch):
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    return {
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(int(n) for n in re.findall(r"(?:STACK|LOCAL):(\d+)", usage)),
        "mma": sorted(set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)\S+", ptx))),
        "accesses": sorted(set(re.findall(r"\b(?:ld|st)\.global\S+", ptx))),
        "async_bytes": sorted(
            {int(n, 0) for n in re.findall(r"cp\.async\.c\S+ \[.*?\], \[.*?\], (\w+)", ptx)}
        ),
    }


def all_facts(arch, what, phases):
    if what == "moments":
        functions = (moments.moment_coefficients_kernel, moments.moment_sums_kernel)
        cases = product(functions, ("fp32", "bf16", "fp16"), (False, True))
        return [moment_facts(*case, arch) for case in cases]
    cases = product(range(1, 16_384), [getattr(torch, what)], (False, True), (False, True))
    configs = sorted({choose_config(*case, arch) for case in cases}, key=str)
    return [projection_facts(config, phase, arch) for config in configs for phase in phases]


if __name__ == "__main__":
    print(json.dumps(all_facts(int(sys.argv[1]), sys.argv[2], [Phase[n] for n in sys.argv[3:]])))
