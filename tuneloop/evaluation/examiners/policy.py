"""A policy's samples, and how far they have moved from the model that it started as."""

from tuneloop.data.example import IGNORED, Example
from tuneloop.evaluation.examiners.exam import Exam


def examine(exam: Exam) -> None:
    network, temperature = exam.load(exam.job.model), exam.job.evaluate.temperature or 1
    answers, _ = exam.generate(network)
    samples = [Example(a.prompt + a.generation.ids, [IGNORED] * len(a.prompt) + a.generation.ids) for a in answers]
    ours = [] if exam.job.untrained else exam.log_likelihoods(exam.likelihood(network), samples, temperature)
    del network
    for answer, kl in zip(answers, exam.gains(ours, samples, temperature) or (), strict=False):
        answer.result.measured["kl"] = kl
