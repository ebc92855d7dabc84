"""What a recipe decides. Importing a recipe is cheap: its tensor code is named, and loaded by workers."""

from typing import TYPE_CHECKING, ClassVar

from tuneloop.data.columns import Columns
from tuneloop.recipes.encoders import CausalEncoder, Encoder, Seq2SeqEncoder

if TYPE_CHECKING:
    from tuneloop.runtime import Prompter

TEXT_METRICS = ("rouge1", "rouge2", "rougeLsum", "exact_match", "gen_len", "stop_rate", "loss_per_byte")


class Recipe:
    name: ClassVar[str]
    roles: ClassVar[tuple[str, ...]]
    templates: ClassVar[tuple[str, ...]]
    metrics: ClassVar[tuple[str, ...]]
    """The first is the gate's default."""
    learning_rate: ClassVar[float]
    lora_learning_rate: ClassVar[float]
    encoder_decoder: ClassVar[bool | None]
    """The kind of model that it trains; None for either."""

    def choose_template(self, wanted: str, columns: Columns, has_chat_template: bool) -> str:
        """The `Spec.template` for `data.template`."""
        return "plain" if wanted == "auto" else wanted

    def encoder(self, prompter: "Prompter", max_length: int, max_target_length: int | None) -> Encoder:
        kind = Seq2SeqEncoder if prompter.spec.encoder_decoder else CausalEncoder
        return kind(prompter, max_length, max_target_length or max_length)

    def objective(self, encoder_decoder: bool) -> str:
        """The `module:class` path of its loss."""
        if encoder_decoder:
            return "tuneloop.recipes.objectives.seq2seq:Seq2SeqObjective"
        return "tuneloop.recipes.objectives.causal:CausalObjective"
