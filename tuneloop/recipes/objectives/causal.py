"""Next-token cross-entropy for causal models, with no compute on padding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tuneloop.data.example import IGNORED, Example
from tuneloop.recipes.objectives.base import Objective
from tuneloop.recipes.objectives.likelihood import Likelihood, Predicted, at_targets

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


class Packing(Objective):
    """Lays the examples of a micro-batch end to end, where that is known to be exact, and pads them elsewhere."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # A model's own code may use a familiar type's name, and attend in its own way.
        self.packed = model.config.model_type in PACKABLE and type(model).__module__.startswith("transformers.")
        self.own_attention = model.config._attn_implementation
        self.adapt(model)
        if not self.packed:
            self.notes.append(f"Packing is not known to be exact for {model.config.model_type}, so batches are padded.")

    def adapt(self, network: Any) -> None:
        if self.packed:
            network.set_attn_implementation(ATTENTION)

    @contextmanager
    def unpacked(self, network: Any) -> Iterator[None]:
        """Generation needs the model's own attention."""
        if self.packed:
            network.set_attn_implementation(self.own_attention)
        try:
            yield
        finally:
            self.adapt(network)

    def lay_out(self, rows: Sequence[Sequence[int]], filler: int) -> Tensor:
        return self.pad([list(chain.from_iterable(rows))] if self.packed else rows, filler)

    def inputs(self, rows: Sequence[Sequence[int]]) -> dict[str, Any]:
        ids, lengths = self.lay_out(rows, 0), [len(row) for row in rows]
        if not self.packed:
            return {"input_ids": ids, "attention_mask": self.pad([[1] * length for length in lengths], 0)}
        return {"input_ids": ids, "position_ids": self.lay_out([*map(range, lengths)], 0), "example_lengths": lengths}

    def tokens(self, example: Example) -> int:
        return sum(len(side.input_ids) for side in example.sides)


class CausalObjective(Packing, Likelihood):
    def predict(self, examples: Sequence[Example], network: Any) -> Predicted:
        # Position i predicts token i + 1, so the last token is never an input.
        targets = self.lay_out([example.labels[1:] for example in examples], IGNORED)
        return at_targets(network, targets, **self.inputs([example.input_ids[:-1] for example in examples]))

    def targets(self, example: Example) -> int:
        return sum(label != IGNORED for label in example.labels[1:])
