"""What the strategies that use PyTorch's own optimiser share."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from tuneloop.data.example import Example
from tuneloop.training.strategies.base import Holding, Strategy, local_bytes, optimizer_bytes, trainable


class Native(Strategy):
    def optimize(self, module: nn.Module, network: nn.Module) -> None:
        """`module` is what to call, and `network` the placed model inside it."""
        train = self.job.train
        self.module, self.network, self.weights = module, network, trainable(network)
        self.parameters = list(network.parameters())
        weights = list(self.weights.values())
        groups = self.parameter_groups(weights, [weight.ndim > 1 for weight in weights])
        self.optimizer = torch.optim.AdamW(
            groups, betas=(train.betas[0], train.betas[1]), eps=train.epsilon, fused=True
        )
        self.scaler = torch.GradScaler(self.world.device.type, enabled=self.precision == "fp16")

    def losses(self, examples: Sequence[Example]) -> Tensor:
        with torch.autocast(self.world.device.type, self.dtype, enabled=self.precision != "fp32"):
            losses: Tensor = self.module(examples)
        return losses

    def accumulate(self, examples: Sequence[Example], scale: float, last: bool) -> Tensor:
        loss = self.losses(examples).sum()
        # The ranks' gradients are averaged, where a sum is wanted.
        self.scaler.scale(loss * (scale * self.world.size)).backward()
        return loss.detach()

    def step(self, learning_rate: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self.job.train.max_grad_norm or math.inf)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return float(self.whole(norm))

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.whole(weight.detach())) for name, weight in self.weights.items())

    def holding(self) -> Holding:
        return Holding(sum(map(local_bytes, self.parameters)), optimizer_bytes(self.optimizer))
