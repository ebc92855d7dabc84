"""Loads a pretrained model in a worker, and refuses one that did not load whole."""

from typing import Any

from transformers import AutoConfig

from tuneloop.base_model import Pretrained
from tuneloop.errors import ParamsError
from tuneloop.runtime import auto_class


def load_config(model: Pretrained) -> Any:
    return AutoConfig.from_pretrained(model.location, **model.options, **model.overrides)


def load_network(model: Pretrained, encoder_decoder: bool, **options: Any) -> Any:
    try:
        network, found = auto_class(encoder_decoder).from_pretrained(
            model.location, config=load_config(model), output_loading_info=True, **model.options, **options
        )
    except (ValueError, OSError) as error:
        # An OSError from a Hub model may be a dropped download, which is worth another try.
        if isinstance(error, OSError) and model.commit:
            raise
        raise ParamsError(f"model.name: {model.location} does not load: {str(error).splitlines()[0]}") from error
    if missing := sorted(found["missing_keys"]):
        raise ParamsError(
            f"model.name: {model.location} lacks {len(missing)} of the weights that a {type(network).__name__} "
            f"needs, such as {missing[0]}, and they would be random. Name a model that was saved whole."
        )
    return network
