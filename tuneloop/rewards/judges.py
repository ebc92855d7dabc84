"""Loads a reward, and scores exchanges with it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from tuneloop.errors import RunError
from tuneloop.loading import load_network, load_tokenizer
from tuneloop.rewards.exchange import Exchange
from tuneloop.rewards.functions import Caller, finite
from tuneloop.rewards.source import Reward
from tuneloop.runtime import SPEC_FILE, Prompter, Scorer, Spec, classify, longest_input, serving_dtype
from tuneloop.runtime.literals import Literals

UNLIMITED = 2**31


class Ruling(NamedTuple):
    reward: float
    positive: bool | None = None
    """For a classifier: whether the rewarded label is its first choice."""


Judge = Callable[[Sequence[Exchange], int], list[Ruling]]
"""From the exchanges, and how many to hold at once."""


def judge_for(reward: Reward, device: torch.device) -> Judge:
    if reward.model:
        return ModelJudge(reward, device)
    assert reward.function
    call = Caller(reward.function)

    def judge(exchanges: Sequence[Exchange], batch_size: int) -> list[Ruling]:
        seen = exchanges if reward.with_prompt else [replace(each, text=each.response) for each in exchanges]
        return list(map(Ruling, call(seen)))

    return judge


class ModelJudge:
    """A model of ours, or one with a chat template, gets the exchange in its own format. Any other reads the text."""

    def __init__(self, reward: Reward, device: torch.device) -> None:
        assert reward.model
        self.reward, self.name, folder = reward, reward.model.name, Path(reward.model.location)
        self.network = load_network(reward.model, False, scorer=True, dtype=serving_dtype(device)).to(device).eval()
        self.tokenizer = load_tokenizer(reward.model)
        # A text that is too long loses its start, and keeps the response.
        self.tokenizer.truncation_side = "left"
        self.literals = Literals(self.tokenizer)
        self.context = longest_input(self.network, self.tokenizer)
        self.ours = (
            Scorer(self.network, Prompter(Spec.read(folder), self.tokenizer))
            if (folder / SPEC_FILE).is_file()
            else None
        )

    def __call__(self, exchanges: Sequence[Exchange], batch_size: int) -> list[Ruling]:
        label, rulings = self.reward.label, []
        for exchange, logits in zip(
            exchanges, classify(self.network, list(map(self._ids, exchanges)), batch_size), strict=True
        ):
            score = finite(logits[label or 0], self.name, exchange)
            rulings.append(Ruling(score, None if label is None else score == max(logits)))
        return rulings

    def _ids(self, exchange: Exchange) -> list[int]:
        with_prompt = self.reward.with_prompt
        try:
            if self.ours:
                return self.ours.prompter.exchange(
                    exchange.inputs if with_prompt else None, exchange.response, self.context
                )[0]
            if with_prompt and self.tokenizer.chat_template:
                chat = Prompter(Spec("reward", False, "chat", self.context), self.tokenizer)
                turns = [*chat.messages(exchange.inputs), {"role": "assistant", "content": exchange.response}]
                text, blanked = (chat.render(each, ask=False) for each in (turns, self.literals.blanked(turns)))
                ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
                pieces = self.literals.spelt(ids, text, blanked) if self.literals.occur_in(turns) else [ids]
                return list(chain.from_iterable(pieces))[-self.context :]
        except ValueError as error:
            raise RunError(f"{self.name} cannot score {exchange}: {error}") from error
        return self._encode(exchange.text if with_prompt else exchange.response)

    def _encode(self, text: str) -> list[int]:
        limit = {"truncation": True, "max_length": self.context} if self.context < UNLIMITED else {}
        # An empty response still needs a token to be scored at.
        return list(self.tokenizer(text, **limit, split_special_tokens=True).input_ids) or [
            self.tokenizer.eos_token_id or 0
        ]
