"""Results, laid out for people."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from tuneloop.cli.output import say, stdout
from tuneloop.console import inert, stderr
from tuneloop.registry.verdict import REPORT
from tuneloop.stages.result import Result

if TYPE_CHECKING:
    from tuneloop.registry.champions import Move
    from tuneloop.registry.versions import Version
    from tuneloop.stages.compare import Duel
    from tuneloop.stages.rehearsal import Plan

STYLES = {"promoted": "bold green", "rejected": "bold red"}


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in others:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _scores(judged: "Result | Duel", ours: str, theirs: str) -> Table:
    table = _table("metric", ours, theirs, "gain", "90% interval")
    parts = {f"{judged.metric} on {label}": part.comparison for label, part in judged.parts.items() if part.comparison}
    for name, row in (judged.comparisons | parts).items():
        cells = (
            f"{row.candidate:.4g}",
            f"{row.baseline:.4g}",
            f"{row.gain:+.3g}",
            f"{row.low:+.3g} to {row.high:+.3g}",
        )
        table.add_row(inert(name), *cells, style="bold" if name == judged.metric else None)
    return table


def show_duel(name: str, duel: "Duel") -> None:
    stdout().print(_scores(duel, f"version {duel.b}", f"version {duel.a}"))
    winner = f"Version {duel.better} of {name} is" if duel.better else "Neither is clearly"
    left_out = f" {duel.excluded} more were left out, as a model was trained on them or cannot take them." * bool(
        duel.excluded
    )
    stdout().print(f"\n{winner} better in {duel.metric}, on {duel.examples} examples.{left_out}", soft_wrap=True)


def show_result(result: Result, aside: bool) -> None:
    console, table = stderr if aside else stdout(), _scores(result, "candidate", "baseline")
    repeated = " (as judged before)" if result.stages["register"] == "cached" else ""
    console.print(f"\n{result.name} version {result.version} against {result.against}\n", style="bold")
    console.print(table)
    console.print(
        f"\n{result.verdict.replace('_', ' ').capitalize()}{repeated}.", style=STYLES.get(result.verdict, "bold yellow")
    )
    champion = f"Version {result.champion} is the champion." if result.champion else "There is no champion."
    reference = "@champion" if result.champion else f"/{result.version}"
    report = result.artifacts / REPORT
    lines = [
        inert(result.reason),
        *([f"Data since {result.against}: {result.drift.summary()}."] if result.drift else []),
        f"Report: {report.relative_to(Path.cwd()) if report.is_relative_to(Path.cwd()) else report}",
        f"\n{champion} To load {'it' if result.champion else 'this version'}:",
        f"  export MLFLOW_TRACKING_URI={shlex.quote(result.tracking_uri)}",
        f'  mlflow.pyfunc.load_model("models:/{result.name}{reference}").predict(["your input"])',
    ]
    console.print("\n".join(lines), soft_wrap=True)


def show_versions(name: str, versions: Sequence["Version"], moves: Sequence["Move"]) -> None:
    if not versions:
        stdout().print(f"{name} has no versions. `tuneloop run {name}` trains one.")
        return
    metrics = list(dict.fromkeys(version.metric for version in versions if version.metric))
    table = _table(name, "aliases", "verdict", *map(inert, metrics), "registered")
    for version in versions:
        scores = [f"{version.metrics[metric]:.4g}" if metric in version.metrics else "" for metric in metrics]
        aliases = " ".join(f"@{alias}" for alias in version.aliases)
        when = f"{version.created.astimezone():%Y-%m-%d %H:%M}"
        table.add_row(f"version {version.version}", aliases, inert(version.verdict or "not judged"), *scores, when)
    stdout().print(table)
    for move in moves:
        how = {"gate": "passed the gate, run", "promote": "was promoted", "rollback": "was restored"}[move.action]
        why = "." if move.action == "gate" else f": {move.why}"
        stdout().print(
            inert(f"{move.when.astimezone():%Y-%m-%d %H:%M}  version {move.version} {how} by {move.who}{why}"),
            soft_wrap=True,
        )


def show_plans(pipelines: Mapping[str, Mapping[str, "Plan"]]) -> None:
    for name, plans in pipelines.items():
        say(name, "bold")
        for stage, plan in plans.items():
            say(inert(f"  {stage:<9} {plan.action:<9} {plan.reason}"))
        for stage, plan in plans.items():
            if plan.launch:
                say(inert(f"\n# {name}: {stage}\n{plan.launch.rstrip()}\n"))
