"""Teacher-forced cross-entropy for encoder-decoders."""

from collections.abc import Sequence

from torch import Tensor

from tuneloop.data.example import IGNORED, Example
from tuneloop.recipes.objectives.base import Objective


class Seq2SeqObjective(Objective):
    def forward(self, examples: Sequence[Example]) -> Tensor:
        targets = self.pad([example.labels for example in examples], IGNORED)
        return self.cross_entropy(
            examples,
            targets,
            input_ids=self.pad([example.input_ids for example in examples], self.model.config.pad_token_id),
            attention_mask=self.pad([[1] * len(example.input_ids) for example in examples], 0),
            decoder_input_ids=self.model.prepare_decoder_input_ids_from_labels(targets),
        )

    def count(self, example: Example) -> int:
        return len(example.labels)

    def tokens(self, example: Example) -> int:
        return len(example.input_ids) + len(example.labels)
