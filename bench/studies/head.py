"""A language model's frozen output head, and the scores that are taken through it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Head:
    """The output head works with embeddings, so that no distribution over tokens is ever stored.

    For outputs h and embeddings E, the gradient of the cross-entropy against any distribution p is
    softmax(h Eᵀ) E − p E. So p E stands for p: an answer's embedding, or a teacher's mean one.
    """

    def __init__(self, embeddings: Tensor, dtype: torch.dtype = torch.float32) -> None:
        # Centring changes no probability, and keeps the logits small enough for bf16.
        self.embeddings = (embeddings - embeddings.mean(0)).to(dtype)

    def mean_embeddings(self, outputs: Tensor) -> Tensor:
        """Returns softmax(h Eᵀ) E in fp32."""
        pieces = outputs.detach().to(self.embeddings.dtype).split(128)
        means = [(rows @ self.embeddings.T).softmax(1) @ self.embeddings for rows in pieces]
        return torch.cat(means).float()

    def answers(self, outputs: Tensor) -> Tensor:
        return (outputs @ self.embeddings.T).argmax(1)

    def log_sums(self, outputs: Tensor) -> Tensor:
        return torch.cat([(rows @ self.embeddings.T).logsumexp(1) for rows in outputs.split(128)])


class Reference:
    """A reference keeps what the original model predicts at some positions, to measure KL from."""

    @torch.no_grad()
    def __init__(self, top: nn.Module, head: Head, batches: Sequence[Sequence[Tensor]]) -> None:
        self._head, self._batches = head, batches
        self._outputs = torch.cat([top(*batch) for batch in batches])
        self._means = head.mean_embeddings(self._outputs)
        self._log_sums = head.log_sums(self._outputs)

    @torch.no_grad()
    def compare(self, top: nn.Module, following: Tensor | None = None) -> dict[str, float]:
        """Returns KL(original ‖ top), and the rise in loss on the `following` tokens, in nats."""
        outputs = torch.cat([top(*batch) for batch in self._batches])
        rise, moved = self._head.log_sums(outputs) - self._log_sums, outputs - self._outputs
        targets = {"kl": self._means}
        if following is not None:
            targets["loss_rise"] = self._head.embeddings[following]
        return {name: float((rise - (moved * t).sum(1)).mean()) for name, t in targets.items()}
