"""Times the basis updates beside their usual alternatives, and rates each result."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.select import Chooser
from gpm_fast._bases.builder import BasisBuilder, update_basis
from gpm_fast._bases.samples import Piece, rows_and_peaks
from gpm_fast._cli import require
from gpm_fast._cli.bench.results import Row
from gpm_fast._timing import Step, race
from gpm_fast._warnings import CoverageWarning

_THRESHOLD = 0.97
_BATCH = 1024
_TOKENS, _CONTEXT = 8192, 128


@dataclass
class BasisBenchmark:
    """The samples and options that every case shares."""

    tasks: Tensor  # 2 × samples × d
    backend: str | None
    rounds: int
    cpu_peers: bool = True

    @property
    def rank(self) -> int:
        return min(256, self.tasks.shape[1] // 32)

    @cached_property
    def _gram(self) -> Tensor:
        return self.tasks[0].double().T @ self.tasks[0].double()

    @cached_property
    def _energies(self) -> Tensor:
        return torch.linalg.eigvalsh(self._gram).flip(0)  # type: ignore[no-any-return]

    def share_of_best(self, basis: Tensor) -> str:
        """Return the energy that the basis captures, as a share of the most at its rank."""
        best = self._energies[: basis.shape[1]].sum()
        return f"{(basis.double() * (self._gram @ basis.double())).sum() / best:.3%} of the best"

    def streamed(self, method: str, rank: int) -> Tensor:
        """Return the first task's basis, built batch by batch."""
        options: dict[str, Any] = {"max_rank": rank, "method": method, "backend": self.backend}
        builder = BasisBuilder(self.tasks.shape[-1], threshold=0.999, **options)
        for batch in self.tasks[0].split(_BATCH):
            builder.add(batch)
        with warnings.catch_warnings(action="ignore", category=CoverageWarning):
            return builder.finish().basis

    def row(self, name: str, ours: Step, peers: Mapping[str, Step], quality: str) -> Row:
        """Time our update and its peers in turns."""
        times = race({"ours": ours, **peers}, self.tasks.device, self.rounds, budget=3)
        workload = f"{name}-d{self.tasks.shape[-1]}"
        return Row(
            workload=workload, seconds=times.pop("ours"), peer_seconds=times, quality=quality
        )


def exact_later_task(bench: BasisBenchmark) -> Row:
    update = partial(update_basis, threshold=_THRESHOLD, method="exact", backend=bench.backend)
    old, samples = update(bench.tasks[0]), bench.tasks[1]
    rank = update(samples, old).shape[1]
    expected = reference.update_basis(samples, old, threshold=_THRESHOLD).shape[1]
    x, m = samples.cpu().numpy().T, old.cpu().numpy()

    def two_svds() -> None:
        np.linalg.svd(x, full_matrices=False)
        np.linalg.svd(x - m @ (m.T @ x), full_matrices=False)

    quality = f"k from {old.shape[1]} to {rank}; by fp64 SVD {expected}"
    peers = {"two numpy SVDs": two_svds} if bench.cpu_peers else {}
    return bench.row("exact-later", partial(update, samples, old), peers, quality)


def randomized(bench: BasisBenchmark, rank: int | None = None) -> Row:
    rank = rank or bench.rank
    ours = partial(bench.streamed, "randomized", rank)
    peers = {"svd_lowrank": partial(torch.svd_lowrank, bench.tasks[0], q=rank + 10)}
    return bench.row(f"randomized-k{rank}", ours, peers, bench.share_of_best(ours()))


def randomized_low_rank(bench: BasisBenchmark) -> Row:
    """Time a lower rank, since at the usual one the method just keeps the Gram matrix."""
    return randomized(bench, bench.rank // 4)


def incremental(bench: BasisBenchmark) -> Row:
    ours, peers = partial(bench.streamed, "incremental", bench.rank), {}
    if bench.cpu_peers and find_spec("sklearn"):
        from sklearn.decomposition import IncrementalPCA

        samples = bench.tasks[0].cpu().numpy()
        peers["IncrementalPCA"] = partial(IncrementalPCA(bench.rank).fit, samples)
    return bench.row(f"incremental-k{bench.rank}", ours, peers, bench.share_of_best(ours()))


def sketch(bench: BasisBenchmark) -> Row:
    """Time one pass over bf16 samples, of which an eighth are padding."""
    samples, device = bench.tasks[0].bfloat16(), bench.tasks.device
    count, width = samples.shape
    keep = torch.arange(count, device=device) % 128 < 112
    backend = Chooser(bench.backend, device).for_bases(width, 4 * bench.rank)
    probe = torch.randn(width, 4 * bench.rank, device=device)
    own_probe, batches = probe.to(backend.gram_dtype), (samples.split(_BATCH), keep.split(_BATCH))

    def ours() -> tuple[Tensor, Tensor]:
        sums, energy = torch.zeros_like(probe, dtype=torch.float64), probe.new_zeros(())
        for rows, mask in zip(*batches, strict=True):
            piece = Piece.scaled(*rows_and_peaks("sketch", rows, mask), False, backend.dtypes)
            energy += piece.add_to(backend, sums, own_probe).sum()
        return sums, energy

    def theirs() -> tuple[Tensor, Tensor]:
        sums, energy = torch.zeros_like(probe), probe.new_zeros(())
        for rows, mask in zip(*batches, strict=True):
            x = rows[mask].float()
            energy += x.square().sum()
            sums.addmm_(x.T, x @ probe)
        return sums, energy

    found, wanted = ours()[0], theirs()[0]
    quality = f"differs by {(found - wanted).norm() / wanted.norm():.0e}"
    return bench.row("sketch-bf16-masked", ours, {"the same in PyTorch": theirs}, quality)


CASES = (exact_later_task, randomized, randomized_low_rank, incremental, sketch)


def distilgpt2_samples(path: Path) -> list[Tensor]:
    """Return the inputs of a middle block's MLP layers, for a text's start and for its end."""
    text = path.read_text(encoding="utf-8-sig")
    require("transformers", "--text", extra="transformers")
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    if len(ids) < 2 * _TOKENS:
        raise ValueError(f"{path} has {len(ids):,} tokens; the benchmark needs {2 * _TOKENS:,}")
    model = AutoModel.from_pretrained(name).eval()
    seen: dict[torch.nn.Module, list[Tensor]] = {}
    for layer in (model.h[3].mlp.c_fc, model.h[3].mlp.c_proj):
        layer.register_forward_pre_hook(lambda m, args: seen.setdefault(m, []).append(args[0]))
    with torch.no_grad():
        for batch in torch.tensor(ids[:_TOKENS] + ids[-_TOKENS:]).view(-1, 8, _CONTEXT):
            model(batch)
    return [torch.cat(parts).view(2, _TOKENS, -1) for parts in seen.values()]


def synthetic_samples(tiny: bool) -> list[Tensor]:
    """Return two tasks for each width. Energies fall as 1 / rank, in another order in each."""
    generator, count = torch.Generator().manual_seed(0), 300 if tiny else _TOKENS
    tasks = []
    for width in (24, 150) if tiny else (768, 3072):
        axes = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
        sizes = torch.arange(1, width + 1).rsqrt()
        sizes = torch.stack([sizes, sizes.roll(width // 8)])[:, None]
        tasks.append(torch.randn(2, count, width, generator=generator) * sizes @ axes)
    return tasks
