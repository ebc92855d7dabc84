"""Prepared data to a model."""

from pathlib import Path

from tuneloop.cache.code import code_digest
from tuneloop.cache.digests import digest
from tuneloop.cache.store import Output, Work
from tuneloop.data import DATA, SPEC, TRAIN, VALIDATION, trained_on
from tuneloop.files import remove
from tuneloop.stages.relay import run_tracked
from tuneloop.stages.run import PipelineRun
from tuneloop.training.job import MODEL, STEPS, SUMMARY, TrainJob
from tuneloop.training.strategies import STRATEGIES

READS = tuple(f"{DATA}/{name}" for name in (TRAIN, VALIDATION, SPEC, trained_on.FILE))
# These change nothing in the output, so they can be changed between a failure and its retry.
HOUSEKEEPING = {"checkpoint_steps", "checkpoint_minutes", "keep_checkpoints"}
FINISHED = "finished"


def plan(run: PipelineRun, data: Output) -> Work:
    params, objective = run.params, run.recipe.objective(run.base.encoder_decoder)
    inputs = {
        "data": data.digest(*READS),
        "model": [run.base.identity, params.model.model_dump(exclude={"name", "revision"})],
        "params": params.train.model_dump(exclude=HOUSEKEEPING),
        "code": code_digest(__name__, TrainJob.module, objective, STRATEGIES.paths[params.train.strategy]),
    }
    fingerprint = digest(inputs)

    def build(folder: Path) -> None:
        workplace = run.workplace / f"train-{fingerprint[:16]}"
        # Forcing repeats finished work. It does not throw away a training that was cut short.
        if run.force and (workplace / FINISHED).exists():
            remove(workplace)
        job = TrainJob(
            launch=params.launch,
            output=folder,
            objective=objective,
            base=run.base,
            model=params.model,
            train=params.train,
            data=data.path / DATA,
            checkpoints=workplace / "checkpoints",
        )
        run_tracked(run, job, workplace, fingerprint)
        for earlier in run.workplace.glob(f"train-*/{FINISHED}"):
            if earlier.parent != workplace:
                remove(earlier.parent)
        (workplace / FINISHED).touch()

    return Work("train", fingerprint, (MODEL, SUMMARY, STEPS), build, run.artifacts)
