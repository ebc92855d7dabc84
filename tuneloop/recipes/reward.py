"""A reward model: one number for a prompt and a response, higher for the response that people prefer."""

from typing import TYPE_CHECKING

from tuneloop.data.example import Example
from tuneloop.data.rows import Row
from tuneloop.recipes.encoders import CausalEncoder, Encoder
from tuneloop.recipes.feedback import Preference, pair_of, rejected_of

if TYPE_CHECKING:
    from tuneloop.runtime import Prompter


class ScoredPairs(CausalEncoder):
    """Laid out as the served model lays them out. There are no labels."""

    def encode(self, row: Row) -> Example:
        return pair_of(self._scored(row), self._scored(rejected_of(row)))

    def _has_room(self, prompt: list[int]) -> bool:
        return True

    def _scored(self, row: Row) -> Example:
        ids, cut = self.prompter.exchange(row.inputs, row.references[0], self.max_length)
        return Example(ids, [], truncated=cut)


class RewardModel(Preference):
    name = "reward"
    metrics = ("accuracy", "margin")
    learning_rate = 5e-5
    lora_learning_rate = 5e-4
    encoder_decoder = False
    kind = "scorer"
    answers_tests = False
    examiner = "tuneloop.evaluation.examiners.pairs:examine_scorer"

    def encoder(self, prompter: "Prompter", max_length: int, max_target_length: int | None) -> Encoder:
        return ScoredPairs(prompter, max_length, max_length)

    def objective(self, encoder_decoder: bool) -> str:
        return "tuneloop.recipes.objectives.ranking:RankingObjective"


RECIPE = RewardModel()
