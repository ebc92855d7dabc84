"""The champion to S3."""

from tuneloop.registry import publishing
from tuneloop.registry.connection import Connection
from tuneloop.registry.versions import Versions
from tuneloop.stages.run import PipelineRun


def publish(run: PipelineRun) -> None:
    """Whatever this run's verdict was, since an earlier upload may have failed, or the alias been moved in MLflow."""
    if not run.promote:
        return
    versions = Versions(Connection(run.project), run.name)
    if "publish" not in (override.partition("=")[0].strip() for override in run.overrides):
        publishing.note_place(versions, run.params.publish)
    if run.params.publish:
        publishing.publish(versions, run.params.publish)
