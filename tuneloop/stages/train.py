"""Prepared data to a model."""

from pathlib import Path

from tuneloop import needs
from tuneloop.cache.cleaning import FINISHED
from tuneloop.cache.code import code_digest
from tuneloop.cache.digests import digest
from tuneloop.cache.store import Output, Work, keyed
from tuneloop.config.schema import HOUSEKEEPING
from tuneloop.data import DATA, SPEC, STREAM, TRAIN, VALIDATION, trained_on
from tuneloop.files import clone, remove
from tuneloop.stages.relay import run_tracked
from tuneloop.stages.run import PipelineRun
from tuneloop.training.job import EPOCHS, MODEL, STEPS, SUMMARY, TrainJob, feed_for
from tuneloop.training.strategies import STRATEGIES

READS = tuple(f"{DATA}/{name}" for name in (TRAIN, VALIDATION, SPEC, trained_on.FILE, STREAM))


def plan(run: PipelineRun, data: Output) -> Work:
    params, objective = run.params, run.recipe.objective(run.base.encoder_decoder)
    inputs = {
        "the prepared rows": data.digest(*READS),
        "the base model": run.base.identity,
        **keyed("model", params.model.model_dump(exclude={"name", "revision"})),
        **keyed("train", params.train.model_dump(exclude={"accelerate_config", "warm_start", *HOUSEKEEPING})),
        "the recipe's section or reward": run.method.identity,
        "a DeepSpeed or Accelerate file": list(run.foreign.files.values()),
        "tuneloop's code": code_digest(
            __name__,
            TrainJob.module,
            objective,
            feed_for(params.data.streaming),
            STRATEGIES.paths[params.train.strategy],
        ),
    }
    fingerprint = digest(inputs)

    def build(folder: Path) -> None:
        needs.require(params)
        workplace = workplace_of(run, fingerprint)
        # Forcing repeats finished work. It does not throw away a training that was cut short.
        if run.force and (workplace / FINISHED).exists():
            remove(workplace)
        run_tracked(run, job_for(run, data, folder, workplace), fingerprint)
        if params.train.export_each_epoch:
            (folder / EPOCHS).mkdir()
            clone(workplace / EPOCHS, folder / EPOCHS)
        for earlier in run.workplace.glob(f"train-*/{FINISHED}"):
            if earlier.parent != workplace:
                remove(earlier.parent)
        (workplace / FINISHED).touch()

    return Work("train", fingerprint, (MODEL, EPOCHS, SUMMARY, STEPS), build, run.artifacts, inputs)


def workplace_of(run: PipelineRun, fingerprint: str) -> Path:
    return run.workplace / f"train-{fingerprint[:16]}"


def job_for(run: PipelineRun, data: Output, output: Path, workplace: Path) -> TrainJob:
    return TrainJob(
        launch=run.params.launch,
        output=output,
        objective=run.recipe.objective(run.base.encoder_decoder),
        base=run.base,
        model=run.params.model,
        train=run.params.train,
        data=data.path / DATA,
        workplace=workplace,
        method=run.method,
        stream=run.stream,
        deepspeed_tuning=run.foreign.tuning,
    )
