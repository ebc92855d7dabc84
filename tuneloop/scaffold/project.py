"""Creates a project."""

import logging
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from tuneloop.config.params import NAME, NAME_RULE, Params
from tuneloop.data import sources
from tuneloop.errors import InputError, ParamsError, RunError
from tuneloop.project import Project
from tuneloop.scaffold import params_file, presets, samples
from tuneloop.versioning import dvc_file
from tuneloop.versioning.setup import add_data, init_dvc

log = logging.getLogger(__name__)


def create(
    folder: Path, *, preset: str | None, recipe: str | None, model: str | None, data: str | None, name: str | None
) -> str:
    """Returns the pipeline's name. All that was given is checked before anything is written."""
    project = Project(folder.resolve())
    if project.params_file.exists():
        raise InputError(f"{folder / 'params.yaml'} exists already. Add a pipeline to it, or name another folder.")
    if not shutil.which("git"):
        raise RunError("A project needs git, and there is none on PATH. Install it.")
    name = name or preset or _name_for(project.root)
    if not NAME.fullmatch(name):
        raise ParamsError(f"--name: {NAME_RULE}")
    comment, pipeline = presets.load(preset) if preset else ("", dict[str, Any](model={}, data={}))
    pipeline["recipe"] = recipe or pipeline["recipe"]
    if model:
        pipeline["model"]["name"] = _from_project(project, model) if Project(Path()).path(model).exists() else model
    if data:
        pipeline["data"]["train"] = _data_source(project, data)
    text = params_file.render(name, pipeline, comment)
    source = Params(text).pipeline(name).data.train

    project.root.mkdir(parents=True, exist_ok=True)
    path = project.path(source)
    if not data and path.name in samples.SAMPLES:
        samples.write(path)
    elif not data:
        log.warning("Put your rows in %s, or set data.train.", folder / source)
    _init_git(project)
    init_dvc(project)
    project.params_file.write_text(text, encoding="utf-8")
    dvc_file.sync(project)
    if path.exists() and path.is_relative_to(project.root):
        add_data(project, path)
    elif path.exists():
        log.info("%s is read where it is. For DVC to keep its versions, move it here and `dvc add` it.", data)
    return name


def _name_for(folder: Path) -> str:
    return re.sub(r"^[^A-Za-z]+", "", re.sub(r"[^A-Za-z0-9_-]+", "-", folder.name))[:63] or "model"


def _data_source(project: Project, text: str) -> str:
    """`text` is taken from the working directory, or failing that from the new project."""
    here = Project(Path.cwd())
    if here.path(text).exists() or (sources.is_glob(here, text) and sources.matches(here, text)):
        sources.check_readable(here, "--data", text)
        return _from_project(project, text)
    if not sources.is_hub_dataset(here, text):
        sources.check_readable(project, "--data", text)
    return text


def _from_project(project: Project, text: str) -> str:
    path = Path(text).expanduser().resolve()
    return str(path.relative_to(project.root) if path.is_relative_to(project.root) else path)


def _init_git(project: Project) -> None:
    """A folder inside a repository joins it, unless that repository ignores it."""

    def git(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", *arguments], cwd=project.root, capture_output=True, text=True)

    if git("check-ignore", "--quiet", "params.yaml").returncode != 1 and (done := git("init", "--quiet")).returncode:
        raise RunError(f"`git init` failed: {done.stderr.strip()}")
