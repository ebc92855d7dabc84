"""What the pipeline itself costs, in a project with the `summarize` preset."""

import re
import sys
from pathlib import Path
from statistics import median

from benchmarks.speed.projects import TUNELOOP, run, spread, table, verdict
from tuneloop.training.job import Summary

PRESET, STEPS = "summarize", 10
"""Steps are not counted, so a few will do. The run still validates five times."""
EMPTY_FLOW = "import tuneloop, prefect; prefect.flow(lambda: None, name='empty')()"
"""tuneloop's import only turns telemetry off."""


def outside_of_the_work(project: Path) -> float:
    """Of a project's first run, which also makes MLflow's and Prefect's databases."""
    done = run(*TUNELOOP, "run", PRESET, cwd=project)
    steps = Summary.read(project / f"artifacts/{PRESET}/training.json").history.steps
    generating = re.findall(r"Generated [\d,]+ tokens in ([\d.]+) s", done.log)
    return done.seconds - sum(step.seconds for step in steps) - sum(map(float, generating))


def measure(name: str, data: Path, scratch: Path, rounds: int) -> bool:
    first = []
    for number in range(rounds):
        run(*TUNELOOP, "init", project := scratch / f"{name}-{number}", "--preset", PRESET)
        params = (project / "params.yaml").read_text()
        (project / "params.yaml").write_text(re.sub(r"(?m)^( +steps:) \d+", rf"\1 {STEPS}", params))
        first.append(outside_of_the_work(project))
    commands = {
        "An empty Prefect flow": [sys.executable, "-c", EMPTY_FLOW],
        "An unchanged `tuneloop run`": [*TUNELOOP, "run"],
        "An unchanged `dvc repro`": [sys.executable, "-m", "dvc", "repro"],
        "`tuneloop --help`": [*TUNELOOP, "--help"],
    }
    home = {"PREFECT_HOME": str(project / ".tuneloop/prefect")}
    timed = [[run(*command, cwd=project, **home).seconds for command in commands.values()] for _ in range(rounds + 1)]
    found = dict(zip(commands, map(list, zip(*timed[1:], strict=True)), strict=True))
    imports = run(*TUNELOOP, "run", cwd=project, PYTHONPROFILEIMPORTTIME="1").log
    print(f"\n{name}\n")
    table(
        ["", "Seconds"],
        ["A first run, outside steps and generation", spread(first, ".1f")],
        *([what, spread(seconds, ".2f")] for what, seconds in found.items()),
    )
    empty, unchanged, repro, helping = map(median, found.values())
    return all(
        [
            verdict("a first run's other seconds", median(first), "≤", 45),
            verdict("an unchanged run, in empty flows", unchanged / empty, "≤", 1.3),
            verdict("its imports of torch", len(re.findall(r"\| +torch$", imports, re.MULTILINE)), "≤", 0),
            verdict("an unchanged dvc repro", repro, "≤", 2),
            verdict("--help", helping, "≤", 0.3),
        ]
    )
