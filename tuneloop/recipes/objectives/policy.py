"""A PPO step: sample responses, reward them, and learn from them for a few passes."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor

from tuneloop.data.example import Example
from tuneloop.launch.events import Sample, Validation
from tuneloop.recipes.objectives import ppo
from tuneloop.recipes.objectives.actor import Actor
from tuneloop.recipes.objectives.base import Crew, Lesson, Setting
from tuneloop.rewards.exchange import Exchange
from tuneloop.rewards.judges import Judge, judge_for

SAMPLES_SHOWN, VALIDATION_SEED = 5, 0


@dataclass(frozen=True)
class Rollout(Example):
    """A prompt with its sampled response as the targets."""

    learnt_from: Tensor = field(kw_only=True)
    """(4, tokens): ln π_old, V_old, the whitened advantage and the return."""


class PolicyObjective(Actor):
    judge: Judge

    @classmethod
    def for_training(cls, model: Any, setting: Setting) -> Self:
        assert setting.method.reward
        objective = super().for_training(model, setting)
        objective.judge = judge_for(setting.method.reward, setting.device)
        return objective

    def lesson(self, batch: Sequence[Example], crew: Crew, seed: int, carried: dict[str, float]) -> Lesson:
        params, beta = self.params, carried.get("beta", self.params.beta)
        responses = self.respond(batch, crew, seed)
        scores, readings = self.reward(responses, crew), crew.infer(self.read, responses)

        rewards = [ppo.token_rewards(r.old, r.reference, s, beta) for r, s in zip(readings, scores, strict=True)]
        gains = [
            ppo.advantages(each, r.values, params.gamma, params.lam) for each, r in zip(rewards, readings, strict=True)
        ]
        old, _, values, entropy = map(torch.cat, zip(*readings, strict=True))
        returns = torch.cat(gains) + values
        table = torch.stack([old, values, ppo.whiten(torch.cat(gains)), returns])
        parts = table.split([len(each) for each in gains], dim=1)
        rollouts = [Rollout(r.input_ids, r.labels, learnt_from=part) for r, part in zip(responses, parts, strict=True)]

        kl = fmean(reading.kl for reading in readings)
        carried["beta"] = ppo.next_beta(beta, kl, len(batch), params)
        measures = {
            "reward": fmean(scores),
            "kl": kl,
            "beta": beta,
            "entropy": float(entropy.mean()),
            "explained_variance": ppo.explained_variance(values, returns),
            "response_length": len(old) / len(batch),
        }
        return Lesson(list(self._minibatches(rollouts, seed)), sum(map(self.tokens, rollouts)), measures)

    def losses(self, examples: Sequence[Rollout]) -> Tensor:
        old, old_values, advantages, returns = torch.cat([e.learnt_from for e in examples], dim=1).to(self.device)
        new, states, _ = self.predict(examples, self.model, self.params.temperature)
        policy = ppo.policy_loss(new, old, advantages, self.params.clip)
        value = ppo.value_loss(self.values(states), old_values, returns, self.params.value_clip)
        tallies = {
            "policy_loss": policy.losses,
            "value_loss": value.losses,
            "policy_clip_fraction": policy.clipped,
            "value_clip_fraction": value.clipped,
            "ratio": (new - old).exp(),
        }
        self.tallies = {name: tensor.detach().sum() for name, tensor in tallies.items()}
        return self.per_example(policy.losses + self.params.value_weight * value.losses, examples)

    def validate(self, examples: Sequence[Example], crew: Crew, step: int) -> Validation:
        """The loss is what PPO minimises, at its first beta so that steps can be compared."""
        responses = self.respond(examples, crew, VALIDATION_SEED)
        scores, kl = self.reward(responses, crew), fmean(reading.kl for reading in crew.infer(self.read, responses))
        before = self.respond(examples[:SAMPLES_SHOWN], crew, VALIDATION_SEED, as_at_first=True)
        shown = zip(
            map(self._exchange, before), map(self._exchange, responses), self.reward(before, crew), scores, strict=False
        )
        return Validation(
            step=step,
            loss=self.params.beta * kl - fmean(scores),
            measures={"reward": fmean(scores), "kl": kl},
            samples=[
                Sample(
                    prompt=now.prompt, before=then.response, after=now.response, reward_before=was, reward_after=score
                )
                for then, now, was, score in shown
            ],
        )

    def reward(self, responses: Sequence[Example], crew: Crew) -> list[float]:
        def judge(mine: Sequence[Example]) -> list[float]:
            return [ruling.reward for ruling in self.judge(list(map(self._exchange, mine)), 2 * crew.micro_batch_size)]

        return crew.world.share(judge, responses)

    def _exchange(self, response: Example) -> Exchange:
        assert response.inputs
        start = len(response.input_ids) - self.targets(response)
        ids = response.input_ids
        return Exchange.of(self.prompter, response.inputs, ids[:start], self.prompter.generation(ids[start:]))

    def _minibatches(self, rollouts: list[Rollout], seed: int) -> Iterator[list[Rollout]]:
        shuffler, size = random.Random(seed), self.params.minibatch_size
        for _ in range(self.params.passes):
            order = shuffler.sample(rollouts, len(rollouts))
            yield from (order[at : at + size] for at in range(0, len(order), size))
