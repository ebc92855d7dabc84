"""Trains real models on public data through the `tuneloop` command, and checks what they reach.

    python benchmarks/quality.py DATA [CASE ...]

DATA is a folder of the data sets that docs/benchmarks.md lists. The exit status is 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuneloop.config import yaml


@dataclass(frozen=True)
class Case:
    pipeline: Callable[[Path, Path], dict[str, Any]]
    """From the data folder and the project's folder."""
    metric: str
    target: float


def only(folder: Path, pattern: str) -> Path:
    found = sorted(folder.glob(pattern))
    if len(found) != 1:
        sys.exit(f"Expected one {pattern} in {folder}, and found {len(found)}.")
    return found[0]


def scitldr(data: Path, project: Path) -> dict[str, Any]:
    first_rows = only(data / "scitldr", "test.jsonl").read_bytes().splitlines(keepends=True)[:200]
    (project / "test.jsonl").write_bytes(b"".join(first_rows))
    train = only(data / "scitldr", "train.jsonl")
    return {
        "recipe": "seq2seq",
        "model": {"name": "google/flan-t5-small"},
        "data": {"train": str(train), "test": "test.jsonl", "prefix": "summarize: ", "max_length": 256},
        "train": {"steps": 40, "batch_size": 8, "learning_rate": 3e-4},
        "evaluate": {"max_new_tokens": 48},
    }


def instructions(data: Path, project: Path) -> dict[str, Any]:
    return {
        "recipe": "sft",
        "model": {"name": "HuggingFaceTB/SmolLM2-135M"},
        "data": {"train": str(only(data / "instructions", "*.json")), "max_length": 224},
        "train": {"steps": 40, "batch_size": 8},
        "evaluate": {"max_new_tokens": 96},
    }


def instructions_fsdp(data: Path, project: Path) -> dict[str, Any]:
    pipeline = instructions(data, project)
    return pipeline | {"train": pipeline["train"] | {"strategy": "fsdp"}, "launch": {"processes": 2}}


def wikigold(data: Path, project: Path) -> dict[str, Any]:
    blocks = only(data / "wikigold", "*.conll.txt").read_text(encoding="utf-8").split("\n\n")
    sentences = [block for block in blocks if block.strip() and "-DOCSTART-" not in block]
    for name, part in (("train.conll", sentences[:-200]), ("test.conll", sentences[-200:])):
        (project / name).write_text("\n\n".join(part), encoding="utf-8")
    return {
        "recipe": "ner",
        "model": {"name": "HuggingFaceTB/SmolLM2-135M", "lora": {"r": 16, "alpha": 32}},
        "data": {"train": "train.conll", "test": "test.conll", "max_length": 160, "max_target_length": 96},
        "train": {"epochs": 2, "batch_size": 8, "learning_rate": 8e-4, "deepspeed": {"stage": 2}},
        "launch": {"processes": 2},
        "evaluate": {"max_new_tokens": 96},
    }


CASES = {
    "scitldr": Case(scitldr, "rougeL", 36.5),
    "instructions": Case(instructions, "stop_rate", 90),
    "instructions-fsdp": Case(instructions_fsdp, "stop_rate", 90),
    "wikigold": Case(wikigold, "f1", 60),
}


def measure(name: str, data: Path) -> bool:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        (project / "params.yaml").write_text(yaml.dump({"pipelines": {name: case.pipeline(data, project)}}))
        began, command = time.monotonic(), [sys.executable, "-m", "tuneloop", "run", "--json"]
        result = json.loads(subprocess.run(command, cwd=project, stdout=subprocess.PIPE, check=True).stdout)[name]
    met = result["promoted"] and result["metrics"][case.metric] >= case.target
    changes = ", ".join(
        f"{metric} {result['baseline'][metric]:.4g} → {result['metrics'][metric]:.4g}"
        for metric in dict.fromkeys([result["metric"], case.metric])
    )
    print(
        f"{name}: {changes} on {result['examples']} examples, {result['verdict']}, {time.monotonic() - began:.0f} s; "
        f"the target of {case.metric} ≥ {case.target} is {'met' if met else 'MISSED'}",
        flush=True,
    )
    return bool(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    results = [measure(name, arguments.data.resolve()) for name in arguments.cases or CASES]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
