"""The real launcher's calls through Triton's JIT for an H100, up to the launch itself.

The interpreter skips how arguments are typed and specialised. This prints how often each kernel
was compiled, which must not depend on addresses or sizes.
"""

import json
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpm_fast._backends.interface import Job, Layout, Mode, Problem
from gpm_fast._backends.triton import kernel, launcher
from gpm_fast._bases.pieces import Piece

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
compiled = defaultdict(set)
run = triton.JITFunction.run


def compile_only(self, *arguments, warmup, **settings):
    compiled[self.__name__].add(run(self, *arguments, warmup=True, **settings).hash)


triton.JITFunction.run = compile_only
backend = object.__new__(launcher.TritonBackend)
backend._arch = 90
assert not kernel.INTERPRETED
for layers, count in [(1, 256), (16, 64), (200, 72)]:
    problem = Problem(Layout(count, 64, 64, False), torch.bfloat16, True, 9, Mode.REMOVE)
    jobs = [Job(problem, backend.pack(torch.eye(64)[:, :9], problem), None)] * layers
    backend.prepare(jobs)([torch.empty(count, 64, dtype=torch.bfloat16) for _ in jobs])
    piece = Piece.plain(torch.empty(count, 64, dtype=torch.bfloat16))._replace(
        normalize=layers == 1
    )
    for probe in (None, torch.empty(64, 64)):
        piece.add_to(backend, torch.empty(64, 64, dtype=torch.float64), probe)
print(json.dumps({name: len(hashes) for name, hashes in compiled.items()}))
