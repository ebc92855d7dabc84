"""What each optimisation adds to `sft-lora`."""

from pathlib import Path

from benchmarks.speed import projects, training
from tuneloop.launch.local import allocator


def measure(name: str, data: Path, scratch: Path, rounds: int) -> bool:
    """There is no target to miss."""
    case = training.CASES["sft-lora"]
    training.ours(project := training.create(case, data, scratch / name))
    trial = training.trial_of(case, project) | {"rounds": rounds}
    found = projects.ask("variants", trial, project, **allocator("auto"))
    *_, whole, _ = found
    [untuned] = projects.ask("variants", trial | {"only": whole}, project).values()
    found["All but `torch.compile`, with glibc's own settings"] = untuned
    print(f"\n{name}, in {trial['precision']}\n")
    projects.table(
        ["", "Tokens/s", "GB kept for the backward pass", "Seconds for the first step", "Loss"],
        *(
            [
                what,
                projects.spread(each["speeds"]),
                f"{each['kept'] / 1e9:.2f}",
                f"{each['first']:.0f}",
                f"{each['loss']:.4f}",
            ]
            for what, each in found.items()
        ),
    )
    return True
