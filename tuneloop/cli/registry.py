"""`models` and `generate`."""

import sys
from typing import Any

import click

from tuneloop.cli.output import json_option, print_json, stdout
from tuneloop.console import drafts, inert
from tuneloop.errors import InputError, suggest
from tuneloop.project import Project


@click.command()
@click.argument("name", required=False)
@json_option
def models(name: str | None, as_json: bool) -> None:
    """List registered versions, with their verdicts and aliases."""
    from tuneloop.cli.tables import show_versions
    from tuneloop.config.chains import CHAMPION
    from tuneloop.config.params import Params
    from tuneloop.registry.connection import Connection
    from tuneloop.registry.versions import Versions

    project = Project.find()
    connection, pipelines = Connection(project), Params.read(project.params_file).names
    found = {model: Versions(connection, model).all() for model in ([name] if name else pipelines)}
    if name and not found[name] and name not in pipelines:
        raise InputError(f"There is no pipeline or registered model {name!r}. {suggest(name, pipelines)}")
    if as_json:
        listing = {
            model: {
                "champion": next((v.version for v in versions if CHAMPION in v.aliases), None),
                "versions": versions,
            }
            for model, versions in found.items()
        }
        print_json(listing[name] if name else listing)
    else:
        for model, versions in found.items():
            show_versions(model, versions)


@click.command()
@click.argument("model", metavar="NAME[@ALIAS|/VERSION]")
@click.argument("text")
@click.option("--input", "context", help="The input that goes with an instruction.")
@click.option("--system", help="A system prompt.")
@click.option("--output", "response", help="For a reward model: the response to score.")
@click.option("--max-new-tokens", type=int, help="Default: what the version was evaluated with.")
@click.option("--num-beams", type=int, help="Default: what the version was evaluated with.")
@click.option("--temperature", type=float, help="Above 0, tokens are sampled.")
@click.option("--top-p", type=float, help="Sample only from this much of the probability.")
@click.option("--top-k", type=int, help="Sample only from this many tokens.")
@click.option("--steps", type=int, help="For diffusion: passes of the model. Default: one for each mask.")
@click.option("--order", help="For diffusion: entropy (the default), maskgit_plus, topk_margin or origin.")
@click.option("--seed", type=int, help="Makes a sample repeatable.")
@json_option
def generate(
    model: str, text: str, context: str | None, system: str | None, response: str | None, as_json: bool, **decoding: Any
) -> None:
    """Answer TEXT (- reads stdin) with a registered model, by default the champion.

    A diffusion model also fills in each <mask> in TEXT.
    """
    from tuneloop.registry.serving import answer

    text = sys.stdin.read().rstrip("\n") if text == "-" else text
    params = {key: value for key, value in decoding.items() if value is not None}
    request: Any = text
    if context:
        request = {"system": system, "instruction": text, "input": context}
    elif system or response is not None:
        request = {"messages": [{"role": "system", "content": system}] * bool(system)}
        request["messages"].append({"role": "user", "content": text})
    if response is not None:
        request["output"] = response
    with drafts() as show:
        version, output = answer(Project.find(), model, request, params, show)
    if as_json:
        print_json({"version": version, "output": output})
    else:
        print(inert(str(output)) if stdout().is_terminal else output, file=stdout().file)
