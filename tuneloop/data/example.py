"""A row as a model is trained on it."""

from dataclasses import dataclass

IGNORED = -100
"""The label of a position that is not a target."""


@dataclass(frozen=True)
class Example:
    """For a causal model `labels` is aligned with `input_ids`; for an encoder-decoder it is the response."""

    input_ids: list[int]
    labels: list[int]
    truncated: bool = False
