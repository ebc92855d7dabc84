"""Writing from left to right."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from .decoding import Decoding
from .prompts import Generation, Input, Prompter


def generation_config(network: Any, stop_ids: list[int], pad_id: int | None) -> Any:
    """Token ids alone: a base model's own penalties and forced lengths were tuned for another task."""
    # A pad token may have been added to the tokenizer alone.
    embeddings = network.get_input_embeddings().weight.shape[0]
    return GenerationConfig(
        bos_token_id=network.generation_config.bos_token_id,
        decoder_start_token_id=network.generation_config.decoder_start_token_id,
        eos_token_id=stop_ids,
        pad_token_id=pad_id if pad_id in range(embeddings) else stop_ids[0],
    )


class Sampler:
    """Draws each row's next token from the model's own distribution, and leaves `generate` no other choice."""

    def __init__(self, prompts: Sequence[list[int]], decoding: Decoding) -> None:
        self.decoding, self.sources = decoding, list(map(decoding.source, prompts))

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        """logits: (rows, vocabulary)."""
        drawn = self.decoding.choose(self.decoding.odds(logits), self.sources)
        return torch.full_like(logits, -math.inf).scatter(1, drawn, 0)


@torch.no_grad()
def continuations(network: Any, prompts: Sequence[list[int]], decoding: Decoding, **options: Any) -> list[list[int]]:
    """The new tokens of one batch. A row that has stopped is padded."""
    encoder_decoder, width = network.config.is_encoder_decoder, max(map(len, prompts))
    ids = torch.full((len(prompts), width), network.generation_config.pad_token_id)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        span = slice(len(prompt)) if encoder_decoder else slice(width - len(prompt), width)
        ids[row, span], mask[row, span] = torch.tensor(prompt), 1
    # On a strided slice, such as the last position of each row, the head is many times slower.
    with network.get_output_embeddings().register_forward_pre_hook(lambda _, args: (args[0].contiguous(),)):
        sequences = network.generate(
            input_ids=ids.to(network.device),
            attention_mask=mask.to(network.device),
            max_new_tokens=decoding.max_new_tokens,
            num_beams=decoding.num_beams,
            use_cache=True,
            do_sample=False,
            logits_processor=[Sampler(prompts, decoding)] if decoding.temperature else None,
            **options,
        )
    return list(sequences[:, 1 if encoder_decoder else width :].tolist())


class Generator:
    """A model, ready to answer raw inputs."""

    def __init__(self, network: Any, prompter: Prompter) -> None:
        self.network = network.eval()
        self.prompter = prompter
        self.context = getattr(network.config, "max_position_embeddings", None) or math.inf
        network.generation_config = generation_config(network, prompter.stop_ids, prompter.tokenizer.pad_token_id)

    def predict(self, inputs: Sequence[Input], **decoding: Any) -> list[str]:
        return [answer.text for answer in self.answer(inputs, **decoding)]

    def answer(self, inputs: Sequence[Input], **decoding: Any) -> list[Generation]:
        return self.generate(inputs, Decoding(**decoding))

    def generate(self, inputs: Sequence[Input], decoding: Decoding) -> list[Generation]:
        return self.complete([self.prompter.ids(raw) for raw in inputs], decoding)

    def complete(
        self, prompts: Sequence[list[int]], decoding: Decoding, progress: Callable[[int], None] | None = None
    ) -> list[Generation]:
        """Generate for each prompt. Batches hold prompts of like length; the results keep the given order."""
        results: dict[int, Generation] = {}
        for rows, room in self._batches(prompts, decoding):
            made = continuations(self.network, [prompts[row] for row in rows], replace(decoding, max_new_tokens=room))
            results |= {row: self.prompter.generation(ids, prompts[row]) for row, ids in zip(rows, made, strict=True)}
            if progress:
                progress(len(results))
        return [results[row] for row in range(len(prompts))]

    def _batches(self, prompts: Sequence[list[int]], decoding: Decoding) -> Iterator[tuple[list[int], int]]:
        """Rows share a batch only when they have room for as many tokens, so batching changes no output."""

        def room(row: int) -> int:
            used = 1 if self.prompter.spec.encoder_decoder else len(prompts[row])
            if used >= self.context:
                raise ValueError(f"An input has {used} tokens, and the model holds {self.context}. Shorten it.")
            return int(min(decoding.max_new_tokens, self.context - used))

        longest_first = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        for tokens, group in groupby(longest_first, room):
            rows = list(group)
            for start in range(0, len(rows), decoding.batch_size):
                yield rows[start : start + decoding.batch_size], tokens
