"""Next-token cross-entropy for causal models, with no compute on padding."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tuneloop.data.example import IGNORED, Example
from tuneloop.recipes.objectives.base import Objective

# The tests show, for each of these, that packing leaves the loss and the gradients unchanged.
PACKABLE = frozenset({"gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3"})
ATTENTION = "tuneloop_packed"


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    example_lengths: list[int],
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Causal attention inside each example of one long row.

    query: (1, heads, tokens, size); key and value may have fewer heads. Returns (1, tokens, heads, size).
    """
    # On a CPU, the backward pass of attention is far slower in 16 bits than in 32.
    dtype = torch.float32 if query.is_cpu else value.dtype
    pieces = [tensor.to(dtype).split(example_lengths, dim=2) for tensor in (query, key, value)]
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for q, k, v in zip(*pieces, strict=True):
            length, window = q.shape[2], None
            if sliding_window and length > sliding_window:
                window = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - sliding_window)
            attended = nn.functional.scaled_dot_product_attention(
                q, k, v, window, dropout, is_causal=window is None, scale=scaling, enable_gqa=True
            )
            outputs.append(attended.transpose(1, 2))
    return torch.cat(outputs, dim=1).to(value.dtype), None


AttentionInterface.register(ATTENTION, packed_attention)


class CausalObjective(Objective):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # A model's own code may use a familiar type's name, and attend in its own way.
        self.packed = model.config.model_type in PACKABLE and type(model).__module__.startswith("transformers.")
        if self.packed:
            model.set_attn_implementation(ATTENTION)
        else:
            self.note = f"Packing is not known to be exact for {model.config.model_type}, so batches are padded."

    def forward(self, examples: Sequence[Example]) -> Tensor:
        # Position i predicts token i + 1, so the last token is never an input.
        inputs = [example.input_ids[:-1] for example in examples]
        targets = [example.labels[1:] for example in examples]
        if not self.packed:
            mask = self.pad([[1] * len(ids) for ids in inputs], 0)
            return self.cross_entropy(
                examples, self.pad(targets, IGNORED), input_ids=self.pad(inputs, 0), attention_mask=mask
            )
        lengths = [len(ids) for ids in inputs]
        return self.cross_entropy(
            examples,
            self._one_row(targets),
            input_ids=self._one_row(inputs),
            position_ids=self._one_row([range(length) for length in lengths]),
            example_lengths=lengths,
        )

    def _one_row(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor([list(chain.from_iterable(rows))], device=self.device)

    def count(self, example: Example) -> int:
        return sum(label != IGNORED for label in example.labels[1:])

    def tokens(self, example: Example) -> int:
        return len(example.input_ids)
