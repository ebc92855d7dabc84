"""A diffusion model's bound on the likelihood of each test row."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from tuneloop.config.schema import DiffusionParams
from tuneloop.data.example import Example
from tuneloop.data.rows import Row, UnusableRow
from tuneloop.evaluation.examiners.blocks import pieces_of
from tuneloop.evaluation.examiners.exam import Exam
from tuneloop.recipes import RECIPES
from tuneloop.recipes.encoders import Encoder
from tuneloop.recipes.objectives import noise
from tuneloop.recipes.objectives.diffusion import DiffusionObjective
from tuneloop.runtime import longest_input


def examine(exam: Exam) -> None:
    """A row's masks follow from its key, so two models with one tokenizer get the same."""
    network, prompter, draws = exam.load(exam.job.model), exam.prompter, exam.job.evaluate.draws
    model = DiffusionObjective(network, prompter, DiffusionParams()).eval()
    room = longest_input(network, prompter.tokenizer) - prompter.spec.shifted
    encoder = RECIPES[exam.job.recipe].encoder(prompter, room, exam.job.max_target_length)
    pieces = [pieces_of(row, prompter, room) if row.documents else _exchange(row, encoder) for row in exam.rows]
    noised = [
        draw
        for row, own in zip(exam.rows, pieces, strict=True)
        for at, piece in enumerate(own)
        for draw in noise.for_the_bound([piece] * draws, np.random.default_rng([row.key, at]))
    ]
    bounds = iter(exam.measure(model.losses, noised, shown=True))
    for row, result, own in zip(exam.rows, exam.predictions, pieces, strict=True):
        result.loss, result.target_tokens = sum(islice(bounds, draws * len(own))) / draws, sum(map(noise.maskable, own))
        text = row.request if row.documents else "".join(encoder.text(piece.labels) for piece in own)
        result.target_bytes = len(text.encode())


def _exchange(row: Row, encoder: Encoder) -> Sequence[Example]:
    try:
        return [encoder.encode(row)]
    except (UnusableRow, ValueError):
        return []
