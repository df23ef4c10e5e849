"""A small transformer learns one scam after another, and keeps no old payments.

    python examples/fraud_waves.py

All the data is made up. Each wave is a process of its own, which reads only the last wave's model
and memory; `learn` is the part to copy. At the end the first scam comes back, with new payees.

`--epsilon 3 --frauds 100000` records privately. That covers the memory, and not the weights, which
train on the same frauds without noise. The default's 500 frauds are too few: the noise then leaves
too little to protect, and a warning says so.
"""

import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

import gpm_fast

Payments = dict[str, Tensor]  # A row is one account's latest payments.


class Scam(NamedTuple):
    name: str
    category: int
    # The standard scores of the amount, the time since the last payment, the hour and the distance.
    numbers: tuple[float, float, float, float]


# All scams pay far from home, so each teaches a little about the others.
SCAMS = [
    Scam("card testing", 0, (-1.5, -1.5, -1.0, 1.5)),
    Scam("gift cards", 1, (0.5, -1.0, 0.5, 1.5)),
    Scam("fake invoices", 2, (1.5, 1.0, -0.5, 1.5)),
    Scam("subscriptions", 3, (-1.0, 1.0, 1.0, 1.5)),
]
LENGTH, CATEGORIES, WIDTH = 8, 8, 64
KNOWN_PAYEES, NEW_PAYEES, MULES = 100, 20, 5
HONEST, STEPS, DELTA = 10_000, 150, 1e-6
RATE = 3e-3  # It suits both methods. Plain fine-tuning forgets at every rate at which it learns.
METHODS = ["plain", "GPM"]


def new_payees(wave: int) -> range:
    return range(KNOWN_PAYEES + wave * NEW_PAYEES, KNOWN_PAYEES + (wave + 1) * NEW_PAYEES)


def payments(rows: int, wave: int, scam: Scam | None = None) -> Payments:
    """Make up the payments of honest accounts, or of a scam's victims."""
    shape, first = (rows, LENGTH), new_payees(wave).start
    category = torch.randint(CATEGORIES, shape)
    payee = torch.randint(KNOWN_PAYEES, shape)
    is_new = torch.rand(shape) < 0.15
    payee = torch.where(is_new, first + torch.randint(NEW_PAYEES, shape), payee)
    numbers = torch.randn(rows, LENGTH, 4)

    # Each account has a run of three like payments, so a run alone gives no scam away.
    run = torch.arange(rows)[:, None], torch.randint(LENGTH - 2, (rows, 1)) + torch.arange(3)
    category[run], numbers[run] = category[run][:, :1], numbers[run][:, :1]
    if scam:
        category[run] = scam.category
        numbers[run] = torch.tensor(scam.numbers) + 0.5 * torch.randn(rows, 1, 4)
        to_mule = torch.rand(rows, 3) < 0.3
        payee[run] = torch.where(to_mule, first + torch.randint(MULES, (rows, 3)), payee[run])
    numbers += 0.2 * torch.randn_like(numbers)
    return {"payee": payee, "category": category, "numbers": numbers}


def block() -> nn.Module:
    return nn.TransformerEncoderLayer(
        WIDTH, nhead=4, dim_feedforward=2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
    )


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # The table has spare rows for later payees. They start at zero, and so say nothing.
        self.payee = nn.Embedding(256, WIDTH)
        nn.init.zeros_(self.payee.weight)
        self.category = nn.Embedding(CATEGORIES, WIDTH)
        self.numbers = nn.Linear(4, WIDTH)
        self.position = nn.Parameter(0.1 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(block(), block())
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, payee: Tensor, category: Tensor, numbers: Tensor) -> Tensor:
        x = self.payee(payee) + self.category(category) + self.numbers(numbers) + self.position
        scores: Tensor = self.head(self.blocks(x)).squeeze(-1)
        return scores.logsumexp(dim=1)


def take(data: Payments, rows: Tensor) -> Payments:
    return {name: values[rows] for name, values in data.items()}


def batches(data: Payments) -> list[Payments]:
    return [take(data, rows) for rows in torch.arange(len(data["payee"])).split(250)]


def train(model: Detector, optimizer: Optimizer, frauds: Payments, honest: Payments) -> None:
    """Fine-tune on batches that are a quarter fraud, since so rare a class would teach little."""
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    labels = torch.cat([torch.ones(16), torch.zeros(48)])
    for _ in range(STEPS):
        bad = take(frauds, torch.randint(len(frauds["payee"]), (16,)))
        good = take(honest, torch.randint(len(honest["payee"]), (48,)))
        scores = model(**{name: torch.cat([bad[name], good[name]]) for name in bad})
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
        optimizer.step()
        schedule.step()


def learn(wave: int, options: Namespace) -> None:
    """Learn one wave's scam, from its own payments and the files that the last wave saved."""
    torch.manual_seed(100 * options.seed + wave)
    model, scam, is_protected = Detector(), SCAMS[wave], options.method == "GPM"
    frauds, honest = payments(options.frauds, wave, scam), payments(HONEST, wave)
    last, folder = (options.folder / f"{options.method}-{n}" for n in (wave - 1, wave))
    folder.mkdir(parents=True, exist_ok=True)
    if wave > 0:
        model.load_state_dict(load_file(last / "model.safetensors"))
    optimizer = torch.optim.AdamW(model.parameters(), options.rate if wave else RATE, fused=True)

    if is_protected:
        # A memory holds the embedding still, except for the rows that `new_tokens` names.
        new_tokens = {"payee": new_payees(wave)}
        # What marks a scam has little energy, and the default threshold would drop it.
        gpm = gpm_fast.GPM(model, threshold=1.0, max_rank=32, new_tokens=new_tokens)
        if wave > 0:
            gpm.load(last / "memory.safetensors")
        gpm.attach(optimizer)

    train(model, optimizer, frauds, honest)
    save_file(model.state_dict(), folder / "model.safetensors")

    if is_protected:
        # Record only the frauds. Honest payments come in every wave, and would crowd them out.
        privacy = {} if options.epsilon is None else {"epsilon": options.epsilon, "delta": DELTA}
        gpm.consolidate(batches(frauds), progress=False, **privacy)
        gpm.save(folder / "memory.safetensors")
        # Check on held-out frauds alone, and in the worst layer, since an average hides a loss.
        coverage = gpm.coverage(batches(payments(250, wave, scam)), progress=False)
        print(f"{scam.name}: the memory covers {min(coverage.values()):.3f} of held-out frauds")


@torch.no_grad()
def average_precision(folder: Path, frauds: Payments, honest: Payments) -> float:
    model = Detector().eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    scores = torch.cat([model(**batch) for batch in batches(frauds) + batches(honest)])
    is_fraud = scores.argsort(descending=True) < len(frauds["payee"])
    precision = is_fraud.cumsum(0) / torch.arange(1, len(scores) + 1)
    return float(precision[is_fraud].mean())


def compare(options: Namespace) -> None:
    """Run every wave of both methods, and score the saved models on fresh payments."""

    def run(method: str) -> None:
        for wave in range(len(SCAMS)):
            own = [f"--folder={options.folder}", f"--method={method}", f"--wave={wave}"]
            subprocess.run([sys.executable, __file__, *sys.argv[1:], *own], check=True)

    def score(scam: Scam, wave: int, after: list[int]) -> list[float]:
        test = payments(100, wave, scam), payments(9900, wave)
        folders = [options.folder / f"{method}-{n}" for n in after for method in METHODS]
        return [average_precision(folder, *test) for folder in folders]

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, METHODS))

    torch.manual_seed(100 * options.seed + 99)
    end = len(SCAMS) - 1
    table = {scam.name: score(scam, wave, [wave, end]) for wave, scam in enumerate(SCAMS)}
    table["mean"] = [mean(column) for column in zip(*table.values(), strict=True)]
    table[f"{SCAMS[0].name} returns"] = score(SCAMS[0], end + 1, [end])
    print("\nAverage precision on made-up payments, of which 1% are fraud")
    print(f"{'after its wave':>38}{'at the end':>16}")
    print(f"{'':22}" + "".join(f"{method:>8}" for method in 2 * METHODS))
    for name, cells in table.items():
        print(f"{name:<22}" + "".join(f"{cell:8.2f}" for cell in cells).rjust(32))
    if options.epsilon is not None:
        print(f"Each recording has epsilon = {options.epsilon:g} and delta = {DELTA:g}.")
        print("That covers the memory, but not the weights or the figures above.")


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--frauds", type=int, default=500, help="victims' accounts in each wave")
    add("--epsilon", type=float, help="record with differential privacy for each account")
    add("--rate", type=float, default=RATE, help="the learning rate after the first wave")
    add("--folder", type=Path, help="keep the models and memories here")
    add("--wave", type=int, choices=range(len(SCAMS)), help="learn only this wave, in --folder")
    add("--method", choices=METHODS, default="GPM", help="how to learn that wave")
    options = parser.parse_args()
    torch.set_num_threads(1)  # The model is small, and the two methods run side by side.
    if options.wave is None:
        with tempfile.TemporaryDirectory() as temporary:
            options.folder = options.folder or Path(temporary)
            compare(options)
    elif options.folder:
        learn(options.wave, options)
    else:
        parser.error("--wave needs --folder")


if __name__ == "__main__":
    main()
