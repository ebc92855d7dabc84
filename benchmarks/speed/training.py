"""Training speed. tuneloop runs as `tuneloop stage train`, and each peer then learns from the same batches."""

import json
import sys
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from benchmarks.speed import projects
from benchmarks.speed.projects import CODEGEN, FLAN, LORA, NAME, PREFERENCES, SCITLDR, SMOL, TUNELOOP, spread, verdict
from tuneloop.config.params import Params
from tuneloop.data.token_files import Examples
from tuneloop.launch.local import allocator
from tuneloop.training.job import Summary
from tuneloop.training.schedule import Schedule

WARM_UP, TIMED = 1, 2
OURS, BEST = "tuneloop", "at its best"
LEAN = {"gradient_checkpointing": False}
# On a CPU, a few rows at a time need little padding, and beat `padding_free` in both time and memory.
ROW_BY_ROW = {"at_once": 1, "arguments": LEAN, "model": {"attn_implementation": "eager", "dtype": "bfloat16"}}
PAIRS = ROW_BY_ROW | {"at_once": 4, "arguments": LEAN | {"precompute_ref_log_probs": True}}
IN_FULL = {"arguments": LEAN, "model": {"attn_implementation": "eager"}}


@dataclass(frozen=True)
class Case:
    recipe: str
    model: str
    lora: dict[str, int] | None
    data: dict[str, Any]
    peer: str
    best: dict[str, Any]
    """The quickest setting found for the peer on a CPU. Weights are in bf16 only where that is the precision."""
    speed: float
    memory: float | None = None
    """The targets, as ratios to the peer at its best."""


CASES = {
    "sft-lora": Case("sft", SMOL, LORA, CODEGEN, "TRL", ROW_BY_ROW, 3, 0.6),
    "sft-full": Case("sft", SMOL, None, CODEGEN, "TRL", IN_FULL | {"at_once": 2}, 2.5),
    "dpo": Case("dpo", SMOL, LORA, PREFERENCES, "TRL", PAIRS, 2.5),
    "seq2seq": Case("seq2seq", FLAN, None, SCITLDR, "Seq2SeqTrainer", IN_FULL | {"at_once": 4}, 1.5),
}


class Round(NamedTuple):
    seconds: list[float]
    losses: list[float]
    peak: int


def create(case: Case, data: Path, folder: Path) -> Path:
    pipeline = {
        "recipe": case.recipe,
        "model": {"name": case.model, "lora": case.lora},
        "data": case.data | {"validation_fraction": 0},
        "train": {"steps": WARM_UP + TIMED, "batch_size": 8, "lr_schedule": "constant", "warmup": 0},
    }
    return projects.create(folder, data, pipeline)


def ours(project: Path) -> Round:
    projects.forget(project)
    projects.run(*TUNELOOP, "stage", "train", NAME, cwd=project)
    steps = Summary.read(project / f"artifacts/{NAME}/training.json").history.steps
    return Round([step.seconds for step in steps], [step.loss for step in steps], steps[-1].peak_memory)


def trial_of(case: Case, project: Path) -> dict[str, Any]:
    """All that a peer needs to repeat tuneloop's run."""
    artifacts, train = project / f"artifacts/{NAME}", Params.read(project / "params.yaml").pipeline(NAME).train
    examples, history = Examples(artifacts / "data/train.arrow"), Summary.read(artifacts / "training.json").history
    rows = [Schedule(train, len(examples)).rows(step.step) for step in history.steps]
    return {
        "recipe": case.recipe,
        "model": case.model,
        "lora": case.lora,
        "learning_rate": train.learning_rate,
        "precision": history.launches[0].precision,
        "tokens": sum(step.tokens for step in history.steps[WARM_UP:]),
        "batches": [list(map(asdict, examples.take(batch))) for batch in rows],
    }


def theirs(trial: dict[str, Any], setting: dict[str, Any], project: Path, **environment: str) -> Round:
    if trial["precision"] != "bf16":
        setting = setting | {"model": setting.get("model", {}) | {"dtype": "float32"}}
    return Round(**projects.ask("peers", trial | {"setting": setting}, project, **environment))


@cache
def peak_rate(precision: str) -> float:
    return float(projects.run(sys.executable, "-m", f"{__package__}.arithmetic", "peak", precision).output)


def measure(name: str, data: Path, scratch: Path, rounds: int) -> bool:
    case = CASES[name]
    project, best = create(case, data, scratch / name), f"{case.peer} {BEST}"
    peers = {
        f"{case.peer} at its defaults": ({}, {}),
        **({} if case.recipe == "dpo" else {"A plain padded loop": ({"loop": True}, {})}),
        best: (case.best, {}),
        "… with tuneloop's allocator settings": (case.best, allocator("auto")),
    }
    found: dict[str, list[Round]] = {contender: [] for contender in (*peers, OURS)}
    for _ in range(rounds):
        found[OURS].append(ours(project))
        trial = trial_of(case, project)
        for contender, (setting, environment) in peers.items():
            found[contender].append(theirs(trial, setting, project, **environment))

    (project / "trial.json").write_text(json.dumps(trial | {"batches": trial["batches"][WARM_UP:]}))
    needed = float(
        projects.run(sys.executable, "-m", f"{__package__}.arithmetic", "needed", project / "trial.json").output
    )
    rate = peak_rate(trial["precision"])
    speeds = {who: [trial["tokens"] / sum(each.seconds[WARM_UP:]) for each in found[who]] for who in found}
    peaks = {who: [each.peak / 1e9 for each in found[who]] for who in found}
    losses = {who: median(each.losses[-1] for each in found[who]) for who in found}
    means = {who: median(fmean(each.losses) for each in found[who]) for who in found}
    shares = {who: needed / trial["tokens"] * median(speeds[who]) / rate for who in found}
    print(f"\n{name}, in {trial['precision']}, where the peak is {rate / 1e9:,.0f} GFLOP/s\n")
    projects.table(
        ["", "Tokens/s", "Peak GB", "Last loss", "Mean loss", "Of the peak"],
        *(
            [
                who,
                spread(speeds[who]),
                spread(peaks[who], ".2f"),
                f"{losses[who]:.4f}",
                f"{means[who]:.4f}",
                f"{shares[who]:.0%}",
            ]
            for who in found
        ),
    )
    met = [verdict("speed", median(speeds[OURS]) / median(speeds[best]), "≥", case.speed)]
    if case.memory:
        met.append(verdict("memory", median(peaks[OURS]) / median(peaks[best]), "≤", case.memory))
        met.append(verdict("difference in loss, in per cent", 100 * abs(losses[OURS] / losses[best] - 1), "≤", 1))
    return all(met)
