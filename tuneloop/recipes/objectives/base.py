"""What the training loop asks of a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tuneloop.data.example import IGNORED, Example


class Objective(nn.Module, ABC):
    """A model with its loss. Strategies wrap this module, so every forward pass goes through their hooks."""

    note: str | None = None
    """Something that the user should know about how this model is run."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @abstractmethod
    def forward(self, examples: Sequence[Example]) -> Tensor:
        """The summed loss of each example: (examples,)."""

    @abstractmethod
    def count(self, example: Example) -> int:
        """What the example adds to the number that the summed loss is divided by."""

    @abstractmethod
    def tokens(self, example: Example) -> int:
        """Its size, without padding."""

    @property
    def device(self) -> torch.device:
        """Where this process computes. Offloaded weights may rest elsewhere."""
        on_gpu = torch.cuda.is_initialized()
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def pad(self, rows: Sequence[Sequence[int]], filler: int) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], device=self.device)

    def cross_entropy(self, examples: Sequence[Example], targets: Tensor, **inputs: Any) -> Tensor:
        """Run the model, with logits only where `targets` (rows, positions) is not ignored.

        The positions are picked just before the head, so whatever the model does around its head, such as
        scaling or soft-capping, still happens.
        """
        wanted = targets != IGNORED
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: (args[0][wanted.to(args[0].device)][None],)):
            logits = self.model(**inputs, use_cache=False).logits[0]
        losses = nn.functional.cross_entropy(logits.float(), targets[wanted], reduction="none")
        return torch.stack([part.sum() for part in losses.split([self.count(e) for e in examples])])
