"""Teacher-forced cross-entropy for encoder-decoders."""

from collections.abc import Sequence
from typing import Any

from tuneloop.data.example import IGNORED, Example
from tuneloop.recipes.objectives.likelihood import Likelihood, Predicted, at_targets


class Seq2SeqObjective(Likelihood):
    def predict(self, examples: Sequence[Example], network: Any) -> Predicted:
        targets = self.pad([example.labels for example in examples], IGNORED)
        return at_targets(
            network,
            targets,
            input_ids=self.pad([example.input_ids for example in examples], network.config.pad_token_id),
            attention_mask=self.pad([[1] * len(example.input_ids) for example in examples], 0),
            decoder_input_ids=network.prepare_decoder_input_ids_from_labels(targets),
        )

    def targets(self, example: Example) -> int:
        return len(example.labels)

    def tokens(self, example: Example) -> int:
        return sum(len(side.input_ids) + len(side.labels) for side in example.sides)
