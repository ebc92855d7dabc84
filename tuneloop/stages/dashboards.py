"""`train.report_to`: where training metrics go besides MLflow. A new place is a function and a line in the table."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tuneloop.errors import ParamsError, TransientError
from tuneloop.launch.events import Step, Validation
from tuneloop.stages.run import PipelineRun

Recorder = Callable[[Step | Validation], None]


@contextmanager
def tensorboard(run: PipelineRun, run_id: str) -> Iterator[Recorder]:
    from tensorboard.summary import Writer

    writer = Writer(str(run.artifacts / "tensorboard" / run_id[:8]))

    def record(point: Step | Validation) -> None:
        for name, value in point.metrics.items():
            writer.add_scalar(name, value, point.step)
        writer.flush()

    try:
        yield record
    finally:
        writer.close()


@contextmanager
def weights_and_biases(run: PipelineRun, run_id: str) -> Iterator[Recorder]:
    """Under the MLflow run's id, so that a resumed training continues its curves."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        tracked = wandb.init(
            project=os.environ.get("WANDB_PROJECT", run.name),
            id=run_id,
            resume="allow",
            reinit="create_new",
            config=run.params.model_dump(),
            dir=os.environ.get("WANDB_DIR", run.project.state),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.errors.UsageError as error:
        raise ParamsError(f"train.report_to: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
    except wandb.Error as error:
        raise TransientError(f"train.report_to: Weights & Biases failed: {error}") from error
    with tracked:
        # Its own step counter cannot go back to a checkpoint.
        tracked.define_metric("*", step_metric="step")
        yield lambda point: tracked.log({"step": point.step, **point.metrics})


DASHBOARDS: dict[str, Callable[[PipelineRun, str], AbstractContextManager[Recorder]]] = {
    "tensorboard": tensorboard,
    "wandb": weights_and_biases,
}
