"""A PPO step: sample responses, reward them, and learn from them for a few passes."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from tuneloop.config.schema import PpoParams
from tuneloop.data.example import IGNORED, Example
from tuneloop.launch.events import Sample, Validation
from tuneloop.loading import load_network, load_tokenizer
from tuneloop.recipes.objectives import ppo
from tuneloop.recipes.objectives.base import Crew, Lesson, Setting
from tuneloop.recipes.objectives.causal import CausalObjective
from tuneloop.rewards.exchange import Exchange
from tuneloop.rewards.judges import Judge, judge_for
from tuneloop.runtime import Decoding, Prompter, Spec, continuations, generation_config

SAMPLES_SHOWN, VALIDATION_SEED = 5, 0
SAMPLING_SCALE = 4
"""Sampling keeps no activations, so it takes this many micro-batches at once."""


class Reading(NamedTuple):
    """What the models make of each token of one response, as it was sampled."""

    old: Tensor
    reference: Tensor
    values: Tensor
    entropy: Tensor

    @property
    def kl(self) -> float:
        return float((self.old - self.reference).sum())


@dataclass(frozen=True)
class Rollout(Example):
    """A prompt with its sampled response as the targets."""

    learnt_from: Tensor = field(kw_only=True)
    """(4, tokens): ln π_old, V_old, the whitened advantage and the return."""


class PolicyObjective(CausalObjective):
    dropout = False
    params: PpoParams
    prompter: Prompter
    judge: Judge

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.value_head = nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
        for weight in self.value_head.parameters():
            nn.init.zeros_(weight)
        self.reference: Any = None
        """Without adapters to switch off, a frozen copy of the model."""

    @classmethod
    def for_training(cls, model: Any, setting: Setting) -> Self:
        assert setting.method.ppo
        assert setting.method.reward
        objective = super().for_training(model, setting)
        objective.params, objective.judge = setting.method.ppo, judge_for(setting.method.reward, setting.device)
        objective.prompter = prompter = Prompter(Spec.read(setting.data), load_tokenizer(setting.base))
        model.generation_config = generation_config(model, prompter.stop_ids, prompter.tokenizer.pad_token_id)
        if not setting.model.lora:
            objective.reference = load_network(setting.base, False, dtype="auto").requires_grad_(False)
            objective.reference.generation_config = model.generation_config
            objective.adapt(objective.reference)
        return objective

    def frozen_copy(self) -> Iterator[nn.Parameter]:
        return self.reference.parameters() if self.reference else iter(())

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
        predicted = self.predict(examples, self.model)
        new = predicted.log_probabilities(self.params.temperature)
        policy = ppo.policy_loss(new, old, advantages, self.params.clip)
        value = ppo.value_loss(self._values(predicted.states), old_values, returns, self.params.value_clip)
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

    def respond(self, prompts: Sequence[Example], crew: Crew, seed: int, as_at_first: bool = False) -> list[Example]:
        """A prompt's response follows from the seed and the weights, whichever rank and batch it falls to."""
        return crew.infer(partial(self._sample, seed, crew.in_step, as_at_first), prompts, SAMPLING_SCALE)

    def reward(self, responses: Sequence[Example], crew: Crew) -> list[float]:
        def judge(mine: Sequence[Example]) -> list[float]:
            return [ruling.reward for ruling in self.judge(list(map(self._exchange, mine)), 2 * crew.micro_batch_size)]

        return crew.world.share(judge, responses)

    def read(self, responses: Sequence[Example]) -> list[Reading]:
        """By the pass that the loss makes, so that the first ratio is 1."""
        temperature = self.params.temperature
        with self._as_at_first() as network:
            reference = self.predict(responses, network).log_probabilities(temperature)
        predicted = self.predict(responses, self.model)
        entropy = torch.special.entr((predicted.logits / temperature).softmax(-1)).sum(-1)
        table = torch.stack(
            [predicted.log_probabilities(temperature), reference, self._values(predicted.states), entropy]
        )
        # Copies, since a view would be sent to the other ranks with all that it is a view of.
        return [
            Reading(*map(torch.clone, part)) for part in table.cpu().split(list(map(self.targets, responses)), dim=1)
        ]

    def _sample(self, seed: int, in_step: bool, as_at_first: bool, prompts: Sequence[Example]) -> list[Example]:
        ids = [prompt.input_ids for prompt in prompts]
        lengths = [random.Random(f"length {seed} {row}").randint(*self.params.response_length) for row in ids]
        decoding = Decoding(max(lengths), temperature=self.params.temperature, seed=seed)
        with self._as_at_first() if as_at_first else nullcontext(self.model) as network, self.unpacked(network):
            made = continuations(network, ids, decoding, synced_gpus=in_step)
        responses = [self.prompter.generation(row[:length]).ids for row, length in zip(made, lengths, strict=True)]
        return [
            replace(prompt, input_ids=row + response, labels=[IGNORED] * len(row) + response)
            for prompt, row, response in zip(prompts, ids, responses, strict=True)
        ]

    @contextmanager
    def _as_at_first(self) -> Iterator[Any]:
        """The reference. Adapters are scaled to nothing, since switching them off would also freeze them."""
        adapters = [(layer, name) for layer in self.model.modules() for name in getattr(layer, "lora_A", ())]
        for layer, name in adapters:
            layer.set_scale(name, 0)
        try:
            yield self.reference or self.model
        finally:
            for layer, name in adapters:
                layer.set_scale(name, 1)

    def _values(self, states: Tensor) -> Tensor:
        return torch.as_tensor(self.value_head(states)).float()[:, 0]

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
