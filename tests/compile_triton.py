"""Compiles each configuration of the Triton kernel for one chip and dtype, and prints its facts.

A program of its own, since a process that interprets Triton cannot compile it.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpm_fast._backends.triton import kernel
from gpm_fast._backends.triton.config import choose_config
from gpm_fast._backends.triton.table import Phase


def facts(config, phase, arch):
    constants = kernel.constants(config, phase)
    signature = {"table": "*i64", "addresses": "*i64", "scratch": "*fp32", "parts": "*fp32"}
    signature |= dict.fromkeys(["layers", "tiles", "slice_units"], "i32")
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}  # as at a launch
    compiled = triton.compile(
        ASTSource(kernel.project_kernel, signature, constants, aligned),
        target=GPUTarget("cuda", arch, 32),
        options=kernel.options(config),
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    return {
        "config": f"{config} {phase.name}",
        "phase": phase.name,
        "aligned": config.aligned,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(int(n) for n in re.findall(r"(?:STACK|LOCAL):(\d+)", usage)),
        "mma": sorted(set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)\S+", ptx))),
        "accesses": sorted(set(re.findall(r"\b(?:ld|st)\.global\S+", ptx))),
        "async_bytes": sorted(
            {int(n, 0) for n in re.findall(r"cp\.async\.c\S+ \[.*?\], \[.*?\], (\w+)", ptx)}
        ),
    }


if __name__ == "__main__":
    arch, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
    configs = {
        choose_config(rank, dtype, transposed, aligned, arch)
        for rank in range(1, 16_384)
        for transposed in (False, True)
        for aligned in (False, True)
    }
    print(json.dumps([facts(c, phase, arch) for c in sorted(configs, key=str) for phase in Phase]))
