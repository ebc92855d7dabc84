"""What the data says about a new pipeline's recipe, columns and lengths."""

import logging
import math
from typing import Any

from tuneloop import base_model
from tuneloop.base_model import Base
from tuneloop.config import chains
from tuneloop.config.params import data_params
from tuneloop.config.schema import ModelParams, Pipeline
from tuneloop.data import selection, sources
from tuneloop.data.columns import TOKENIZED, as_param
from tuneloop.data.inspection import likely_recipe, unlearnt
from tuneloop.data.survey import Survey, look
from tuneloop.errors import DataError, TuneloopError
from tuneloop.project import Project
from tuneloop.recipes import RECIPES
from tuneloop.recipes.base import Recipe

log = logging.getLogger(__name__)

COVERED, HEADROOM, STEP = 0.99, 1.25, 64
"""A limit is what this share of the rows needs, with room for later data, rounded up."""
LONGEST = 4096
LIMITS = {"example": "max_length", "input": "max_length", "response": "max_target_length"}


def propose(project: Project, pipeline: dict[str, Any], rewarded: bool) -> None:
    """Fills in `pipeline`. With its recipe given, what cannot be found out is left at its default, with a warning."""
    data = data_params(pipeline["data"]["train"])
    remote = any(sources.is_remote(project, term.location) for term in selection.parse(project, "train", data.train))
    with project.as_guest() as guest:
        try:
            source = selection.resolve(guest, data.but(streaming=remote), data.documents)["train"]
            sightings = look(source, {})
        except TuneloopError as error:
            if not pipeline["recipe"]:
                raise
            log.warning("The data could not be read, so nothing is proposed. %s", error)
            return
        base = _base(guest, pipeline["model"]["name"])
        if guessed := not pipeline["recipe"]:
            name = likely_recipe(sightings[0].columns, {}).name
            name = "sft" if name == "ppo" and not rewarded else name
            is_unfit = base and base.encoder_decoder and RECIPES[name].encoder_decoder is False
            pipeline["recipe"] = "seq2seq" if is_unfit else name
            log.info("These look like rows for the recipe %s. --recipe chooses another.", pipeline["recipe"])
        recipe = RECIPES[pipeline["recipe"]]
        try:
            survey = Survey(source, sightings, recipe.columns, {})
            if survey.columns[0] != TOKENIZED and all(columns == survey.columns[0] for columns in survey.columns):
                pipeline["data"]["columns"] = survey.columns[0]
                log.info("Found %s.", as_param(survey.columns[0]))
            for text in unlearnt(recipe, survey) if guessed else ():
                log.warning("%s", text)
            pipeline["data"] |= _limits(recipe, pipeline, survey, base) if base else {}
        except DataError as error:
            log.warning("Before the first run, settle this in params.yaml. %s", error)


def _base(project: Project, name: str) -> Base | None:
    """A registered model may well not exist yet."""
    try:
        return (
            None if name.startswith(chains.SCHEME) else base_model.resolve(project, ModelParams(name=name), "--model")
        )
    except TuneloopError as error:
        log.warning("The model could not be read, so no lengths are proposed. %s", error)
        return None


def _limits(recipe: Recipe, pipeline: dict[str, Any], survey: Survey, base: Base) -> dict[str, int]:
    from tuneloop.data.lengths import Lengths, quantile

    if "text" in survey.roles or recipe.encoder_decoder not in (None, base.encoder_decoder):
        return {}
    params = recipe.complete(Pipeline.model_validate(pipeline))
    parts, limits = Lengths(recipe, params, survey, base).by_part(), {}
    for part in parts.keys() - ({"response"} if "example" in parts else set()):
        needed = quantile(parts[part], COVERED)
        limits[LIMITS[part]] = min(STEP * math.ceil(HEADROOM * needed / STEP), base.context or LONGEST, LONGEST)
        log.info(
            "99%% of the %ss have at most %s tokens: data.%s is %s.", part, needed, LIMITS[part], limits[LIMITS[part]]
        )
    return limits
