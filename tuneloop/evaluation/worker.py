"""One evaluation process. It generates through the same runtime that serves a registered model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

from tuneloop.data import trained_on
from tuneloop.data.held_out import read_rows
from tuneloop.data.rows import Row
from tuneloop.evaluation.examiners.exam import Exam
from tuneloop.evaluation.job import EvaluateJob, Prediction, write_predictions
from tuneloop.evaluation.metrics import METRICS, built_in
from tuneloop.evaluation.score import Score
from tuneloop.files import remove
from tuneloop.launch.events import Notice
from tuneloop.launch.world import World, serve
from tuneloop.loading import load_tokenizer
from tuneloop.recipes import RECIPES
from tuneloop.rewards.exchange import Exchange
from tuneloop.rewards.functions import Caller
from tuneloop.rewards.judges import judge_for
from tuneloop.runtime import Prompter, Spec
from tuneloop.scratch import with_weights


def evaluate(job: EvaluateJob, world: World) -> None:
    spec = Spec.read(job.spec_in)
    model = job.model.model_copy(update={"trust_remote_code": spec.trust_remote_code, "denoiser": spec.denoiser})
    drawn = job.output / "initial"
    job = job.model_copy(update={"model": world.from_leader(lambda: with_weights(model, spec.encoder_decoder, drawn))})
    prompter = Prompter(spec, load_tokenizer(job.model))
    own = {name: Caller(function) for name, function in job.own_metrics.items()}
    rows = list(
        islice((row for row in read_rows(job.rows, prompter.vocabulary) if not row.regression), job.evaluate.limit)
    )
    tested = len(rows)
    rows += (row for row in read_rows(job.rows, prompter.vocabulary) if row.regression)
    predictions = world.share(partial(_predict, job, world, prompter), rows)
    if not world.leads:
        return
    remove(drawn)
    if unanswered := sum(not (row.exchange or row.measured or row.target_tokens) for row in predictions):
        text = f"{unanswered} test rows cannot be put to this model, so they count as empty answers, and have no loss."
        world.emit(Notice(text=text, warning=True))
    # Apart, since some metrics look at all rows together.
    for group in filter(None, (predictions[:tested], predictions[tested:])):
        for name in built_in(RECIPES[job.recipe].metrics, job.evaluate):
            _add(name, METRICS[name].scores(group), group)
        for name, call in own.items():
            values = call(list(map(_exchange, group)), optional=True)
            _add(name, [None if value is None else Score(value) for value in values], group)
        _add_breakdowns(group)
    write_predictions(job.output, predictions)


def _predict(job: EvaluateJob, world: World, prompter: Prompter, rows: Sequence[Row]) -> list[Prediction]:
    asked = {key for row in rows for key in row.documents or [row.key]}
    seen = asked.intersection(trained_on.read_keys(Path(job.model.location)))
    predictions = [
        Prediction(
            key=f"{row.key:016x}",
            inputs=row.inputs,
            references=row.references,
            rejected=row.rejected,
            regression=row.regression,
            slice=row.slice,
            none_word=job.none_word,
            trained_on=not seen.isdisjoint(row.documents or [row.key]),
            vocabulary=prompter.vocabulary[:16],
        )
        for row in rows
    ]
    resolve_name(RECIPES[job.recipe].examiner)(Exam(job, world, prompter, rows, predictions))
    if job.reward:
        # Loaded only now that the model under test has been let go.
        judge, size = judge_for(job.reward, world.device), 2 * job.launch.micro_batch_size
        for start in range(0, len(predictions), size):
            batch = predictions[start : start + size]
            for row, ruling in zip(batch, judge(list(map(_exchange, batch)), size), strict=True):
                row.measured |= {name: float(value) for name, value in ruling._asdict().items() if value is not None}
            world.beat()
    return predictions


def _exchange(row: Prediction) -> Exchange:
    request = Row(row.inputs, []).request
    return replace(row.exchange or Exchange(row.inputs, request, "", request), references=row.references)


def _add(name: str, scores: Sequence[Score | None], predictions: Sequence[Prediction]) -> None:
    for row, score in zip(predictions, scores, strict=True):
        if score:
            row.scores[name] = score


def _add_breakdowns(predictions: list[Prediction]) -> None:
    for name in [name for name in predictions[0].scores if name in METRICS]:
        breakdown = METRICS[name].breakdown
        for part, scores in breakdown(predictions).items() if breakdown else ():
            _add(f"{name}_{part}", scores, predictions)


if __name__ == "__main__":
    serve(EvaluateJob, evaluate)
