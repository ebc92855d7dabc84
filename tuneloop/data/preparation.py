"""Sources in, a prepared data set out."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path

from tuneloop.base_model import Base
from tuneloop.config.schema import DataParams
from tuneloop.data import SPEC, TEST, TRAIN, VALIDATION, report, trained_on
from tuneloop.data.columns import Columns
from tuneloop.data.held_out import write_rows
from tuneloop.data.sources import Source
from tuneloop.data.splitting import Splitter
from tuneloop.data.token_files import write_examples
from tuneloop.errors import DataError
from tuneloop.loading import load_tokenizer
from tuneloop.recipes.base import Recipe
from tuneloop.runtime import Prompter, Spec

log = logging.getLogger(__name__)


def prepare(recipe: Recipe, data: DataParams, sources: Mapping[str, Source], base: Base, folder: Path) -> None:
    columns = {split: _columns(source, recipe, data) for split, source in sources.items()}
    tokenizer = load_tokenizer(base)
    template, prefix = _prompting(recipe, data, base, columns["train"])
    spec = Spec(
        recipe=recipe.name,
        encoder_decoder=base.encoder_decoder,
        template=recipe.choose_template(template, columns["train"], bool(tokenizer.chat_template)),
        max_length=data.max_length,
        prefix=prefix,
        scorer=recipe.scorer,
        trust_remote_code=base.trust_remote_code,
        text_role="instruction" if "instruction" in columns["train"] else "input",
    )
    spec = recipe.refine(spec, tokenizer, sources["train"].rows(), columns["train"])
    if template not in (data.template, spec.template):
        log.warning("%s was trained with the template %r, but these rows need %r.", base.name, template, spec.template)
    length = min(recipe.example_length(data), base.context or sys.maxsize)
    encoder = recipe.encoder(Prompter(spec, tokenizer), length, data.max_target_length or data.max_length)
    splitter = Splitter(recipe, data, sources, columns, encoder, base.config.get("vocab_size") or sys.maxsize)

    folder.mkdir()
    write_examples(folder / TRAIN, splitter.train())
    write_examples(folder / VALIDATION, splitter.validation())
    write_rows(folder / TEST, splitter.test(), encoder.prompter.vocabulary)
    trained_on.write_keys(folder, splitter.keys["train"] | trained_on.read_keys(Path(base.location)))
    spec.write(folder)
    outcome = splitter.report()
    _require_rows(outcome, data)
    outcome.write(folder / report.FILE)


def _prompting(recipe: Recipe, data: DataParams, base: Base, columns: Columns) -> tuple[str, str]:
    """The template and the prefix. A recipe that refines a model of ours prompts it as that was trained."""
    if data.template != "auto" or not recipe.keeps_template(columns) or not Path(base.location, SPEC).is_file():
        return data.template, data.prefix
    taught = Spec.read(Path(base.location))
    return taught.template, data.prefix or taught.prefix


def _columns(source: Source, recipe: Recipe, data: DataParams) -> Columns:
    # Every row is looked at, since an optional column of a JSON file may first appear on its last line.
    present = list({column: None for raw in source.rows() for column in raw.cells})
    if not present:
        raise DataError(f"{source.name} has no rows.")
    return recipe.columns(source.name, present, data.columns)


def _require_rows(outcome: report.DataReport, data: DataParams) -> None:
    reasons = "".join(f" {reason}: {report.REASONS[reason]}." for reason in outcome.dropped)
    if not outcome.splits["train"].rows:
        raise DataError(f"{data.train}: no rows are left to train on. {outcome.summary()}.{reasons}")
    if not outcome.splits["test"].rows:
        raise DataError(
            f"{data.test or data.train}: no rows are left to test on. {outcome.summary()}.{reasons} "
            "Add rows, raise data.test_fraction, or name a data.test."
        )
