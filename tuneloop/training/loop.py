"""The training loop."""

import math
import time
from collections.abc import Iterator
from threading import Event

import torch

from tuneloop.data import TRAIN, VALIDATION
from tuneloop.data.example import Example
from tuneloop.data.token_files import Examples
from tuneloop.errors import ParamsError, RunError, TransientError
from tuneloop.launch.events import Notice, Step, Validation
from tuneloop.recipes.objectives.base import Objective
from tuneloop.training.batches import MicroBatch, micro_batches
from tuneloop.training.checkpoints import Checkpoints
from tuneloop.training.export import export_epoch
from tuneloop.training.job import History
from tuneloop.training.schedule import Schedule
from tuneloop.training.strategies.base import Strategy


class Loop:
    def __init__(self, objective: Objective, strategy: Strategy, checkpoints: Checkpoints, stop: Event) -> None:
        self.objective, self.strategy, self.checkpoints, self.stop = objective, strategy, checkpoints, stop
        self.job, self.world, self.params = strategy.job, strategy.world, strategy.job.train
        self.examples = Examples(self.job.data / TRAIN)
        self.held_out = Examples(self.job.data / VALIDATION)
        self.schedule = Schedule(self.params, len(self.examples))
        self.saved_at = time.monotonic()
        if self.params.early_stopping and not self.held_out:
            raise ParamsError("train.early_stopping needs validation rows. Raise data.validation_fraction.")

    def run(self, history: History) -> None:
        """Carry `history` on to the end of the run."""
        if self.schedule.warmup > self.schedule.total:
            text = f"The run's {self.schedule.total} steps end within train.warmup, so its rate is never reached."
            self.world.emit(Notice(text=text, warning=True))
        while not self.finished(history):
            history.steps.append(self.step(history.step + 1))
            self.world.emit(history.steps[-1])
            if self.held_out and self.schedule.validates(history.step):
                history.validations.append(self.validate(history.step))
                self.world.emit(history.validations[-1])
            epoch, into_next = divmod(history.step, self.schedule.steps_in_epoch)
            if self.params.export_each_epoch and not into_next:
                export_epoch(self.strategy, epoch)
            self.save_if_due(history)
        if history.step < self.schedule.total:
            self.world.emit(Notice(text=f"Stopping early after step {history.step}: validation loss has stalled."))
        self.account_for_overflows(history)

    def account_for_overflows(self, history: History) -> None:
        skipped = sum(not math.isfinite(step.grad_norm) for step in history.steps)
        text = f"{skipped} of {history.step} steps overflowed in fp16, and were skipped."
        if skipped == history.step:
            raise RunError(f"{text} Use bf16 or fp32, or lower the loss scale in your DeepSpeed file.")
        if skipped:
            self.world.emit(Notice(text=text, warning=skipped > history.step / 10))

    def finished(self, history: History) -> bool:
        patience = self.params.early_stopping or math.inf
        return history.step == self.schedule.total or history.validations_since_best >= patience

    def step(self, step: int) -> Step:
        """The loss is a sum, divided once by the count of the whole global batch, however that is dealt out."""
        began = time.perf_counter()
        torch.manual_seed(self.schedule.seed(step, self.world.rank))
        batch = self.examples.take(self.schedule.rows(step))
        count = sum(map(self.objective.count, batch))
        self.objective.train()
        sums = [self.strategy.accumulate(m.examples, m.weight / count, m.last) * m.weight for m in self._mine(batch)]
        [loss] = self.world.sum(float(sum(sums)) / count)
        _require_finite("loss", loss, step)
        rate = self.schedule.learning_rate(step)
        norm = self.strategy.step(rate)
        # In fp16 an overflow is routine: the step is skipped, and the loss scale falls.
        if self.strategy.precision != "fp16":
            _require_finite("gradient", norm, step)
        return Step(
            step=step,
            total=self.schedule.total,
            loss=loss,
            grad_norm=norm,
            learning_rate=rate,
            tokens=sum(map(self.objective.tokens, batch)),
            seconds=time.perf_counter() - began,
            peak_memory=self.world.peak_memory(),
        )

    @torch.no_grad()
    def validate(self, step: int) -> Validation:
        self.objective.eval()
        examples = self.held_out.take(range(len(self.held_out)))
        sums = [self.strategy.losses(m.examples).sum() * m.weight for m in self._mine(examples)]
        [loss] = self.world.sum(float(sum(sums)) / sum(map(self.objective.count, examples)))
        _require_finite("validation loss", loss, step)
        return Validation(step=step, loss=loss)

    def save_if_due(self, history: History) -> None:
        # Clocks and signals differ between ranks, so they vote.
        late = time.monotonic() - self.saved_at > self.params.checkpoint_minutes * 60
        overdue, stopping = self.world.sum(late, self.stop.is_set())
        is_best = history.best is not None and history.best.step == history.step
        periodic = history.step % (self.params.checkpoint_steps or math.inf) == 0
        if overdue or stopping or is_best or periodic or self.finished(history):
            self.checkpoints.save(history)
            self.saved_at = time.monotonic()
        if stopping:
            self.world.barrier()
            raise TransientError(f"Training was told to stop, and saved a checkpoint after step {history.step}.")

    def _mine(self, examples: list[Example]) -> Iterator[MicroBatch]:
        for batch in micro_batches(examples, self.world.rank, self.world.size, self.job.launch.micro_batch_size):
            yield batch
            self.world.beat()


def _require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise RunError(
            f"The {what} is {value} at step {step}. Lower train.learning_rate, or set train.precision to fp32."
        )
