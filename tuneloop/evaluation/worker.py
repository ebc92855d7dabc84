"""One evaluation process. It generates through the same runtime that serves a registered model."""

import math
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from tuneloop.data import trained_on
from tuneloop.data.example import Example
from tuneloop.data.held_out import read_rows
from tuneloop.data.rows import Row
from tuneloop.errors import RunError
from tuneloop.evaluation.job import EvaluateJob, Prediction, write_predictions
from tuneloop.evaluation.metrics import METRICS
from tuneloop.launch.events import Notice, Progress
from tuneloop.launch.world import World, serve
from tuneloop.loading import load_network, load_tokenizer
from tuneloop.recipes import RECIPES
from tuneloop.recipes.objectives.base import Objective
from tuneloop.runtime import Decoding, Generator, Prompter, Spec, serving_dtype


def evaluate(job: EvaluateJob, world: World) -> None:
    spec = Spec.read(job.spec_in)
    model = job.model.model_copy(update={"trust_remote_code": spec.trust_remote_code})
    network = load_network(model, spec.encoder_decoder, dtype=serving_dtype(world.device), **placement(job, world))
    prompter = Prompter(spec, load_tokenizer(model))
    rows = list(islice(read_rows(job.rows, prompter.vocabulary), job.evaluate.limit))
    shares = world.gather(_predict(job, world, Generator(network, prompter), rows[world.rank :: world.size]))
    if world.leads:
        predictions = [shares[at % world.size][at // world.size] for at in range(len(rows))]
        if unanswered := sum(not row.target_tokens for row in predictions):
            text = (
                f"{unanswered} test rows cannot be put to this model, so they count as empty answers, and have no loss."
            )
            world.emit(Notice(text=text, warning=True))
        _add_breakdowns(predictions)
        write_predictions(job.output, predictions)


def placement(job: EvaluateJob, world: World) -> dict[str, Any]:
    """The whole model on this worker's device, or its layers spread evenly over this worker's GPUs."""
    if job.devices_per_worker == 1:
        return {"device_map": {"": world.device}}
    gpus = range(world.device.index, world.device.index + job.devices_per_worker)
    return {"device_map": "balanced", "max_memory": {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}}


def _predict(job: EvaluateJob, world: World, generator: Generator, rows: list[Row]) -> list[Prediction]:
    recipe, prompter = RECIPES[job.recipe], generator.prompter
    # Only the model's own context bounds an example, so two models are scored on the same response however
    # long their templates are.
    encoder = recipe.encoder(prompter, int(min(generator.context, 2**31)), job.max_target_length)
    seen = trained_on.read_keys(Path(job.model.location))
    predictions = [
        Prediction(
            key=f"{row.key:016x}",
            inputs=row.inputs,
            references=row.references,
            none_word=job.none_word,
            trained_on=row.key in seen,
            vocabulary=prompter.vocabulary[:16],
        )
        for row in rows
    ]
    asked = [(row, result) for row, result in zip(rows, predictions, strict=True) if encoder.can_answer(row)]

    # Generation comes first, since an objective may switch the model to attention that only training can use.
    decoding = Decoding(job.evaluate.max_new_tokens, job.evaluate.num_beams, batch_size=2 * job.launch.micro_batch_size)
    prompts = [encoder.prompt(row) for row, _ in asked]
    answers = generator.complete(prompts, decoding, lambda done: world.emit(Progress(done=done, total=len(asked))))
    examples = [encoder.encode(row) for row, _ in asked]
    objective = resolve_name(recipe.objective(prompter.spec.encoder_decoder))(generator.network).eval()
    losses = _losses(objective, examples, job.launch.micro_batch_size, world)

    for (_, result), answer, example, loss in zip(asked, answers, examples, losses, strict=True):
        result.prediction, result.generated_tokens, result.stopped = answer.text, answer.tokens, answer.stopped
        result.loss, result.target_tokens = loss, objective.count(example)
        result.target_bytes = len(encoder.text(example.labels).encode())
    for result in predictions:
        result.scores = {name: score for name in recipe.metrics if (score := METRICS[name].score(result))}
    return predictions


def _add_breakdowns(predictions: list[Prediction]) -> None:
    for name in list(predictions[0].scores):
        breakdown = METRICS[name].breakdown
        for part, scores in breakdown(predictions).items() if breakdown else ():
            for row, score in zip(predictions, scores, strict=True):
                row.scores[f"{name}_{part}"] = score


@torch.no_grad()
def _losses(objective: Objective, examples: list[Example], size: int, world: World) -> list[float]:
    order = sorted(range(len(examples)), key=lambda at: -len(examples[at].input_ids))
    losses: dict[int, float] = {}
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        losses.update(zip(batch, objective([examples[at] for at in batch]).tolist(), strict=True))
        world.beat()
    if not all(map(math.isfinite, losses.values())):
        raise RunError("The model's loss on a test row is not finite. Lower train.learning_rate.")
    return [losses[at] for at in range(len(examples))]


if __name__ == "__main__":
    serve(EvaluateJob, evaluate)
