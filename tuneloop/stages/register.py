"""Makes a candidate a version, judges it, and promotes it if it has earned that."""

import logging
from dataclasses import dataclass
from functools import cached_property

from tuneloop.cache.code import code_digest
from tuneloop.cache.digests import digest
from tuneloop.cache.store import Output
from tuneloop.config.chains import CHAMPION
from tuneloop.data import DATA, SPEC, report
from tuneloop.evaluation import gate
from tuneloop.evaluation.job import read_metrics, read_predictions
from tuneloop.evaluation.metrics import directions
from tuneloop.evaluation.metrics.base import Better
from tuneloop.files import write_atomically
from tuneloop.registry import bundle
from tuneloop.registry.connection import Connection
from tuneloop.registry.lineage import Lineage, git_state
from tuneloop.registry.runs import Run
from tuneloop.registry.verdict import FILE, REPORT, Outcome, Verdict
from tuneloop.registry.versions import CONTENTS, JUDGED, Version, Versions
from tuneloop.report.page import render
from tuneloop.stages import baseline
from tuneloop.stages.result import Result
from tuneloop.stages.run import PipelineRun
from tuneloop.training.job import MODEL, SUMMARY, Summary

log = logging.getLogger(__name__)

SERVING = "tuneloop.serving"


def register(run: PipelineRun, data: Output, model: Output, scores: Output) -> Result:
    """Safe to repeat after a crash at any point."""
    versions = Versions(Connection(run.project), run.name)
    ran = Candidate(run, data, model, scores, versions).register()
    stages = {"prepare": data.ran, "train": model.ran, "evaluate": scores.ran, "register": ran}
    verdict, champion = Verdict.read(run.artifacts / FILE), versions.champion()
    return Result(
        **verdict.model_dump(),
        stages={stage: "ran" if ran else "cached" for stage, ran in stages.items()},
        promoted=verdict.verdict == "promoted",
        champion=champion.version if champion else None,
        artifacts=run.artifacts,
        tracking_uri=versions.connection.uri,
    )


@dataclass(frozen=True)
class Candidate:
    run: PipelineRun
    data: Output
    model: Output
    scores: Output
    versions: Versions

    def register(self) -> bool:
        """Leave the verdict and the report in the artifacts. False if the registry already held them."""
        run, known = self.run, self.versions.all()
        version = next((v for v in known if v.weights_sha256 == self.summary.weights_sha256), None)
        earlier = version and version.tags.get(JUDGED + self.case)
        if version and earlier and not run.force and not (earlier == "withheld" and run.promote):
            ran = False
            self.versions.recall(version, self.case, run.artifacts)
        else:
            ran, rival = True, baseline.rival_of(version, known)
            rival_scores = baseline.score(run, self.data, self.versions, rival)
            version = version or self._create()
            self._judge(version, rival, rival_scores)
        self._display(version)
        return ran

    @cached_property
    def summary(self) -> Summary:
        return Summary.read(self.model.path / SUMMARY)

    @cached_property
    def case(self) -> str:
        """Names the question put to the gate: these weights, test rows and gate params."""
        asked = [self.scores.manifest.fingerprint, self.run.params.gate, self.directions]
        return digest([*asked, code_digest(gate.__name__)])[:32]

    @cached_property
    def directions(self) -> dict[str, Better]:
        return directions(self.run.recipe.metrics, self.run.params.evaluate)

    @cached_property
    def serving(self) -> str:
        """All but the weights that decides what the registered model answers."""
        return digest([self.model.digest(f"{MODEL}/{SPEC}"), self.run.params.evaluate.decoding])[:32]

    @cached_property
    def lineage(self) -> Lineage:
        run, (commit, changes) = self.run, git_state(self.run.project.root)
        return Lineage(
            params=run.params.model_dump(),
            data={split: source.digest for split, source in run.sources.items()},
            files=run.foreign.files,
            base_model=run.base.name,
            reward=run.method.reward.lineage if run.method.reward else None,
            base_revision=run.base.revision,
            git_commit=commit,
            git_changes=changes,
            fingerprints={out.manifest.stage: out.manifest.fingerprint for out in (self.data, self.model, self.scores)},
            libraries=self.summary.libraries,
            launches=self.summary.history.launches,
            weights_sha256=self.summary.weights_sha256,
        )

    def _create(self) -> Version:
        run, fingerprint = self.run, self.model.manifest.fingerprint
        tracked = Run.for_weights(self.versions.connection, run.name, run.params, fingerprint, self.summary)
        source, tags = self._upload(tracked)
        return self.versions.create(source, tracked.id, tags)

    def _upload(self, tracked: Run) -> tuple[str, dict[str, str]]:
        source = bundle.upload(tracked, self.model.path / MODEL, self.lineage, self.run.params.evaluate)
        return source, {**self.lineage.tags, CONTENTS: self.model.digest(MODEL), SERVING: self.serving}

    def _promote(self, version: Version, rival: Version | None) -> None:
        """A version that passes with other generation settings than its first is served with those that passed."""
        tags = {baseline.REPLACED: str(rival.version) if rival else baseline.NO_VERSION}
        if version.tags.get(SERVING) != self.serving:
            tags |= self._upload(Run.by_id(self.versions.connection, version.run_id))[1]
        self.versions.tag(version, tags)
        self.versions.promote(version)

    def _display(self, version: Version) -> None:
        """A trial leaves a version's verdict as it was, and a champion keeps one that it earned."""
        reigning, outcome = CHAMPION in version.aliases, Verdict.read(self.run.artifacts / FILE).verdict
        same_serving = version.tags.get(SERVING) == self.serving
        if reigning and not same_serving:
            log.warning(
                "These weights are the champion, which keeps the length limit and generation defaults that it was "
                "promoted with. Pass others to `predict` as params."
            )
        if not version.verdict or (self.run.promote and (not reigning or (outcome == "promoted" and same_serving))):
            self.versions.display(version, self.run.artifacts)

    def _judge(self, version: Version, rival: Version | None, rival_scores: Output) -> None:
        run, reigning = self.run, CHAMPION in version.aliases
        ours, theirs = read_predictions(self.scores.path), read_predictions(rival_scores.path)
        decision = gate.decide(ours, theirs, run.params.gate, self.directions)
        outcome: Outcome
        if decision.outcome != "passed":
            outcome, note = decision.outcome, " It was promoted earlier, and stays champion." if reigning else ""
        elif run.promote or reigning:
            outcome, note = "promoted", ""
        else:
            outcome, note = "withheld", " This run may not move an alias."
        verdict = Verdict(
            **decision.model_dump(exclude={"outcome", "reason"}),
            name=run.name,
            version=version.version,
            weights_sha256=self.summary.weights_sha256,
            verdict=outcome,
            reason=decision.reason + note,
            against=f"version {rival.version}" if rival else run.untrained,
            metrics=read_metrics(self.scores.path),
            baseline=read_metrics(rival_scores.path),
            gate=run.params.gate,
        )
        data_report = report.DataReport.read(self.data.path / DATA / report.FILE)
        page = render(verdict, gate.pair_up(ours, theirs, decision.metric), self.summary, data_report, self.lineage)
        if outcome == "promoted" and not reigning:
            self._promote(version, rival)
        verdict.write(run.artifacts / FILE)
        write_atomically(run.artifacts / REPORT, page)
        self.versions.record(version, self.case, run.artifacts)
