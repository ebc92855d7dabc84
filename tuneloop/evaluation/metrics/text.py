"""Scores of generated text. Where a row has several references, the best counts."""

import unicodedata

from tuneloop.evaluation.job import Prediction
from tuneloop.evaluation.metrics.base import Metric
from tuneloop.evaluation.score import Score


def _rouge(kind: str) -> Metric:
    def score(row: Prediction) -> Score:
        # Imported here, so that reading a metric's direction does not load nltk.
        from tuneloop.evaluation.metrics.rouge import rouge

        return Score(rouge(kind, row.prediction, row.references))

    return Metric(score, "higher")


def _exact_match(row: Prediction) -> Score:
    """Case and punctuation count. Spacing, and how an accent is encoded, do not."""
    answer, *references = (unicodedata.normalize("NFC", text).split() for text in (row.prediction, *row.references))
    return Score(100 * (answer in references))


ROUGE_1, ROUGE_2, ROUGE_L, ROUGE_LSUM = map(_rouge, ("rouge1", "rouge2", "rougeL", "rougeLsum"))
EXACT_MATCH = Metric(_exact_match, "higher")
GEN_LEN = Metric(lambda row: Score(row.generated_tokens), None)
STOP_RATE = Metric(lambda row: Score(100 * row.stopped), "higher")
