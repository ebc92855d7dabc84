"""Uses a registered model as a service would."""

from collections.abc import Callable, Mapping
from typing import Any

import mlflow.pyfunc
from transformers.utils import logging as transformers_logging

from tuneloop.config.chains import REFERENCE
from tuneloop.errors import InputError
from tuneloop.project import Project
from tuneloop.registry.connection import Connection
from tuneloop.registry.versions import BUNDLE, Versions


def answer(
    project: Project, reference: str, request: Any, params: Mapping[str, Any], show: Callable[[str], None] | None = None
) -> tuple[int, str | float]:
    """The version that `reference` names, and its output. A diffusion model passes each draft to `show`."""
    if not (parts := REFERENCE.fullmatch(reference)):
        raise InputError(f"{reference!r} names no model. Write NAME, NAME@ALIAS or NAME/VERSION.")
    versions = Versions(Connection(project), parts["name"])
    version = versions.named(parts["alias"], int(parts["number"]) if parts["number"] else None)
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    with versions.files(version, BUNDLE) as folder:
        model = mlflow.pyfunc.load_model(str(folder))
        taken = {spec.name for spec in model.metadata.get_params_schema()}
        if extra := [f"--{key.replace('_', '-')}" for key in params if key not in taken]:
            raise InputError(f"{versions.name} is a kind of model that has no use for {', '.join(extra)}.")
        if show and hasattr(runtime := model.unwrap_python_model().model, "watch"):
            runtime.watch = lambda drafts: show(drafts[0])
        try:
            [output] = model.predict([request], params=dict(params))
        except ValueError as error:
            raise InputError(str(error)) from error
    return version.version, output
