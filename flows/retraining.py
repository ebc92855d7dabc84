"""The retraining flow."""

from collections.abc import Sequence
from pathlib import Path

from prefect import flow

from tuneloop.flows.cancellation import cancellable, mark_cancelled
from tuneloop.project import Project
from tuneloop.stages.result import Result
from tuneloop.stages.run import exclusively
from tuneloop.tasks import stages
from tuneloop.versioning.dvc_file import uses_dvc


@flow(flow_run_name="{name}", persist_result=False, on_cancellation=[mark_cancelled])
def retrain(
    name: str, *, project: Path | str = ".", overrides: Sequence[str] = (), force: bool = False, promote: bool = True
) -> Result:
    """Bring one pipeline up to date, and promote its model if that beats the champion.

    Args:
        name: The pipeline, as params.yaml names it.
        project: The project's folder, or one inside it.
        overrides: Params for this run alone, such as `["train.steps=5"]`.
        force: Do the work again even where it is cached.
        promote: False registers and judges the model, but moves no alias.
    """
    home = Project.find(project)
    with cancellable(), exclusively(home, name):
        run = stages.resolve(home, name, overrides, force, promote)
        data = stages.prepare(run)
        model = stages.train(run, data)
        scores = stages.evaluate(run, data, model)
        result = stages.register(run, data, model, scores)
        if uses_dvc(home) and not overrides:
            stages.record_in_dvc(run)
    return result
