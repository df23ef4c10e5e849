"""Compiles Triton kernels through the real launcher, and prints facts about the code as JSON.

Its argument is a JSON list of `[kind, arch, dtype, transposed, aligned, rank, precision]`. Each
case is run with calls of several sizes, up to the launch itself, so that Triton types and
specialises the arguments as on a GPU. It is a program of its own, since a process that interprets
Triton cannot compile it.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from support import sass
from triton.backends.compiler import GPUTarget

from gpm_fast._backends.interface import GramJob, Job, Layout, Mode, Problem, UpdateJob
from gpm_fast._backends.rule import Hyperparameters, Update, UpdateKind
from gpm_fast._backends.triton import launcher
from gpm_fast._training.adamw import ADAMW
from gpm_fast._training.row_adamw import ROW_ADAMW

# Layers, vectors and width: one layer that is cut along d, one whole panel, and many layers.
CALLS = [(1, 8, 2048), (1, 64, 512), (16, 72, 520)]

backend = object.__new__(launcher.TritonBackend)
compiled = {}
run = triton.JITFunction.run


def compile_only(function, *arguments, warmup, **settings):
    if function.__name__ != "write_kernel" or "write" in compiled:
        kernel = run(function, *arguments, warmup=True, **settings)
        compiled[kernel.hash] = kernel
    return defaultdict(lambda: lambda *_: None)  # For any grid, a launch does nothing.


def jobs_and_tensors(call, dtype, transposed, aligned, rank, mode):
    layers, count, width = call
    layout = Layout(count, width, count if transposed else width, transposed)
    problem = Problem(layout, dtype, aligned, rank, mode)
    job = Job(problem, backend.pack(torch.zeros(width, rank), problem), torch.empty(count, rank))
    return [job] * layers, [torch.empty(count * width, dtype=dtype) for _ in range(layers)]


def launch_projections(*layer, precision):
    for call, mode in product(CALLS, Mode):
        jobs, tensors = jobs_and_tensors(call, *layer, mode)
        backend.prepare(jobs)(tensors)


def launch_steps(rule, *layer, precision):
    groups = [Hyperparameters(1e-3, 0.9, 0.999, 1e-8, 0.0, False)]
    for call, seed, restores in product(CALLS, (None, 1), (False, True)):
        jobs, tensors = jobs_and_tensors(call, *layer, Mode.RESTORE)
        launch = backend.prepare_update(
            [UpdateJob(job, 0, seed) for job in jobs], UpdateKind(rule, precision)
        )
        steps = [torch.ones(())] * len(jobs)
        launch(Update(tensors, tensors, [tensors] * 2, steps, groups, restores=restores))


def launch_sums(dtype, *_, precision):
    for count, probe in product((1, 64, 72), (None, torch.empty(64, 64))):
        rows, factors = torch.empty(count, 64, dtype=dtype), torch.empty(count)
        coefficients = None if probe is None else torch.empty(count, 64)
        sums, gain = torch.empty(64, 64).double(), torch.ones(()).double()
        normalize = count == 1
        backend.add_gram(
            GramJob(rows, factors, normalize, probe, factors, coefficients, sums, gain)
        )


def launch_writes(*_, precision):
    compiled["write"] = None
    for count in (1, 8, 9, 32, 33, 300):
        launcher._to_device([value * count for value in range(count)], torch.device("cpu"))
    del compiled["write"]


@triton.jit
def racy_kernel(a, b, out, turns):
    """Each turn computes a product's operand in registers, and no turn waits for its product."""
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for turn in range(turns):
        wide, right = tl.load(a + turn * 4096 + square), tl.load(b + turn * 4096 + square)
        high = wide.to(right.dtype)
        total = tl.dot(high, right, total)
        total = tl.dot((wide - high).to(right.dtype), right, total)
    tl.store(out + square, total)


def launch_race(dtype, *_, precision):
    a, b = torch.empty(1), torch.empty(1, dtype=dtype)
    racy_kernel[(1,)](a, b, a, 3, enable_fp_fusion=True)


def sweeps(ttgir):
    """Return, for each loop around a product, how many loads are asynchronous and how many wait."""
    loops = re.findall(r"^( +)[^\n]*scf\.for(.*?)^\1\}", ttgir, re.DOTALL | re.MULTILINE)
    return [
        {"async": body.count("async_copy_global_to_local"), "waiting": body.count("tt.load")}
        for _, body in loops
        if "tt.dot" in body or "warp_group_dot" in body
    ]


def transposing_stores(ttgir):
    """Return how many operands of a wgmma go from rows in registers to columns in shared memory."""
    rows = re.findall(r"^(#\w+) = #ttg.blocked<.*order = \[1, 0\]", ttgir, re.MULTILINE)
    columns = re.findall(r"^(#\w+) = #ttg.nvmma_shared<.*transposed = true", ttgir, re.MULTILINE)
    stores = re.findall(r"local_alloc %.*f32, (#\w+)>\) -> \S+f32, (#\w+)", ttgir)
    return sum(source in rows and target in columns for source, target in stores)


def facts(kernel):
    ptx = kernel.asm["ptx"]
    options = ["-res-usage", *["-sass"] * ("wgmma" in ptx)]  # the listing takes a while
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *options, cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = sass.instructions(usage)
    copies = re.findall(r"cp\.async\.c\S+ \[.*?\], \[.*?\], (\w+)", ptx)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(int(n) for n in re.findall(r"(?:STACK|LOCAL):(\d+)", usage)),
        "mma": sorted(set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)\S+", ptx))),
        "wgmmas": sass.count(code, "HGMMA"),
        "races": [f"{one.address:x}: {one.opcode}" for one in sass.wgmma_races(code)],
        "accesses": sorted(set(re.findall(r"\b(?:ld|st)\.global\S+", ptx))),
        "async_bytes": sorted({int(size, 0) for size in copies}),
        "transposing_stores": transposing_stores(kernel.asm["ttgir"]),
        "sweeps": sweeps(kernel.asm["ttgir"]),
    }


def compile_case(kind, arch, dtype, *layer):
    backend._arch = arch
    compiled.clear()
    launch = {"project": launch_projections, "gram": launch_sums, "race": launch_race}
    launch |= {rule.kernel: partial(launch_steps, rule) for rule in (ADAMW, ROW_ADAMW)}
    launch.get(kind, launch_writes)(getattr(torch, dtype), *layer[:-1], precision=layer[-1])
    return [facts(kernel) for kernel in compiled.values()]


if __name__ == "__main__":
    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: backend._arch,  # Triton keeps its kernels by device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", backend._arch, 32),
        )
    )
    print(json.dumps([compile_case(*case) for case in json.loads(sys.argv[1])]))
