"""Cross-entropy on the reference, in nats, or a diffusion model's bound on it.

A row that a model cannot take has none.
"""

from dataclasses import replace

from tuneloop.evaluation.job import Prediction
from tuneloop.evaluation.metrics.base import Metric
from tuneloop.evaluation.score import Score


def _per_token(row: Prediction) -> Score | None:
    return Score(row.loss, row.target_tokens) if row.target_tokens else None


def _per_byte(row: Prediction) -> Score | None:
    return Score(row.loss, row.target_bytes) if row.target_tokens else None


LOSS = Metric(_per_token, "lower", across_tokenizers="loss_per_byte")
LOSS_PER_BYTE = Metric(_per_byte, "lower")
NELBO = LOSS
PERPLEXITY = replace(LOSS, exponential=True)
