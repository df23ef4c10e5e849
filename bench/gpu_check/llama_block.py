"""A recording and an attached step on one block of Llama-3-8B's shapes, with random weights."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from gpm_fast import GPM, AdamW
from gpm_fast._backends.self_check import ERROR_BOUNDS
from gpm_fast._cli.bench.steps import kernels_in
from gpm_fast._timing import race
from gpu_check.rows import GPU, Setting, attempt, counted_waits, drift, random_basis
from gpu_check.summary import Row

_DTYPE = torch.bfloat16


class LlamaBlock(nn.Module):
    """The block without its rotary embedding, which has no weights."""

    def __init__(self, tiny: bool) -> None:
        super().__init__()
        self.width, self._head = width, _ = (32, 8) if tiny else (4096, 128)
        linear = partial(nn.Linear, bias=False, device=GPU, dtype=_DTYPE)
        norm = partial(nn.RMSNorm, width, device=GPU, dtype=_DTYPE)
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = linear(width, width // 4), linear(width, width // 4)
        self.gate_proj, self.up_proj = linear(width, width * 7 // 2), linear(width, width * 7 // 2)
        self.down_proj = linear(width * 7 // 2, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, self._head)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        result: Tensor = x + self.down_proj(silu(self.gate_proj(normed)) * self.up_proj(normed))
        return result

    def batches(self, count: int, tokens: int) -> list[Tensor]:
        """Return inputs whose energies fall as 1 / rank."""
        sizes = torch.arange(1, self.width + 1, device=GPU).rsqrt()
        return list((torch.randn(count, 1, tokens, self.width, device=GPU) * sizes).to(_DTYPE))


def recording(setting: Setting) -> Iterator[Row]:
    block = LlamaBlock(setting.tiny)
    batches, rank = (block.batches(2, 16), 4) if setting.tiny else (block.batches(8, 2048), 64)
    for method in ("auto",) if setting.tiny else ("auto", "randomized", "incremental"):
        name = f"{sum(batch.shape[1] for batch in batches)}-tokens-k{rank}-{method}"
        yield attempt(name, partial(_recording, block, batches, rank, method, setting.backend))


def _recording(
    block: LlamaBlock, batches: list[Tensor], rank: int, method: str, backend: str | None
) -> Row:
    @torch.no_grad()
    def forward(model: nn.Module) -> None:
        for batch in batches:
            model(batch)

    def record() -> tuple[float, float]:
        """Return the seconds for the batches, and for finishing the bases."""
        gpm = GPM(
            model := copy.deepcopy(block),
            max_rank=rank,
            method=method,
            normalize=False,
            backend=backend,
        )
        began = _clock()
        with gpm.record():
            forward(model)
            recorded = _clock()
        return recorded - began, _clock() - recorded

    first = sum(record())  # it compiles and autotunes
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    adding, finishing = record()
    peak = torch.cuda.max_memory_allocated() - held - sum(p.nbytes for p in block.parameters())
    [plain] = race({"forward": partial(forward, block)}, GPU, 3, budget=1).values()
    seconds = adding + finishing
    return {
        "seconds": seconds,
        "finishing_seconds": finishing,
        "first_seconds": first,
        "forward_seconds": plain,
        "peak_bytes": peak,
        "result": f"{seconds * 1e3:.0f} ms, {seconds / plain:.2f}× the forward pass "
        f"({adding / plain:.2f}× before finishing); peak {peak / 1e9:.1f} GB",
    }


def step(setting: Setting) -> Iterator[Row]:
    for rank in (4,) if setting.tiny else (16, 128):
        for name, kind in (("gpm_fast", AdamW), ("torch", torch.optim.AdamW)):
            yield attempt(f"{name}-adamw-attached-k{rank}", partial(_step, kind, rank, setting))


def _step(kind: type[torch.optim.AdamW], rank: int, setting: Setting) -> Row:
    block = LlamaBlock(setting.tiny)
    [batch], start = block.batches(1, 16 if setting.tiny else 512), copy.deepcopy(block)
    bare_step, _ = _stepper(torch.optim.AdamW, copy.deepcopy(block), batch)
    protected_step, optimizer = _stepper(kind, block, batch)
    layers = {name: one for name, one in block.named_children() if isinstance(one, nn.Linear)}
    gpm = GPM(block, backend=setting.backend)
    gpm.import_bases({n: random_basis(one.in_features, rank).float() for n, one in layers.items()})
    gpm.attach(optimizer)

    steps = {"bare": bare_step, "protected": protected_step}
    bare, seconds = race(steps, GPU, 1 if setting.tiny else 7, budget=2).values()
    with counted_waits() as waits:
        protected_step()
    drifts = [
        drift(start.get_parameter(f"{name}.weight"), layer.weight, gpm.bases[name])
        for name, layer in layers.items()
    ]
    worst = float(torch.tensor(drifts).max())  # unlike Python's max, it keeps a NaN
    row: Row = {"seconds": seconds, "bare_seconds": bare, "waits": waits, "drift": worst}
    row["kernels"] = kernels_in(gpm.describe())
    row["result"] = (
        f"{seconds * 1e3:.2f} ms, {seconds / bare:.2f}× the time of unprotected AdamW; "
        f"waits: {len(waits)}; drift {worst:.0e}"
    )
    if len(waits) > 1 or not worst <= ERROR_BOUNDS[_DTYPE]:
        row["error"] = f"it must wait at most once and drift by at most {ERROR_BOUNDS[_DTYPE]:g}: "
        row["error"] += row["result"]
    return row


def _stepper(
    kind: type[torch.optim.AdamW], block: nn.Module, batch: Tensor
) -> tuple[Callable[[], object], torch.optim.AdamW]:
    """Return a step that reuses the gradients of one backward pass, and its optimiser."""
    block(batch).float().square().mean().backward()
    optimizer = kind(block.parameters(), lr=1e-3, fused=True)
    return lambda: optimizer.step(), optimizer


def _clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()
