"""What the loop asks of a strategy. Every rank makes every call."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tuneloop.data.rows import Example
from tuneloop.launch.world import World
from tuneloop.recipes.objectives.base import Objective
from tuneloop.training.job import TrainJob
from tuneloop.training.precision import DTYPES


class Strategy(ABC):
    def __init__(self, job: TrainJob, world: World, precision: str) -> None:
        self.job, self.world, self.precision = job, world, precision
        self.dtype = DTYPES[precision]

    @abstractmethod
    def wrap(self, objective: Objective) -> None:
        """Place the model, and make its optimiser."""

    @abstractmethod
    def losses(self, examples: Sequence[Example]) -> Tensor:
        """The objective's forward pass."""

    @abstractmethod
    def accumulate(self, examples: Sequence[Example], scale: float, last: bool) -> Tensor:
        """Return the summed loss, and add `scale` times its gradient to the sum over all ranks."""

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Clip, update and clear the gradient. Returns its norm before clipping."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the trained weights and the optimiser's state, but no frozen weight."""

    @abstractmethod
    def restore(self, folder: Path) -> None: ...

    @abstractmethod
    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each trained tensor of the network, whole and in fp32, one at a time."""

    def parameter_groups(self, module: nn.Module) -> list[dict[str, Any]]:
        """Matrices decay. Biases and the scales of norms do not."""
        parameters = trainable(module).values()
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.job.train.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
