"""Deals a global batch out to the ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tuneloop.data.example import Example


class MicroBatch(NamedTuple):
    examples: Sequence[Example]
    weight: float
    """0 for a stand-in."""
    last: bool


def micro_batches(examples: Sequence[Example], rank: int, ranks: int, size: int) -> list[MicroBatch]:
    """One rank's share, sorted by length so that ranks are balanced and little is padded.

    Ranks wait for each other inside each pass, so all get as many micro-batches. One that has run out of examples
    gets a stand-in, which adds nothing to the loss or the gradient.
    """
    ordered = sorted(examples, key=lambda example: -len(example.input_ids))
    mine, count = ordered[rank::ranks], math.ceil(len(ordered) / (ranks * size))
    parts = [mine[at * size : (at + 1) * size] for at in range(count)]
    return [MicroBatch(part or ordered[-1:], float(bool(part)), at == count - 1) for at, part in enumerate(parts)]
