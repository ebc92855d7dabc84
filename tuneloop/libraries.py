"""The versions of what shapes a model."""

import platform
from importlib import metadata

from tuneloop import __version__

LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "peft", "numpy", "deepspeed", "bitsandbytes")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "tuneloop": __version__}
    for name in LIBRARIES:
        if distribution := next(iter(metadata.distributions(name=name)), None):
            found[name] = distribution.version
    return found
