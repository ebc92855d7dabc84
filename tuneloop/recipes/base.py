"""What a recipe decides. Importing a recipe is cheap: its tensor code is named, and loaded by workers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuneloop.config.schema import DataParams
from tuneloop.data.columns import TOKENIZED, USUAL_NAMES, Columns, map_columns
from tuneloop.data.rows import Row, parse_row
from tuneloop.data.text import RawRow
from tuneloop.errors import ParamsError
from tuneloop.recipes.encoders import CausalEncoder, Encoder, Seq2SeqEncoder

if TYPE_CHECKING:
    from tuneloop.runtime import Prompter, Spec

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
    usual_names: ClassVar[Mapping[str, tuple[str, ...]]] = USUAL_NAMES
    """The columns that each role is detected from."""

    def columns(self, source: str, present: Sequence[str], given: Mapping[str, str]) -> Columns:
        return map_columns(source, present, {role: self.usual_names[role] for role in self.roles}, given)

    def parse(self, raw: RawRow, columns: Columns, data: DataParams) -> Row:
        """Raises `UnusableRow` for a row to drop, and `ValueError` for one that must be mended."""
        return parse_row(raw, columns)

    def choose_template(self, wanted: str, columns: Columns, has_chat_template: bool) -> str:
        """The `Spec.template` for `data.template`."""
        if wanted == "chat" and not has_chat_template:
            raise ParamsError("data.template: this model's tokenizer has no chat template. Use auto.")
        if wanted == "auto":
            return "{input}" if columns == TOKENIZED else self.default_template(columns, has_chat_template)
        return wanted

    def default_template(self, columns: Columns, has_chat_template: bool) -> str:
        return "plain"

    def refine(self, spec: "Spec", tokenizer: Any, rows: Iterable[RawRow], columns: Columns) -> "Spec":
        """Add what the served model should know about its training rows."""
        return spec

    def example_length(self, data: DataParams) -> int:
        """The most tokens that a causal model is trained on at once."""
        return data.max_length

    def encoder(self, prompter: "Prompter", max_length: int, max_target_length: int | None) -> Encoder:
        kind = Seq2SeqEncoder if prompter.spec.encoder_decoder else CausalEncoder
        return kind(prompter, max_length, max_target_length or max_length)

    def objective(self, encoder_decoder: bool) -> str:
        """The `module:class` path of its loss."""
        if encoder_decoder:
            return "tuneloop.recipes.objectives.seq2seq:Seq2SeqObjective"
        return "tuneloop.recipes.objectives.causal:CausalObjective"
