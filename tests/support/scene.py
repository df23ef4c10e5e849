"""A small model with a recorded task and a new one."""

import torch
from torch import nn, optim

from gpm_fast import GPM
from support import relative


def mlp():
    layers = [nn.Linear(24, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.05)]
    return nn.Sequential(*layers, nn.Linear(32, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 3))


class ThreeSteps(optim.Adam):
    """AdamW's rule under another class, which `attach` does not fuse."""

    def __init__(self, parameters, lr=1e-3, weight_decay=1e-2, **options):
        options["decoupled_weight_decay"] = True
        super().__init__(parameters, lr, weight_decay=weight_decay, **options)


class Scene:
    """A model with a few inputs recorded in full, and a new task."""

    def __init__(self, model=None, old=None, new=None, **options):
        self.model = model or mlp()
        self.old = torch.randn(6, 24) if old is None else old
        self.new = torch.randn(12, 24) if new is None else new
        self.gpm = GPM(self.model, threshold=1.0, **options)
        self.labels = torch.randn_like(self.output(self.new))

    def record(self):
        with self.gpm.record():
            self.model(self.old)
        return self.mark()

    def mark(self):
        self.kept, self.first_loss = self.output(self.old), self.loss()
        return self

    @torch.no_grad()
    def output(self, x):
        return self.model.eval()(x)

    def loss(self):
        return (self.output(self.new) - self.labels).square().mean().item()

    def backward(self):
        self.model.train().zero_grad()
        loss = (self.model(self.new) - self.labels).square().mean()
        loss.backward()
        return loss

    def train(self, *optimizers, steps=40):
        for _ in range(steps):
            self.backward()
            for optimizer in optimizers:
                optimizer.step()

    def fit_with_lightning(self, make, batches, **options):
        import lightning

        class Learner(lightning.LightningModule):
            def training_step(self, batch):
                return (self.model(batch[0]) - batch[1]).square().mean()

            def configure_optimizers(self):
                return make(self.parameters())

        (learner := Learner()).model = self.model.train()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        loader = torch.utils.data.DataLoader([(self.new, self.labels)] * batches, None)
        lightning.Trainer(accelerator="cpu", **quiet, **options).fit(learner, loader)

    def attached(self, make=lambda parameters: optim.AdamW(parameters, 1e-2)):
        optimizer = make(self.model.parameters())
        self.gpm.attach(optimizer)
        return optimizer

    def drift(self):
        return relative(self.output(self.old) - self.kept, self.kept)

    def assert_protected_and_learning(self, limit=1e-4):
        assert self.drift() < limit
        assert self.loss() < 0.8 * self.first_loss
