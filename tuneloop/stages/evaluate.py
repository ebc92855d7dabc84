"""A model and test rows to predictions and scores. Candidates, champions and base models share one cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from tuneloop.base_model import Base, Pretrained
from tuneloop.cache.code import code_digest
from tuneloop.cache.digests import digest
from tuneloop.cache.store import Output, Work
from tuneloop.config.schema import LaunchParams
from tuneloop.data import DATA, SPEC, TEST
from tuneloop.evaluation.job import METRICS_FILE, PREDICTIONS, EvaluateJob
from tuneloop.evaluation.metrics import METRICS, built_in
from tuneloop.files import remove
from tuneloop.recipes import RECIPES
from tuneloop.stages.backoff import within_memory
from tuneloop.stages.relay import run_shown
from tuneloop.stages.run import PipelineRun
from tuneloop.training.job import MODEL


@dataclass(frozen=True)
class Subject:
    """A model to score."""

    label: str
    digest: str
    open: Callable[[], AbstractContextManager[tuple[Pretrained, Path]]]
    """Gives the model and the folder of its template. Called only if it must be scored, as it may download."""
    reference: Base | None = None
    """What it was trained from."""
    untrained: bool = False


def plan(run: PipelineRun, data: Output, model: Output) -> Work:
    folder = model.path / MODEL
    candidate = Subject(
        "evaluate", model.digest(MODEL), lambda: nullcontext((Pretrained(location=str(folder)), folder)), run.base
    )
    return replace(plan_for(run, data, candidate), published_in=run.artifacts)


def base_model(run: PipelineRun, data: Output) -> Subject:
    """The base model, prompted as the candidate is."""
    identity = digest([run.base.identity, data.digest(f"{DATA}/{SPEC}")])
    untrained = run.starts_from_chance or not run.recipe.scorer
    return Subject(
        f"evaluate {'the base model' if run.base.seed is None else 'the initial weights'}",
        identity,
        lambda: nullcontext((run.base, data.path / DATA)),
        untrained=untrained,
    )


def plan_for(run: PipelineRun, data: Output, subject: Subject) -> Work:
    params, recipe = run.params, run.recipe
    max_target_length = params.data.max_target_length or params.data.max_length
    reference = subject.reference if recipe.has_reference else None
    parts = [RECIPES.paths[params.recipe], recipe.examiner, recipe.likelihood(run.base.encoder_decoder)]
    metrics = [METRICS.paths[name] for name in built_in(recipe.metrics, params.evaluate)]
    inputs = {
        "model": [subject.digest, reference and reference.identity],
        "rows": data.digest(f"{DATA}/{TEST}"),
        "params": [
            params.recipe,
            params.evaluate.decoding,
            params.evaluate.limit,
            params.evaluate.draws,
            max_target_length,
            params.data.none_word,
        ],
        "judges": [run.test_reward and run.test_reward.identity, [own.identity for own in run.own_metrics.values()]],
        "code": code_digest(__name__, EvaluateJob.module, *parts, *metrics),
    }

    fingerprint = digest(inputs)
    workplace = run.workplace / f"evaluate-{fingerprint[:16]}"

    def build(folder: Path) -> None:
        with subject.open() as (model, spec_in):
            job = EvaluateJob(
                launch=_on_this_machine(params.launch),
                output=folder,
                recipe=params.recipe,
                model=model,
                spec_in=spec_in,
                rows=data.path / DATA / TEST,
                evaluate=params.evaluate,
                max_target_length=max_target_length,
                none_word=params.data.none_word,
                untrained=subject.untrained,
                reference=reference,
                reward=run.test_reward,
                own_metrics=run.own_metrics,
            )
            within_memory(job, lambda job: run_shown(subject.label, job, workplace))
        remove(workplace)

    return Work("evaluate", fingerprint, (PREDICTIONS, METRICS_FILE), build)


def _on_this_machine(launch: LaunchParams) -> LaunchParams:
    processes = max(1, launch.processes // launch.devices_per_model)
    return launch.model_copy(update={"launcher": "torchrun", "nodes": 1, "processes": processes})
