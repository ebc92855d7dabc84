"""A model's answer to each row, and its loss on the reference."""

from collections.abc import Sequence

from tuneloop.data.example import Example
from tuneloop.evaluation.examiners.exam import Answer, Exam
from tuneloop.recipes.encoders import Encoder
from tuneloop.recipes.objectives.likelihood import Likelihood


def examine(exam: Exam) -> None:
    network = exam.load(exam.job.model)
    answers, encoder = exam.generate(network)
    model, examples = exam.likelihood(network), [encoder.encode(answer.row) for answer in answers]
    record_losses(answers, examples, exam.log_likelihoods(model, examples), model, encoder)


def record_losses(
    answers: Sequence[Answer],
    examples: Sequence[Example],
    likelihoods: Sequence[float],
    model: Likelihood,
    encoder: Encoder,
) -> None:
    for answer, example, likelihood in zip(answers, examples, likelihoods, strict=True):
        answer.result.loss, answer.result.target_tokens = -likelihood, model.targets(example)
        answer.result.target_bytes = len(encoder.text(example.labels).encode())
