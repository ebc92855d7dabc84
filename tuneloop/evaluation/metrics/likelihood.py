"""Cross-entropy on the reference, in nats."""

from tuneloop.evaluation.job import Score
from tuneloop.evaluation.metrics.base import Metric

LOSS = Metric(lambda row: Score(row.loss, row.target_tokens), "lower", across_tokenizers="loss_per_byte")
LOSS_PER_BYTE = Metric(lambda row: Score(row.loss, row.target_bytes), "lower")
