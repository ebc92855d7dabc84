"""A score for each example. A new metric is an object in this package and a line in this table."""

from typing import TYPE_CHECKING

from tuneloop.plugins import Plugins

if TYPE_CHECKING:
    from tuneloop.evaluation.metrics.base import Metric

METRICS: "Plugins[Metric]" = Plugins(
    loss="tuneloop.evaluation.metrics.likelihood:LOSS",
    loss_per_byte="tuneloop.evaluation.metrics.likelihood:LOSS_PER_BYTE",
    rouge1="tuneloop.evaluation.metrics.text:ROUGE_1",
    rouge2="tuneloop.evaluation.metrics.text:ROUGE_2",
    rougeL="tuneloop.evaluation.metrics.text:ROUGE_L",
    rougeLsum="tuneloop.evaluation.metrics.text:ROUGE_LSUM",
    exact_match="tuneloop.evaluation.metrics.text:EXACT_MATCH",
    gen_len="tuneloop.evaluation.metrics.text:GEN_LEN",
    stop_rate="tuneloop.evaluation.metrics.text:STOP_RATE",
    precision="tuneloop.evaluation.metrics.entities:PRECISION",
    recall="tuneloop.evaluation.metrics.entities:RECALL",
    f1="tuneloop.evaluation.metrics.entities:F1",
    unparsed_rate="tuneloop.evaluation.metrics.entities:UNPARSED_RATE",
    absent_rate="tuneloop.evaluation.metrics.entities:ABSENT_RATE",
)
