"""Cross-entropy at the target positions, whatever the kind of model."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuneloop.data.example import IGNORED, Example
from tuneloop.recipes.objectives.base import Objective
from tuneloop.runtime import logits_at


class Predicted(NamedTuple):
    """A row for each target token, example after example."""

    states: Tensor
    """What the head read: (tokens, width)."""
    logits: Tensor
    """(tokens, vocabulary), in fp32."""
    targets: Tensor
    """(tokens,)."""

    def log_probabilities(self, temperature: float = 1) -> Tensor:
        """Of the targets: (tokens,)."""
        logits = self.logits if temperature == 1 else self.logits / temperature
        return -nn.functional.cross_entropy(logits, self.targets, reduction="none")


def at_targets(network: Any, targets: Tensor, **inputs: Any) -> Predicted:
    """Run the model, with logits only where `targets` (rows, positions) is not ignored."""
    wanted = targets != IGNORED
    logits, states = logits_at(network, wanted, **inputs)
    return Predicted(states, logits, targets[wanted])


class Likelihood(Objective):
    @abstractmethod
    def predict(self, examples: Sequence[Example], network: Any) -> Predicted: ...

    @abstractmethod
    def targets(self, example: Example) -> int:
        """How many of its tokens are predicted."""

    def log_likelihoods(self, examples: Sequence[Example], temperature: float = 1) -> Tensor:
        """Of each example's targets together: (examples,)."""
        return self.per_example(self.predict(examples, self.model).log_probabilities(temperature), examples)

    def per_example(self, per_token: Tensor, examples: Sequence[Example]) -> Tensor:
        return torch.stack([part.sum() for part in per_token.split([self.targets(e) for e in examples])])

    def losses(self, examples: Sequence[Any]) -> Tensor:
        return -self.log_likelihoods(examples)

    def count(self, example: Example) -> int:
        return self.targets(example)
