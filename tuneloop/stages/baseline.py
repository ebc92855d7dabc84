"""What a candidate has to beat."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuneloop.base_model import Pretrained
from tuneloop.cache.store import Output
from tuneloop.errors import RunError
from tuneloop.registry import bundle
from tuneloop.registry.versions import CHAMPION, Version, Versions
from tuneloop.stages import evaluate
from tuneloop.stages.run import PipelineRun

CONTENTS, REPLACED = "tuneloop.model_digest", "tuneloop.replaced"
NO_VERSION = "none"


def rival_of(candidate: Version | None, known: list[Version]) -> Version | None:
    """The champion; or, when the champion itself is judged again, the version that it replaced."""
    champion = next((version for version in known if CHAMPION in version.aliases), None)
    if candidate and candidate == champion:
        return next((version for version in known if str(version.version) == candidate.tags.get(REPLACED)), None)
    return champion


def score(run: PipelineRun, data: Output, versions: Versions, rival: Version | None) -> Output:
    """The rival's answers to today's test rows. Without one, the base model's."""
    subject = _registered(run, versions, rival) if rival else evaluate.base_model(run, data)
    return run.store.get(evaluate.plan_for(run, data, subject), run.force)


def _registered(run: PipelineRun, versions: Versions, version: Version) -> evaluate.Subject:
    name = f"Version {version.version} of {run.name}"
    if CONTENTS not in version.tags:
        raise RunError(
            f"{name} is the champion, but tuneloop did not register it, and cannot score it. Rename the "
            "pipeline, or remove the alias and name that model's weights as model.name."
        )

    @contextmanager
    def opened() -> Iterator[tuple[Pretrained, Path]]:
        with versions.files(version, bundle.WEIGHTS) as folder:
            if run.store.digest(folder.parent, folder.name) != version.tags[CONTENTS]:
                raise RunError(f"{name} is not as it was registered. Restore its files, or move @{CHAMPION}.")
            yield Pretrained(location=str(folder)), folder

    return evaluate.Subject(f"evaluate version {version.version}", version.tags[CONTENTS], opened)
