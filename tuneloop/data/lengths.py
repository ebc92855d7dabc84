"""How long a source's rows are in tokens, before any limit cuts them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tuneloop.base_model import Base
from tuneloop.config.schema import Pipeline
from tuneloop.data.blocks import document_of
from tuneloop.data.example import IGNORED, Example
from tuneloop.data.preparation import set_up
from tuneloop.data.rows import Row, UnusableRow
from tuneloop.data.splitting import parse
from tuneloop.data.survey import Survey
from tuneloop.recipes.base import Recipe

SAMPLE = 2000
UNLIMITED = 2**30


class Whole(NamedTuple):
    place: str
    row: Row
    example: Example


class Lengths:
    """Of up to `SAMPLE` rows, spread evenly over the source."""

    def __init__(self, recipe: Recipe, params: Pipeline, survey: Survey, base: Base) -> None:
        self.recipe, self.survey = recipe, survey
        self.data = params.data.but(max_length=UNLIMITED, max_target_length=None)
        endless = base.model_copy(update={"config": base.config | {"max_position_embeddings": UNLIMITED}})
        self.setup = set_up(recipe, params.but(data=self.data), {"train": survey}, endless)
        self.rows = list(self._rows())

    def _rows(self) -> Iterator[Whole]:
        stride, prompter = math.ceil(self.survey.count / SAMPLE), self.setup.prompter
        for raw, columns in islice(self.survey.rows(), 0, self.survey.count, stride):
            # Preparing reports the rows that are passed over here.
            with suppress(UnusableRow, ValueError):
                if not prompter.spec.continues:
                    row = parse(self.recipe, self.data, self.setup.encoder, raw, columns)
                    yield Whole(raw.place, row, self.setup.encoder.encode(row))
                elif document := document_of(raw, columns["text"], lambda *_: None):
                    ids = prompter.tokenize(document.text)
                    yield Whole(raw.place, Row({"text": document.text}, []), Example(ids, ids))

    def by_part(self) -> dict[str, list[int]]:
        """Sorted. A pair counts as its longer side."""
        spec = self.setup.prompter.spec
        longer = [max(whole.example.sides, key=lambda side: len(side.input_ids)) for whole in self.rows]
        wholes, targets = [len(e.input_ids) for e in longer], [len(e.labels) - e.labels.count(IGNORED) for e in longer]
        if spec.continues or not any(targets):
            parts = {"document" if spec.continues else "example": wholes}
        elif spec.encoder_decoder:
            parts = {"input": wholes, "response": targets}
        elif spec.cuts_input:
            parts = {
                "input": [whole - target for whole, target in zip(wholes, targets, strict=True)],
                "response": targets,
            }
        else:
            parts = {"example": wholes, "response": targets}
        return {name: sorted(lengths) for name, lengths in parts.items() if lengths}


def quantile(lengths: list[int], share: float) -> int:
    return lengths[math.ceil(share * len(lengths)) - 1]
