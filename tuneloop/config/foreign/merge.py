"""Files beat our defaults, and explicit params beat files."""

import math
from pathlib import Path
from typing import Any

from tuneloop.config.foreign import accelerate_yaml, deepspeed_json
from tuneloop.config.foreign.findings import ACCUMULATION, WORLD_SIZE, Findings, Wish
from tuneloop.config.launch import LaunchParams
from tuneloop.config.sections import lookup, writable
from tuneloop.errors import ParamsError

RIVALS = {"train.steps": "train.epochs"}


def merge(pipeline: Any, root: Path, update_size: str) -> Findings:
    """Write into `pipeline` what its files ask for. The wishes that are left in the result were granted.

    What those files call the batch is that of one optimiser update, which is the param `update_size`.
    """
    findings = Findings(root)
    if isinstance(name := lookup(pipeline, "train.accelerate_config"), str):
        accelerate_yaml.read(findings.open("train.accelerate_config", name))
    if isinstance(name := lookup(pipeline, "train.deepspeed"), str):
        _set(pipeline, "train.deepspeed", None)
        deepspeed_json.read(findings.open("train.deepspeed", name))
    accumulation, world_size = findings.wishes.pop(ACCUMULATION, None), findings.wishes.pop(WORLD_SIZE, None)
    if batch := findings.wishes.pop("train.batch_size", None):
        findings.wishes[update_size] = batch
    for param in list(findings.wishes):
        _grant(pipeline, findings, param, findings.wishes.pop(param))
    if world_size:
        each, spare = divmod(_count(world_size), _launch(pipeline, "nodes"))
        refusal = "it must be a multiple of the number of machines." if spare else None
        _grant(pipeline, findings, "launch.processes", Wish(each, world_size.origin, refusal))
    offload = findings.wishes.get("train.deepspeed.offload_parameters")
    if offload and offload.value and lookup(pipeline, "train.deepspeed.stage") != 3:
        _set(pipeline, "train.deepspeed.offload_parameters", False)
        findings.notes.append(f"{offload.origin} has no effect: it belongs to stage 3.")
    _settle_batch(pipeline, findings, accumulation, update_size)
    _settle_strategy(pipeline, findings)
    return findings


def _grant(pipeline: Any, findings: Findings, param: str, wish: Wish) -> None:
    for name in (param, RIVALS.get(param, param)):
        if (explicit := lookup(pipeline, name)) is not None:
            if (name, explicit) != (param, wish.value):
                findings.notes.append(f"{name} is {explicit} in the params, which beats {wish.origin} ({wish.value}).")
            return
    if wish.refusal:
        raise ParamsError(f"{wish.origin}: {wish.refusal}")
    _set(pipeline, param, wish.value)
    findings.wishes[param] = wish


def _settle_batch(pipeline: Any, findings: Findings, accumulation: Wish | None, update_size: str) -> None:
    """The global batch is the micro-batch × accumulation × processes. Any two of them give the third."""
    batch, micro = lookup(pipeline, update_size), lookup(pipeline, "launch.micro_batch_size")
    if not (source := accumulation or findings.wishes.get("launch.micro_batch_size")):
        return
    passes = (_count(accumulation) if accumulation else 1) * _launch(pipeline, "nodes") * _launch(pipeline, "processes")
    if batch is None:
        _grant(pipeline, findings, update_size, Wish(passes * _launch(pipeline, "micro_batch_size"), source.origin))
    elif accumulation and isinstance(batch, int):
        if micro is None:
            _grant(pipeline, findings, "launch.micro_batch_size", Wish(math.ceil(batch / passes), source.origin))
        elif micro * passes != batch:
            findings.notes.append(f"{source.origin} has no effect: it follows from the batch of {batch} and its parts.")


def _settle_strategy(pipeline: Any, findings: Findings) -> None:
    """Settings for a strategy choose it, unless another is named."""
    for strategy in ("deepspeed", "fsdp"):
        if lookup(pipeline, f"train.{strategy}") is not None:
            if (named := lookup(pipeline, "train.strategy")) is None:
                _set(pipeline, "train.strategy", strategy)
            elif named != strategy:
                findings.notes.append(f"train.{strategy} has no effect: the strategy is {named}.")


def _count(wish: Wish) -> int:
    if type(wish.value) is not int or wish.value < 1:
        raise ParamsError(f"{wish.origin}: expected a whole number above 0, not {wish.value!r}.")
    return wish.value


def _launch(pipeline: Any, key: str) -> int:
    """A bad value is left for the schema to report."""
    value = lookup(pipeline, f"launch.{key}")
    return value if type(value) is int and value > 0 else int(LaunchParams.model_fields[key].default)


def _set(pipeline: Any, param: str, value: Any) -> None:
    *path, last = param.split(".")
    if (section := writable(pipeline, path)) is not None:
        section[last] = value
