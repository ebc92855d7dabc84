"""The checks and defaults that depend on a pipeline's recipe, or on what is plugged in."""

from collections.abc import Collection, Iterator
from string import Formatter

from tuneloop.config.problems import Problem
from tuneloop.config.schema import Pipeline
from tuneloop.errors import suggest
from tuneloop.evaluation.metrics import METRICS
from tuneloop.launch import BACKENDS
from tuneloop.launch.launchers import LAUNCHERS
from tuneloop.recipes import RECIPES
from tuneloop.recipes.base import Recipe
from tuneloop.training.strategies import STRATEGIES

DEFAULT_EPOCHS = 3.0


def check(pipeline: Pipeline) -> Iterator[Problem]:
    yield from _one_of(pipeline.recipe, RECIPES, "recipe")
    yield from _one_of(pipeline.train.strategy, STRATEGIES, "train", "strategy")
    yield from _one_of(pipeline.launch.backend, BACKENDS, "launch", "backend")
    yield from _one_of(pipeline.launch.launcher, LAUNCHERS, "launch", "launcher")
    if pipeline.recipe not in RECIPES:
        return
    recipe = RECIPES[pipeline.recipe]
    for role in pipeline.data.columns:
        yield from _one_of(role, recipe.roles, "data", "columns", role)
    if pipeline.gate.metric is not None:
        yield from _one_of(pipeline.gate.metric, recipe.metrics, "gate", "metric")
        if pipeline.gate.metric in recipe.metrics and METRICS[pipeline.gate.metric].better is None:
            yield Problem(("gate", "metric"), "neither more nor less of it is better. Bound it in gate.guards.")
    for metric in pipeline.gate.guards:
        yield from _one_of(metric, recipe.metrics, "gate", "guards", metric)
    yield from _check_template(pipeline.data.template, recipe)


def with_defaults(pipeline: Pipeline) -> Pipeline:
    """Fill in what the recipe decides, so that fingerprints and lineage hold the values really used."""
    recipe, train, gate = RECIPES[pipeline.recipe], pipeline.train, pipeline.gate
    rate = recipe.lora_learning_rate if pipeline.model.lora else recipe.learning_rate
    epochs = None if train.steps else train.epochs or DEFAULT_EPOCHS
    train = train.model_copy(update={"learning_rate": train.learning_rate or rate, "epochs": epochs})
    gate = gate.model_copy(update={"metric": gate.metric or recipe.metrics[0]})
    return pipeline.model_copy(update={"train": train, "gate": gate})


def _one_of(value: str, valid: Collection[str], *keys: str) -> Iterator[Problem]:
    if value not in valid:
        yield Problem(keys, f"{value!r} is not known here. {suggest(value, valid)}")


def _check_template(template: str, recipe: Recipe) -> Iterator[Problem]:
    keys = ("data", "template")
    try:
        fields = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        yield Problem(keys, f"{error}. Write a literal brace twice.")
        return
    if not fields:
        yield from _one_of(template, ("auto", *recipe.templates), *keys)
    valid = [role for role in ("system", "instruction", "input") if role in recipe.roles]
    for name, format_spec, conversion in fields:
        if name not in valid or format_spec or conversion:
            yield Problem(
                keys,
                f"{{{name}}} is not a plain field of the prompt. {suggest(name, valid)} "
                "The response is appended by itself, and a literal brace is written twice.",
            )
