"""Every process holds the whole model, and gradients are summed once a step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tuneloop.data.rows import Example
from tuneloop.recipes.objectives.base import Objective
from tuneloop.training.strategies.base import Strategy, trainable

STATE = "state.pt"


class Ddp(Strategy):
    def wrap(self, objective: Objective) -> None:
        train = self.job.train
        self.module: nn.Module = objective.to(self.world.device)
        self.weights = trainable(objective.model)
        if self.world.size > 1:
            # Experts and dropped layers may get no gradient. Looking for them also fixes the order of the sums,
            # which would otherwise change after the first step, and so again after each resume.
            self.module = DistributedDataParallel(objective, find_unused_parameters=True)
        betas = (train.betas[0], train.betas[1])
        self.optimizer = torch.optim.AdamW(self.parameter_groups(objective), betas=betas, eps=train.epsilon, fused=True)
        self.scaler = torch.GradScaler(self.world.device.type, enabled=self.precision == "fp16")

    def losses(self, examples: Sequence[Example]) -> Tensor:
        with torch.autocast(self.world.device.type, self.dtype, enabled=self.precision != "fp32"):
            losses: Tensor = self.module(examples)
        return losses

    def accumulate(self, examples: Sequence[Example], scale: float, last: bool) -> Tensor:
        module = self.module
        with module.no_sync() if isinstance(module, DistributedDataParallel) and not last else nullcontext():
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
        return float(norm)

    def save(self, folder: Path) -> None:
        if self.world.leads:
            state = {
                "weights": dict(self.trained_weights()),
                "optimizer": self.optimizer.state_dict(),
                "scaler": self.scaler.state_dict(),
            }
            # Through a Python file, a full disk is an OSError that says so.
            with (folder / STATE).open("wb") as file:
                torch.save(state, file)

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        state = torch.load(folder / STATE, map_location="cpu", weights_only=True)
        for name, weight in self.weights.items():
            weight.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.detach()) for name, weight in self.weights.items())
