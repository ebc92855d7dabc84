"""Loads the parts of a pretrained model, and says what to do about one that does not load."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer

from tuneloop.base_model import Pretrained
from tuneloop.errors import ParamsError
from tuneloop.runtime import auto_class


def load_config(model: Pretrained) -> Any:
    with _loading(model):
        return AutoConfig.from_pretrained(model.location, **model.options, **model.overrides)


def load_tokenizer(model: Pretrained) -> Any:
    config = load_config(model)
    with _loading(model):
        tokenizer = AutoTokenizer.from_pretrained(model.location, config=config, **model.options)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ParamsError(f"model.name: {model.location} has no tokenizer. Save one beside the weights.")
    return tokenizer


def load_network(model: Pretrained, encoder_decoder: bool, **options: Any) -> Any:
    config = load_config(model)
    # `auto` then means the dtype of the stored weights, which a config may misstate.
    config.dtype = None
    with _loading(model):
        network, found = auto_class(encoder_decoder).from_pretrained(
            model.location, config=config, output_loading_info=True, **model.options, **options
        )
    if missing := sorted(found["missing_keys"]):
        raise ParamsError(
            f"model.name: {model.location} lacks {len(missing)} of the weights that a {type(network).__name__} "
            f"needs, such as {missing[0]}, and they would be random. Name a model that was saved whole."
        )
    return network


@contextmanager
def _loading(model: Pretrained) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        OSError,
        ImportError,
        AttributeError,
        TypeError,
        KeyError,
        SyntaxError,
        SafetensorError,
    ) as error:
        # An OSError from a Hub model may be a dropped download, which is worth another try.
        if isinstance(error, OSError) and model.commit:
            raise
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if isinstance(error, SafetensorError):
            reason += ". Its weights are cut off, or are only Git LFS pointers: fetch them again."
        elif model.trust_remote_code:
            reason += " Its own code may have been written for a transformers before version 5."
        elif "trust_remote_code" in str(error):
            reason = "it needs Python code of its own. If you trust that code, set model.trust_remote_code to true."
        raise ParamsError(f"model.name: {model.location} does not load: {reason}") from error
