"""Sources in, a prepared data set out."""

import logging
import sys
from collections.abc import Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tuneloop.base_model import Base
from tuneloop.config.schema import DataParams, Pipeline
from tuneloop.data import STREAM, TEST, TRAIN, VALIDATION, profile, report, trained_on
from tuneloop.data.blocks import Blocking
from tuneloop.data.columns import Columns
from tuneloop.data.corpus import Corpus
from tuneloop.data.held_out import write_rows
from tuneloop.data.selection import Source
from tuneloop.data.splitting import Splitter
from tuneloop.data.token_files import write_examples
from tuneloop.errors import DataError, ParamsError
from tuneloop.loading import load_tokenizer
from tuneloop.recipes.base import Recipe
from tuneloop.runtime import Prompter, Spec

log = logging.getLogger(__name__)

ROWS_OF_A_STREAM = 100
"""How many its columns are told from."""


def prepare(recipe: Recipe, params: Pipeline, sources: Mapping[str, Source], base: Base, folder: Path) -> None:
    data, tokenizer = params.data, load_tokenizer(base)
    columns = {split: _columns(source, recipe, data) for split, source in sources.items()}
    spec = recipe.describe(_spec(recipe, data, base, tokenizer, sources["train"], columns["train"]), params, base)
    prompter, embeddings = Prompter(spec, tokenizer), base.config.get("vocab_size") or sys.maxsize
    # A shifted model is given one token before each example.
    length = min(recipe.example_length(data), (base.context or sys.maxsize) - spec.shifted)
    _require_one_kind(spec, data, columns)
    splitter: Corpus | Splitter
    if spec.continues:
        eos = _eos(prompter) if data.insert_eos else None
        blocking = Blocking(length=length, eos=eos, drop_tail=data.drop_tail, embeddings=embeddings)
        splitter = Corpus(data, sources, columns, prompter, blocking)
    else:
        encoder = recipe.encoder(prompter, length, data.max_target_length or data.max_length)
        splitter = Splitter(recipe, data, sources, columns, encoder, embeddings)

    folder.mkdir()
    seen = profile.Profile(vocabulary=prompter.vocabulary)
    write_examples(folder / TRAIN, seen.watch(splitter.train()))
    write_examples(folder / VALIDATION, seen.watch(splitter.validation()) if data.streaming else splitter.validation())
    write_rows(folder / TEST, tests := splitter.test(), prompter.vocabulary)
    trained_on.write_keys(folder, chain(trained_on.read_keys(base.inherited), sorted(splitter.trained_on)))
    if isinstance(splitter, Corpus) and data.streaming:
        splitter.stream_plan().write(folder / STREAM)
    spec.write(folder)
    outcome = splitter.report()
    _require_rows(outcome, data, any(not row.regression for row in tests))
    sample = outcome.splits["validation" if data.streaming else "train"]
    seen.model_copy(update={"rows": sample.rows, "tokens": sample.tokens}).write(folder / profile.FILE)
    outcome.write(folder / report.FILE)


def _spec(recipe: Recipe, data: DataParams, base: Base, tokenizer: Any, source: Source, columns: Columns) -> Spec:
    template, prefix = _prompting(recipe, data, base, columns)
    spec = Spec(
        recipe=recipe.name,
        encoder_decoder=base.encoder_decoder,
        template=recipe.choose_template(template, columns, bool(tokenizer.chat_template)),
        max_length=data.max_length,
        prefix=prefix,
        scorer=recipe.scorer,
        denoiser=base.denoiser,
        trust_remote_code=base.trust_remote_code,
        text_role="instruction" if "instruction" in columns else "input",
    )
    spec = recipe.refine(spec, tokenizer, source.rows(), columns)
    if template not in (data.template, spec.template):
        log.warning("%s was trained with the template %r, but these rows need %r.", base.name, template, spec.template)
    return spec


def _eos(prompter: Prompter) -> int:
    if prompter.tokenizer.eos_token_id is None:
        raise ParamsError("data.insert_eos: this tokenizer has no end-of-sequence token. Give it one.")
    return int(prompter.tokenizer.eos_token_id)


def _require_one_kind(spec: Spec, data: DataParams, columns: Mapping[str, Columns]) -> None:
    for split, found in columns.items():
        if spec.continues != ("text" in found) and (spec.continues or spec.denoiser):
            raise DataError(
                f"Only one of data.train and data.{split} is a corpus. Give both documents, or both prompts."
            )
    if data.streaming and not spec.continues:
        raise DataError(
            f"data.streaming: {data.train} has prompts and responses, and only a corpus is streamed. Remove it, "
            "or name one column as in `columns: {text: NAME}`."
        )
    for key in ("prefix", "template", "max_target_length", "slice_by") if spec.continues else ():
        if getattr(data, key) != DataParams.model_fields[key].default:
            raise ParamsError(f"data.{key} has no use in a corpus, whose documents are taken as they are. Remove it.")


def _prompting(recipe: Recipe, data: DataParams, base: Base, columns: Columns) -> tuple[str, str]:
    """The template and the prefix. A recipe that refines a model of ours prompts it as that was trained."""
    if data.template != "auto" or not recipe.keeps_template(columns) or not base.inherited:
        return data.template, data.prefix
    taught = Spec.read(base.inherited)
    return data.template if taught.continues else taught.template, data.prefix or taught.prefix


def _columns(source: Source, recipe: Recipe, data: DataParams) -> Columns:
    # Every row is looked at, since an optional column of a JSON file may first appear on its last line.
    rows = islice(source.rows(), ROWS_OF_A_STREAM if source.streaming else None)
    present = list({column: None for raw in rows for column in raw.cells})
    if not present:
        raise DataError(f"{source.name} has no rows.")
    return recipe.columns(source.name, present, data.columns)


def _require_rows(outcome: report.DataReport, data: DataParams, has_tests: bool) -> None:
    reasons = "".join(f" {reason}: {report.REASONS[reason]}." for reason in outcome.dropped)
    if not outcome.splits["train"].rows:
        raise DataError(f"{data.train}: no rows are left to train on. {outcome.summary()}.{reasons}")
    if data.regression and not outcome.splits["regression"].rows:
        raise DataError(f"{data.regression}: no rows are left to guard with. {outcome.summary()}.{reasons}")
    if not has_tests:
        raise DataError(
            f"{data.test or data.train}: no rows are left to test on. {outcome.summary()}.{reasons} "
            "Add rows, raise data.test_fraction, or name a data.test."
        )
