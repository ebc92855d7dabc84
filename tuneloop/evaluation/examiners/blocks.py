"""A causal model's loss on the blocks of a corpus."""

from collections.abc import Sequence
from itertools import islice

from tuneloop.data.example import Example
from tuneloop.data.rows import Row
from tuneloop.evaluation.examiners.exam import Exam
from tuneloop.runtime import Prompter, longest_input


def examine(exam: Exam) -> None:
    network = exam.load(exam.job.model)
    context, model = longest_input(network, exam.prompter.tokenizer), exam.likelihood(network)
    pieces = [[piece for piece in pieces_of(row, exam.prompter, context) if model.targets(piece)] for row in exam.rows]
    likelihoods = iter(exam.log_likelihoods(model, [piece for row in pieces for piece in row], shown=True))
    for row, result, own in zip(exam.rows, exam.predictions, pieces, strict=True):
        result.loss, result.target_tokens = -sum(islice(likelihoods, len(own))), sum(map(model.targets, own))
        result.target_bytes = len(row.request.encode())


def pieces_of(row: Row, prompter: Prompter, context: int) -> Sequence[Example]:
    """A block as it was cut; or, for a model with another tokenizer or less room, the same text as that can take it."""
    if row.tokens:
        ids = row.tokens.input_ids
    else:
        ids = prompter.tokenizer(
            row.request, add_special_tokens=False, split_special_tokens=True, verbose=False
        ).input_ids
    return [Example(piece := ids[start : start + context], piece) for start in range(0, len(ids), context)]
